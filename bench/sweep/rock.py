"""ROCK's routes."""

from typing import Any

from contenders import MIB, ROCK_PREFIX, TEXT, form

from .stopwatch import FLOOD, Raw, Stopwatch, gibibyte


class Sandbox:
    def __init__(self, call: Stopwatch, route: str) -> None:
        self.call = call
        call.names["rock"] = ROCK_PREFIX
        self.id = self.result(f"POST {{rock}}/{route}", {"image": call.image})["sandbox_id"]

    def result(self, route: str, body: object = None, case: str = "", at_least: int = 0, **query: Any) -> Any:
        reply = self.call(route, body, case, at_least, **query)
        if reply["status"] != "Success":
            raise RuntimeError(f"{route} failed: {reply}")
        return reply["result"]

    def post(self, route: str, case: str = "", at_least: int = 0, **fields: object) -> None:
        self.result(f"POST {{rock}}/{route}", {"sandbox_id": self.id} | fields, case, at_least)

    def upload(self, content: list[bytes], case: str = "") -> None:
        self.result("POST {rock}/upload", Raw(*form(content, sandbox_id=self.id, target_path="/tmp/upload")), case)


def small(call: Stopwatch) -> None:
    Sandbox(call, "start_async").post("stop")
    sandbox = Sandbox(call, "start")
    sandbox.post("execute", command=["printf", "x"])
    sandbox.post("create_session", session="s")
    sandbox.post("run_in_session", session="s", command="printf x")
    sandbox.post("close_session", session="s")
    sandbox.post("write_file", path="/tmp/a", content="x")
    sandbox.post("read_file", path="/tmp/a")
    sandbox.upload([b"x"])
    for route in "get_status", "is_alive", "get_sandbox_statistics", "sandboxes":
        sandbox.result(f"GET {{rock}}/{route}", sandbox_id=sandbox.id)
    sandbox.result("POST {rock}/sandboxes/batch", {"sandbox_ids": [sandbox.id]})
    sandbox.post("stop")
    sandbox.post("delete")

    call("POST /env/register", {"env_name": "sweep", "image": call.image})
    call("POST /env/list", {})
    for route in "get", "delete":
        call(f"POST /env/{route}", {"env_name": "sweep"})


def large(call: Stopwatch) -> None:
    sandbox = Sandbox(call, "start")
    sandbox.upload(gibibyte(), "1 GiB")
    sandbox.post("write_file", "48 MiB", path="/tmp/a", content=TEXT * (48 * MIB // len(TEXT)))
    sandbox.post("read_file", "48 MiB", 48 * MIB, path="/tmp/a")
    sandbox.post("execute", "16 MiB", 16 * MIB, command=FLOOD)
    sandbox.post("run_in_session", "16 MiB", 16 * MIB, command=FLOOD)
    sandbox.post("stop", "1 GiB")
