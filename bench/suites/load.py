"""Reads of 4 KB under `wrk`, each of which must then be found in Postgres."""

import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from contenders import TEXT, Client, Field
from measure import Row

SCRIPT = Path(__file__).parents[1] / "programs/read.lua"
CONNECTIONS = 64
ROUNDS = 3


def wrk(client: Client, path: str, delay_ms: int = 0) -> dict[str, float]:
    headers = [f"--header={name}: {value}" for name, value in client.headers.items()]
    options = ["--threads=1", f"--connections={CONNECTIONS}", "--duration=2s", f"--script={SCRIPT}", *headers]
    settings = {"BODY": json.dumps({"sandbox_id": client.sandbox_id, "path": path}), "DELAY_MS": str(delay_ms)}
    url = f"{client.url}{client.prefix}/read_file"
    printed = subprocess.check_output(["wrk", *options, url], env=os.environ | settings, text=True)
    totals: dict[str, float] = json.loads(printed.splitlines()[-1])
    if totals["failed"]:
        raise RuntimeError(f"{client.url} failed under load: {totals}")
    # So that no server's last records are written in the next one's time.
    time.sleep(1)
    return totals | {"rate": totals["replies"] / totals["seconds"]}


def median(runs: list[dict[str, float]], figure: str) -> float:
    return statistics.median(run[figure] for run in runs)


def run(field: Field) -> Iterator[Row]:
    with field.sandgate.sandbox() as ours, tempfile.NamedTemporaryFile() as file:
        clients = {"sandgate": ours, "SWE-ReX": field.swerex}
        runs: dict[str, list[dict[str, float]]] = {name: [] for name in clients}
        for _ in range(ROUNDS):
            for name, client in clients.items():
                client.call("/write_file", path=file.name, content=TEXT)
                runs[name].append(wrk(client, file.name))
        rates = {name: median(totals, "rate") for name, totals in runs.items()}
        yield Row(f"Read 4 KB, {CONNECTIONS} connections of `wrk`", "a second", rates, more_is_better=True)

        delay_ms = max(1, round(1000 * CONNECTIONS / (rates["sandgate"] / 2)))
        paced = [wrk(ours, file.name, delay_ms) for _ in range(ROUNDS)]
        at_half = f"p99 at {median(paced, 'rate'):,.0f} a second"
        yield Row(f"{at_half}, as `wrk` sees it", "ms", {"sandgate": median(paced, "p99_ms")})
        yield Row(f"{at_half}, less each call's time with the agent", "ms", {"sandgate": median(paced, "added_p99_ms")})

    query = "SELECT count(*) FROM operations WHERE sandbox_id = :'id' AND operation = 'read_file' AND outcome = 'ok'"
    recorded = field.gateway.sql(query, id=ours.sandbox_id)[0]["count"]
    replies = sum(totals["replies"] for totals in runs["sandgate"] + paced)
    # Calls in flight at the end of a round are recorded, but wrk does not count them.
    if not replies <= recorded <= replies + 2 * ROUNDS * CONNECTIONS:
        raise RuntimeError(f"wrk had {replies} replies, and Postgres has {recorded}")
    yield Row(f"Recorded in Postgres, for {replies:,.0f} replies", "reads", {"sandgate": recorded})
