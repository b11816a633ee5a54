"""Times the routes of all three dialects, small and large, on whichever backend a gateway has."""

import statistics
from collections.abc import Iterator

from gateway import Gateway
from measure import Row

from . import e2b, rock, v1
from .stopwatch import Stopwatch

ROUNDS = 5


def run(gateway: Gateway, image: str) -> Iterator[Row]:
    backend = gateway.api("GET", "/v1/backends")["backends"][0]
    call = Stopwatch(gateway, image, backend)
    for dialect in v1, rock, e2b:
        for _ in range(ROUNDS):
            dialect.small(call)
        dialect.large(call)
    for name, times in call.times.items():
        yield Row(f"{backend['kind']}: {name}", "ms", {"sandgate": statistics.median(times)})
