"""One client for the three servers, which take the same calls. Every reply is checked, so no failure is timed."""

import http.client
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from gateway import Gateway, serve
from measure import elapsed_ms

ROCK_PREFIX = "/apis/envs/sandbox/v1"
MIB = 1 << 20
RANDOM_MIB = os.urandom(MIB)
TEXT = "0123456789abcde\n" * 256


def form(file: list[bytes], **fields: str) -> tuple[list[bytes], str]:
    """A multipart body, and its content type."""
    boundary = "7f3c9a1e5b2d4c68a0e1f2d3c4b5a697"
    part = f"--{boundary}\r\nContent-Disposition: form-data; name="
    head = "".join(f'{part}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items())
    head += f'{part}"file"; filename="data"\r\n\r\n'
    return [head.encode(), *file, f"\r\n--{boundary}--\r\n".encode()], f"multipart/form-data; boundary={boundary}"


@dataclass
class Client:
    """A keep-alive connection. With a `prefix` it speaks ROCK's enveloped dialect; without, SWE-ReX's bare one."""

    url: str
    prefix: str = ROCK_PREFIX
    headers: dict[str, str] = field(default_factory=dict)
    sandbox_id: str = ""

    def __post_init__(self) -> None:
        self.connection = http.client.HTTPConnection(urlsplit(self.url).netloc)
        self.used_at = 0.0

    @classmethod
    def of(cls, gateway: Gateway) -> Self:
        return cls(gateway.url, headers={"X-Key": gateway.key})

    def another(self) -> Self:
        """The same sandbox on a connection of its own."""
        return replace(self)

    def send(self, method: str, route: str, body: bytes | Iterable[bytes] | None, headers: dict[str, str]) -> Any:
        # The peers drop a connection that has been idle for a few seconds.
        if time.monotonic() - self.used_at > 3:
            self.connection.close()
        self.connection.request(method, self.prefix + route, body, self.headers | headers)
        response = self.connection.getresponse()
        reply = json.loads(response.read())
        self.used_at = time.monotonic()
        if response.status not in (200, 201) or (self.prefix and reply["status"] != "Success"):
            raise RuntimeError(f"{self.url} failed {route}: {reply}")
        return reply["result"] if self.prefix else reply

    def call(self, route: str, **fields: object) -> Any:
        sandbox = {"sandbox_id": self.sandbox_id} if self.sandbox_id else {}
        return self.send("POST", route, json.dumps(sandbox | fields).encode(), {"Content-Type": "application/json"})

    def expect(self, route: str, wanted: dict[str, object], **fields: object) -> None:
        result = self.call(route, **fields)
        if not wanted.items() <= result.items():
            raise RuntimeError(f"{self.url} answered {route} with {result}, not {wanted}")

    def echo(self) -> None:
        self.expect("/execute", {"stdout": "hi\n"}, command=["echo", "hi"])

    def shell(self, script: str) -> str:
        return str(self.call("/execute", command=["sh", "-c", script])["stdout"])

    def upload(self, path: str, mib: int) -> None:
        body, content_type = form([RANDOM_MIB] * mib, target_path=path, sandbox_id=self.sandbox_id)
        self.send("POST", "/upload", body, {"Content-Type": content_type, "Content-Length": str(sum(map(len, body)))})

    def check_and_remove(self, path: str, mib: int) -> None:
        size = self.shell(f"stat -c %s {path}; rm {path}")
        if size != f"{mib * MIB}\n":
            raise RuntimeError(f"{self.url} stored {size!r} bytes of a {mib} MiB upload")

    @contextmanager
    def sandbox(self, image: str = "host") -> Iterator[Self]:
        """A client of a new sandbox, started as the SDK does it but polled every 10 ms in place of every 3 s."""
        started = replace(self, sandbox_id="")
        started.sandbox_id = started.call("/start_async", image=image)["sandbox_id"]
        try:
            while not started.send("GET", f"/get_status?sandbox_id={started.sandbox_id}", None, {})["is_alive"]:
                time.sleep(0.01)
            yield started
        finally:
            started.call("/stop")


def make_key(gateway: Gateway, *arguments: str) -> str:
    storage = [f"--data-dir={gateway.data_dir}", f"--database-url={gateway.database_url}"]
    key = subprocess.check_output([gateway.executable, "keys", "create", *arguments, *storage], text=True)
    # It reads its keys once a second.
    time.sleep(1.5)
    return key.strip()


@contextmanager
def keyed_gateway(executable: Path, config: str = "") -> Iterator[Gateway]:
    """A gateway that demands a key, with an ordinary one."""
    with serve(executable, config) as gateway:
        gateway.key = make_key(gateway, "bench")
        yield gateway


def in_front_of(peer: Gateway, url: str, config: str = "") -> AbstractContextManager[Gateway]:
    """A gateway whose E2B is `peer`, which it reaches at `url`."""
    os.environ["PEER_KEY"] = peer.key
    backend = f"backends.e2b = {{ kind = 'e2b', api_url = '{url}', sandbox_url = '{url}', api_key_env = 'PEER_KEY' }}"
    return keyed_gateway(peer.executable, f"{backend}\n{config}")


class Field:
    """The servers in the race."""

    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self.sandgate = Client.of(gateway)

    @cached_property
    def rock(self) -> Client:
        return Client(os.environ["ROCK_PEER_URL"])

    @cached_property
    def swerex(self) -> Client:
        return Client(os.environ["SWEREX_PEER_URL"], prefix="", headers={"X-API-Key": "peer"})

    @contextmanager
    def sandboxes(self) -> Iterator[dict[str, Client]]:
        """A running sandbox on each server. SWE-ReX's server is its one sandbox."""
        with self.sandgate.sandbox() as sandgate, self.rock.sandbox() as rock:
            yield {"sandgate": sandgate, "ROCK": rock, "SWE-ReX": self.swerex}


def timers(clients: dict[str, Client], action: Callable[[Client], object]) -> dict[str, Callable[[], float]]:
    return {name: partial(elapsed_ms, partial(action, client)) for name, client in clients.items()}
