"""What 1,000 idle sandboxes cost the gateway and the next command, on a gateway of their own."""

import time
from collections.abc import Iterator

from contenders import Client, Field, keyed_gateway, timers
from measure import Row, elapsed_ms, medians, resident_mib

GROUPS, GROUP_SIZE = 20, 50
CROWD = GROUPS * GROUP_SIZE


def run(field: Field) -> Iterator[Row]:
    with keyed_gateway(field.gateway.executable) as gateway, Client.of(gateway).sandbox() as sandbox:
        commands = timers({"sandgate": sandbox}, Client.echo)
        alone = medians(commands)["sandgate"]
        before = resident_mib(gateway.process.pid)

        group = {"count": GROUP_SIZE, "sandbox": {"image": "host", "network": False, "experiment": "crowd"}}
        filling_ms = elapsed_ms(lambda: [gateway.api("POST", "/v1/sandbox-groups", group) for _ in range(GROUPS)])
        yield Row(f"Starting {CROWD:,} sandboxes, {GROUP_SIZE} at a time", "s", {"sandgate": filling_ms / 1000})

        time.sleep(2)
        yield Row(f"`execute` among {CROWD:,} idle sandboxes", "ms", medians(commands) | {"alone": alone})
        growth_kib = (resident_mib(gateway.process.pid) - before) * 1024 / CROWD
        yield Row("Memory, gateway's growth for each", "KiB", {"sandgate": growth_kib})

        stopped = gateway.api("DELETE", "/v1/sandboxes?experiment=crowd")["sandboxes"]
        if len(stopped) != CROWD:
            raise RuntimeError(f"only {len(stopped)} of the crowd were still running")
