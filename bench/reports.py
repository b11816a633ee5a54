"""Times 30-day reports on 10,000 and 100,000 sandboxes with 100 operations each, and checks the percentiles.

cargo build --release --workspace --bins --examples
PYTHONPATH=tools tools/with-postgres python3 bench/reports.py target/release
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from gateway import Gateway, psql, serve
from measure import elapsed_ms, medians

SIZES = (10_000, 100_000)
SINCE = f"from={(datetime.now(UTC) - timedelta(days=30)).date()}"
# What each view asks for. The dashboard sends its requests all at once.
VIEWS = {
    "cost by experiment": [f"usage/cost?group_by=experiment&{SINCE}"],
    "cost by day and backend": [f"usage/cost?group_by=day,backend&{SINCE}"],
    "cost by image": [f"usage/cost?group_by=image&{SINCE}"],
    "cost by label": [f"usage/cost?group_by=label:step&{SINCE}"],
    "latency by backend and operation": [f"usage/latency?group_by=backend,operation&{SINCE}"],
    "latency by image": [f"usage/latency?group_by=image&{SINCE}"],
    "latency by label and operation": [f"usage/latency?group_by=label:step,operation&{SINCE}"],
    "the dashboard": [
        "sandboxes?state=queued,starting,running,paused&limit=1000",
        "sandboxes?state=stopped,failed&limit=15",
        f"usage/cost?group_by=day,backend,experiment&{SINCE}",
        f"usage/latency?group_by=backend,operation&{SINCE}",
        f"usage/failures?{SINCE}",
        "budgets",
    ],
}


def view_ms(gateway: Gateway, paths: list[str]) -> float:
    with ThreadPoolExecutor(len(paths)) as pool:
        return elapsed_ms(lambda: list(pool.map(partial(gateway.api, "GET"), [f"/v1/{path}" for path in paths])))


def measure(build: Path, sandboxes: int) -> dict[str, str]:
    with serve(build / "sandgate", "[sandboxes]\noperation_retention_s = 4000000") as gateway:
        exact = json.loads(
            subprocess.check_output([build / "examples/fill_month", gateway.database_url, str(sandboxes)])
        )
        # As autovacuum would have, in the course of a month.
        psql(gateway.database_url, "VACUUM ANALYZE")
        gateway.api("PUT", "/v1/budgets/everything", {"limit_usd": 100_000, "period": "month"})
        times = medians({name: partial(view_ms, gateway, paths) for name, paths in VIEWS.items()})
        errors = [
            abs(row[field] / figure - 1)
            for row in gateway.api("GET", "/v1/usage/latency?group_by=operation")["rows"]
            for field, figure in zip(("p50_ms", "p95_ms", "p99_ms"), exact[row["operation"]], strict=True)
        ]
    return {**{name: f"{ms:.0f} ms" for name, ms in times.items()}, "worst error of a percentile": f"{max(errors):.1%}"}


def main() -> None:
    small, large = (measure(Path(sys.argv[1]).resolve(), size) for size in SIZES)
    print(f"| 30 days | {SIZES[0]:,} sandboxes | {SIZES[1]:,} sandboxes |\n|---|---|---|")
    for name in small:
        print(f"| {name} | {small[name]} | {large[name]} |")


if __name__ == "__main__":
    main()
