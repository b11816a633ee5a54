"""Round trips toward E2B. Its stand-in is the other gateway, behind a relay that delays each direction by 15 ms."""

import queue
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

from contenders import Client, Field, in_front_of
from measure import Row, elapsed_ms, medians

ROUND_TRIP_MS = 30
ACTIONS = [
    {"exec": {"command": "echo hi"}},
    {"write": {"path": "/tmp/step", "content": "hi"}},
    {"read": {"path": "/tmp/step"}},
]


def carry(source: socket.socket, sink: socket.socket) -> None:
    """Reads on while earlier bytes wait, as a long wire does."""
    under_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def receive() -> None:
        with suppress(OSError):
            while data := source.recv(1 << 20):
                under_way.put((time.monotonic() + ROUND_TRIP_MS / 2000, data))
        under_way.put((0, b""))

    threading.Thread(target=receive, daemon=True).start()
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while (piece := under_way.get())[1]:
            time.sleep(max(0, piece[0] - time.monotonic()))
            sink.sendall(piece[1])
        sink.shutdown(socket.SHUT_WR)


@contextmanager
def far_away(url: str) -> Iterator[str]:
    def accept(listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", urlsplit(url).port))
                for ends in (near, far), (far, near):
                    threading.Thread(target=carry, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=[listener], daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def run(field: Field) -> Iterator[Row]:
    with (
        far_away(field.gateway.url) as url,
        in_front_of(field.gateway, url) as gateway,
        Client.of(gateway).sandbox("template:host") as sandbox,
    ):

        def step() -> None:
            reply = gateway.api("POST", f"/v1/sandboxes/{sandbox.sandbox_id}/steps", {"actions": ACTIONS})
            if not reply["ok"]:
                raise RuntimeError(f"a step failed: {reply}")

        for name, call in {"`execute`": sandbox.echo, "A step of command, write and read": step}.items():
            figures = medians({"sandgate": partial(elapsed_ms, call)})
            yield Row(f"{name}, with E2B {ROUND_TRIP_MS} ms away", "ms", figures)
