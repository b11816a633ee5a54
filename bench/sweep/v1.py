"""The routes under `/v1`, and the probes."""

from contenders import MIB

from .stopwatch import FILES, FLOOD, GIB, MAKE_FILES, Raw, Stopwatch, gibibyte

BOX = "/v1/sandboxes/{id}"


def start(call: Stopwatch) -> None:
    call.names["id"] = call("POST /v1/sandboxes", {"image": call.image, "experiment": "sweep"})["id"]


def small(call: Stopwatch) -> None:
    start(call)
    commands(call)
    files(call)
    processes(call)
    copies(call)
    for route in BOX, f"{BOX}/statistics", f"{BOX}/receipt", "/v1/sandboxes", "/v1/backends", "/v1/budgets":
        call(f"GET {route}")
    for route in "/v1/usage/cost", "/v1/usage/latency", "/v1/usage/failures", "/health", "/ready", "/openapi.json":
        call(f"GET {route}")
    call("POST /v1/placements", {"image": call.image})
    call(f"DELETE {BOX}")
    call("POST /v1/sandbox-groups", {"count": 4, "sandbox": {"image": call.image, "experiment": "sweep"}}, "4")
    call("DELETE /v1/sandboxes", case="4", experiment="sweep")


def commands(call: Stopwatch) -> None:
    call(f"POST {BOX}/exec", {"command": "printf x"})
    for case in "in a new session", "in a session":
        call(f"POST {BOX}/exec", {"command": "printf x", "session": "s"}, case)
    call(f"DELETE {BOX}/sessions/s")
    actions = [{"write": {"path": "/tmp/s", "content": "x"}}, {"exec": {"command": ":"}}, {"read": {"path": "/tmp/s"}}]
    call(f"POST {BOX}/steps", {"actions": actions})


def files(call: Stopwatch) -> None:
    call(f"PUT {BOX}/folders", path="/tmp/few")
    call(f"PUT {BOX}/files", Raw([b"x"]), path="/tmp/few/a")
    call(f"GET {BOX}/files", at_least=1, path="/tmp/few/a")
    call(f"GET {BOX}/files/stat", path="/tmp/few/a")
    folder(call, "/tmp/few", "")


def folder(call: Stopwatch, path: str, case: str) -> None:
    call(f"GET {BOX}/folders", case=case, path=path)
    archive = call(f"GET {BOX}/archive", case=case, path=path)
    call(f"PUT {BOX}/archive", Raw([archive], "application/x-tar"), case, path="/tmp/unpacked")
    call(f"POST {BOX}/files/move", {"from": "/tmp/unpacked", "to": "/tmp/moved"}, case)
    call(f"DELETE {BOX}/files", case=case, path="/tmp/moved", recursive="true")


def processes(call: Stopwatch) -> None:
    process = BOX + "/processes/{process}"
    terminal = {"columns": 80, "rows": 24}
    call.names["process"] = call(f"POST {BOX}/processes", {"command": "cat", "terminal": terminal})["id"]
    call(f"POST {process}/input", {"data": "x\n"})
    call(f"POST {process}/resize", terminal)
    call(f"GET {BOX}/processes")
    call(f"POST {process}/signal", {"signal": "KILL"})
    call(f"GET {process}", wait_s=10)
    call(f"GET {process}/output")
    call(f"GET {process}/events")


def copies(call: Stopwatch, case: str = "") -> None:
    if call.backend["pause"]:
        call(f"POST {BOX}/pause", case=case)
        call(f"POST {BOX}/resume", case=case)
    if call.backend["snapshot"]:
        call.names["snapshot"] = call(f"POST {BOX}/snapshots", case=case)["id"]
        call("GET /v1/snapshots")
        call("GET /v1/snapshots/{snapshot}")
        call("DELETE /v1/snapshots/{snapshot}", case=case)
        call.names["copy"] = call(f"POST {BOX}/fork", {"count": 1}, case)["sandboxes"][0]["id"]
        call("DELETE /v1/sandboxes/{copy}", case=None)


def large(call: Stopwatch) -> None:
    start(call)
    call(f"PUT {BOX}/files", Raw(gibibyte()), "1 GiB", path="/tmp/large")
    call(f"GET {BOX}/files", None, "1 GiB", GIB, path="/tmp/large")
    call(f"DELETE {BOX}/files", case="1 GiB", path="/tmp/large")

    call(f"POST {BOX}/exec", {"command": FLOOD}, "16 MiB", 16 * MIB)
    call(f"POST {BOX}/exec", {"command": FLOOD, "session": "s"}, "16 MiB in a session", 16 * MIB)
    call(f"POST {BOX}/steps", {"actions": [{"exec": {"command": FLOOD}}]}, "16 MiB", 16 * MIB)
    call.names["process"] = call(f"POST {BOX}/processes", {"command": FLOOD, "await_reader": True}, None)["id"]
    call(f"GET {BOX}/processes/{{process}}/events", None, "16 MiB", 16 * MIB)

    call(f"POST {BOX}/exec", {"command": MAKE_FILES}, f"making {FILES:,} files")
    folder(call, "/tmp/many", f"{FILES:,} files")
    copies(call, f"{FILES:,} files")
    call(f"DELETE {BOX}", case=f"{FILES:,} files")
