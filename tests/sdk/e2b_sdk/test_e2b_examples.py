"""Every example of this dialect in the OpenAPI document runs."""

import json
import struct

import httpx
import pytest

# In an order in which each finds what it needs. `None` stands for all that are not named.
ORDER = ["create", "add_template", "build_template", "build_status", "write_files", "read_file", "make_dir", "move"]
ORDER += ["start_process", "create_watcher", "watcher_events", None, "close_stdin", "pause", "delete_template", "kill"]


def frame(message):
    text = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(text)) + text


def rank(route):
    name = route[2]["operationId"].removeprefix("e2b_")
    return ORDER.index(name if name in ORDER else None)


def example_request(spec, method, path, route, known):
    given = {"path": {}, "query": {}, "header": {}}
    for parameter in route.get("parameters", []):
        if value := known.get(parameter["name"], parameter.get("example")):
            given[parameter["in"]][parameter["name"]] = str(value)
    content = None
    for kind, body in route.get("requestBody", {}).get("content", {}).items():
        example = body.get("example") or spec["components"]["schemas"][body["schema"]["$ref"].split("/")[-1]]["example"]
        if kind == "application/json":
            example = json.dumps({name: known.get(name, value) for name, value in example.items()})
        given["header"]["Content-Type"], content = kind, example
    return (
        method,
        path.format(**given["path"]),
        {"params": given["query"], "headers": given["header"], "content": content},
    )


@pytest.mark.local
def test_each_example_runs(gateway, eventually):
    client = httpx.Client(base_url=gateway.url, timeout=60)
    spec, known, started = client.get("/openapi.json").json(), {}, set()
    routes = [(method, path, route) for path, methods in spec["paths"].items() for method, route in methods.items()]
    routes = sorted((route for route in routes if route[2]["operationId"].startswith("e2b_")), key=rank)
    assert len(routes) > 35

    def start(tag, **more):
        headers = {name: known[name] for name in ("E2b-Sandbox-Id", "X-Access-Token")}
        message = frame({"process": {"cmd": "sh", "args": ["-c", "trap '' TERM; cat; sleep 600"]}, "tag": tag, **more})
        with client.stream("POST", "/process.Process/Start", headers=headers, content=message) as response:
            assert b"pid" in next(response.iter_bytes())

    for route in routes:
        method, path, options = example_request(spec, *route, known)
        response, name = client.request(method, path, **options), route[2]["operationId"].removeprefix("e2b_")
        assert response.is_success, (name, response.text)
        assert b'{"error"' not in response.content or name == "watch_dir", (name, response.text)
        if name == "create":
            made = response.json()
            known["id"] = known["E2b-Sandbox-Id"] = made["sandboxID"]
            known["X-Access-Token"] = made["envdAccessToken"]
            start("demo")
            start("terminal", pty={})
        elif name == "add_template":
            known["build"] = response.json()["buildID"]
        elif name == "build_status":
            eventually(lambda path=path: client.get(path).json()["status"] == "ready")
        elif name == "create_watcher":
            known |= response.json()
        elif name == "create_v1":
            started.add(response.json()["sandboxID"])
        elif name == "fork":
            started |= {fork["sandbox"]["sandboxID"] for fork in response.json()}

    for leftover in ["/templates/prepared", *(f"/sandboxes/{each}" for each in started)]:
        client.delete(leftover).raise_for_status()
