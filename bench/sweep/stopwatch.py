"""A client that checks each reply and keeps its time."""

import http.client
import json
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode, urlsplit

from contenders import MIB, RANDOM_MIB
from gateway import Gateway

GIB = 1024 * MIB
FILES = 50_000
# Empty, since freeing their blocks would time the disk and not the route.
MAKE_FILES = f"mkdir /tmp/many && cd /tmp/many && seq {FILES} | xargs touch"
FLOOD = f"yes 0123456789abcde | head -c {16 * MIB}"
KEPT_OF_A_REPLY = 128 * MIB


@dataclass
class Raw:
    """A body that is not JSON."""

    pieces: list[bytes]
    content_type: str = "application/octet-stream"


def gibibyte() -> list[bytes]:
    return [RANDOM_MIB] * (GIB // MIB)


class Stopwatch:
    def __init__(self, gateway: Gateway, image: str, backend: dict[str, Any]) -> None:
        self.connection = http.client.HTTPConnection(urlsplit(gateway.url).netloc)
        self.headers = {"X-Key": gateway.key}
        self.image, self.backend = image, backend
        self.names: dict[str, object] = {}
        """What stands for the `{names}` in a route."""
        self.times: defaultdict[str, list[float]] = defaultdict(list)

    def __call__(self, route: str, body: object = None, case: str | None = "", at_least: int = 0, **query: Any) -> Any:
        """Gives the reply's JSON, or else its bytes. With `case=None` the call only prepares others."""
        method, path = route.format(**self.names).split()
        if not isinstance(body, Raw):
            body = Raw([] if body is None else [json.dumps(body).encode()], "application/json")
        headers = {"Content-Type": body.content_type, "Content-Length": str(sum(map(len, body.pieces)))}

        began = time.perf_counter()
        self.connection.request(method, f"{path}?{urlencode(query)}", body.pieces, self.headers | headers)
        response, pieces, length = self.connection.getresponse(), [], 0
        while piece := response.read(MIB):
            length += len(piece)
            if length <= KEPT_OF_A_REPLY:
                pieces.append(piece)
        if case is not None:
            self.times[f"`{route}` {case}".strip()].append((time.perf_counter() - began) * 1000)

        reply = b"".join(pieces)
        if response.status >= 300 or length < at_least:
            raise RuntimeError(f"{route} {case} gave {response.status} and {length} bytes: {reply[:500]!r}")
        return json.loads(reply) if reply and response.headers.get_content_type() == "application/json" else reply
