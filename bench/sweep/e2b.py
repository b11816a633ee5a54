"""E2B's routes, and its envd's."""

import json
import struct

from contenders import MIB

from .stopwatch import FILES, FLOOD, GIB, MAKE_FILES, Raw, Stopwatch, gibibyte

BOX = "/sandboxes/{id}"
FILESYSTEM = "POST /filesystem.Filesystem"


def start(call: Stopwatch) -> None:
    sandbox = call("POST /v2/sandboxes", {"templateID": "base", "timeout": 600})
    call.names["id"] = sandbox["sandboxID"]
    call.headers |= {"E2b-Sandbox-Id": sandbox["sandboxID"], "X-Access-Token": sandbox["envdAccessToken"]}


def stop(call: Stopwatch) -> None:
    del call.headers["E2b-Sandbox-Id"], call.headers["X-Access-Token"]
    call(f"DELETE {BOX}")


def command(call: Stopwatch, script: str, case: str | None, at_least: int = 0) -> None:
    message = json.dumps({"process": {"cmd": "/bin/sh", "args": ["-c", script]}}).encode()
    body = Raw([struct.pack(">BI", 0, len(message)) + message], "application/connect+json")
    if b"exit status 0" not in (events := call("POST /process.Process/Start", body, case, at_least))[-200:]:
        raise RuntimeError(f"{script} ended with {events[-200:]}")


def small(call: Stopwatch) -> None:
    start(call)
    command(call, "printf x", "the first, which adds the account")
    command(call, "printf x", "")
    call("POST /process.Process/List", {})
    call(f"{FILESYSTEM}/MakeDir", {"path": "/tmp/few"})
    watcher = call(f"{FILESYSTEM}/CreateWatcher", {"path": "/tmp/few"})
    call("POST /files", Raw([b"x"]), path="/tmp/few/a")
    call("GET /files", at_least=1, path="/tmp/few/a")
    call(f"{FILESYSTEM}/GetWatcherEvents", watcher)
    call(f"{FILESYSTEM}/RemoveWatcher", watcher)
    call(f"{FILESYSTEM}/Stat", {"path": "/tmp/few/a"})
    folder(call, "/tmp/few", "")
    for route in BOX, f"{BOX}/metrics", "/v2/sandboxes", "/snapshots":
        call(f"GET {route}")
    call(f"POST {BOX}/timeout", {"timeout": 600})
    call(f"POST /v2{BOX}/connect", {"timeout": 600})
    stop(call)


def folder(call: Stopwatch, path: str, case: str) -> None:
    call(f"{FILESYSTEM}/ListDir", {"path": path, "depth": 1}, case)
    call(f"{FILESYSTEM}/Move", {"source": path, "destination": "/tmp/moved"}, case)
    call(f"{FILESYSTEM}/Remove", {"path": "/tmp/moved"}, case)


def large(call: Stopwatch) -> None:
    start(call)
    call("POST /files", Raw(gibibyte()), "1 GiB", path="/tmp/large")
    call("GET /files", None, "1 GiB", GIB, path="/tmp/large")
    command(call, FLOOD, "16 MiB", 16 * MIB)
    command(call, MAKE_FILES, None)
    folder(call, "/tmp/many", f"{FILES:,} files")
    stop(call)
