"""Puts real things in place of most made-up names, so that requests get past `not found`, and says what a fault is."""

import json
import os
import re
import zlib
from functools import cached_property
from urllib.parse import quote

import requests
import schemathesis

# What ROCK's envelopes and Connect's streams report under HTTP 200.
FAULT = re.compile(
    rb'"(message|code)":"(internal|database_unavailable|agent_failed|sandbox_unreachable|outcome_unknown)"'
)
# Nothing listens on a port. E2B answers a failed start, a stopped sandbox and a call that it lacks with a 5xx.
EXPECTED = re.compile(rb'code":"(port_closed|start_failed|not_found|sandbox_stopped|sandbox_paused|unsupported)"')
NEEDS_A_LIVE_PROCESS = re.compile("input|stdin|resize|signal")
WALKS_A_TREE = re.compile("(download|list|watch)_(folder|dir)|remove|create_watcher")
INTERACTIVE = ("expect", "is_interactive_command", "is_interactive_quit")
CONNECT_STREAM = "application/connect+json"
session = requests.Session()


def api(method, path, body=None):
    response = session.request(method, os.environ["SANDGATE_URL"] + path, json=body)
    response.raise_for_status()
    return response.content and response.json()


class Scene:
    """A running sandbox and what belongs to it, each made when a request first names it."""

    def __init__(self, operation):
        self.operation = operation

    @cached_property
    def sandbox(self):
        return api("POST", "/v2/sandboxes", {"templateID": "host"})

    @property
    def id(self):
        return self.sandbox["sandboxID"]

    @cached_property
    def tag(self):
        live = NEEDS_A_LIVE_PROCESS.search(self.operation.definition.raw["operationId"])
        start = {"command": "cat" if live else "echo hi", "tag": "demo", "terminal": {"columns": 80, "rows": 24}}
        return api("POST", f"/v1/sandboxes/{self.id}/processes", start)["tag"]

    @cached_property
    def snapshot(self):
        return api("POST", f"/v1/sandboxes/{self.id}/snapshots")["id"]

    def real_values(self):
        values = {
            "id": lambda: self.id,
            "sandbox_id": lambda: self.id,
            "E2b-Sandbox-Id": lambda: self.id,
            "X-Access-Token": lambda: self.sandbox["envdAccessToken"],
            "process": lambda: f"tag:{self.tag}",
            "tag": lambda: self.tag,
            "snapshot": lambda: self.snapshot,
            "template": lambda: "demo",
            "build": lambda: api("POST", "/v3/templates", {"name": "demo"})["buildID"],
        }
        return values | dict.fromkeys(["image", "templateID", "fromImage"], lambda: "host")

    def fill(self, fields):
        real = self.real_values()
        for name, value in fields.items():
            if isinstance(value, dict):
                self.fill(value)
            elif name in real and isinstance(value, str) and zlib.crc32(ascii(value).encode()) % 8 != 1:
                fields[name] = real[name]()


scene = Scene(None)


@schemathesis.hook
def before_call(context, case, kwargs):
    """An earlier request may have stopped or wrecked the sandbox, started others, or set a budget."""
    global scene
    alive = api("GET", "/v1/sandboxes?state=queued,starting,running,paused")["sandboxes"]
    own = vars(scene).get("sandbox", {}).get("sandboxID")
    runs = any(sandbox["id"] == own and sandbox["state"] == "running" for sandbox in alive)
    if scene.operation is None or scene.operation.label != case.operation.label or not runs:
        scene, own = Scene(case.operation), None
        if "budgets" not in case.path:
            for budget in api("GET", "/v1/budgets")["budgets"]:
                api("DELETE", f"/v1/budgets/{quote(budget['name'], safe='')}")
    for sandbox in alive:
        if sandbox["id"] != own:
            api("DELETE", f"/v1/sandboxes/{sandbox['id']}")
    for fields in (case.path_parameters, case.query, case.headers, case.body):
        if hasattr(fields, "items"):
            scene.fill(fields)
    keep_short(case)


def keep_short(case):
    """Some calls rightly go on for as long as they are asked to, or walk through every file that there is."""
    operation, body = case.operation.definition.raw["operationId"], case.body if isinstance(case.body, dict) else {}
    if operation == "e2b_watch_dir":
        case.headers["Connect-Timeout-Ms"] = "100"
    if operation == "rock_run_in_session" and any(map(body.get, INTERACTIVE)):
        body["timeout"] = 0.2
    for fields in (case.query or {}, body):
        if WALKS_A_TREE.search(operation) and not str(fields.get("path", "none")).strip("/."):
            fields["path"] = "/tmp"


@schemathesis.check
def no_fault(context, response, case):
    assert response.status_code < 500 or EXPECTED.search(response.content), "a server error"
    assert not FAULT.search(response.content), "a server error, in the reply's body"
    if response.headers.get("content-type") == [CONNECT_STREAM]:
        *messages, last = frame_flags(response.content)
        assert (any(messages), last) == (False, 2), "the last frame, and no other, must be marked as the end"


def frame_flags(stream):
    while stream:
        end = 5 + int.from_bytes(stream[1:5])
        json.loads(stream[5:end])
        yield stream[0]
        stream = stream[end:]


@schemathesis.serializer("application/x-tar", CONNECT_STREAM)
def as_bytes(context, content):
    return content if isinstance(content, bytes) else str(content).encode(errors="replace")
