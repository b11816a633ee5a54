"""What 1,000 idle sandboxes cost the gateway and the next command, on a gateway of their own."""

import time
from collections.abc import Iterator
from functools import partial

from contenders import ROCK_PREFIX, Client, Field, keyed_gateway, timers
from measure import Row, elapsed_ms, medians, resident_mib

GROUPS, GROUP_SIZE = 20, 50
CROWD = GROUPS * GROUP_SIZE
# Long enough to take in the pings of every link and the check of every sandbox.
IDLING_S = 65
LISTS = f"/v1/sandboxes?limit={CROWD}", f"{ROCK_PREFIX}/sandboxes?page_size=500", "/v2/sandboxes", "/v1/usage/cost"


def run(field: Field) -> Iterator[Row]:
    with keyed_gateway(field.gateway.executable) as gateway, Client.of(gateway).sandbox() as sandbox:

        def command_ms(seconds: float) -> float:
            return medians(timers({"sandgate": sandbox}, Client.echo), seconds)["sandgate"]

        alone_before = command_ms(10)
        before = resident_mib(gateway.process.pid)

        group = {"count": GROUP_SIZE, "sandbox": {"image": "host", "network": False, "experiment": "crowd"}}
        filling_ms = elapsed_ms(lambda: [gateway.api("POST", "/v1/sandbox-groups", group) for _ in range(GROUPS)])
        yield Row(f"Starting {CROWD:,} sandboxes, {GROUP_SIZE} at a time", "s", {"sandgate": filling_ms / 1000})

        among = command_ms(IDLING_S)
        growth_kib = (resident_mib(gateway.process.pid) - before) * 1024 / CROWD
        yield Row("Memory, gateway's growth for each", "KiB", {"sandgate": growth_kib})
        for path in LISTS:
            listing = partial(elapsed_ms, partial(gateway.api, "GET", path))
            yield Row(f"`GET {path}` with {CROWD:,} running", "ms", medians({"sandgate": listing}, 0.5))

        began = time.perf_counter()
        stopped = gateway.api("DELETE", "/v1/sandboxes?experiment=crowd")["sandboxes"]
        yield Row("Stopping them", "s", {"sandgate": time.perf_counter() - began})
        if len(stopped) != CROWD:
            raise RuntimeError(f"only {len(stopped)} of the crowd were still running")

        # The kernel takes their namespaces apart in the background.
        time.sleep(5)
        figures = {"sandgate": among, "alone before": alone_before, "alone after": command_ms(10)}
        yield Row(f"`execute` among {CROWD:,} idle sandboxes", "ms", figures)
