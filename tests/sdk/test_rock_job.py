"""Each unchanged ROCK SDK runs a whole job, and Postgres then holds its cost and a record of each call."""

import json
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

from installs import ROCK_PYTHON_VERSIONS, rock_python, rock_typescript

JOBS = Path(__file__).with_name("rock_jobs")
# At the prices in conftest.py.
NANOS_PER_MILLICPU_MS, NANOS_PER_HALF_GIB_MS = 10, 1000
CALLS = {
    ("start", "ok"): 1,
    ("status", "ok"): 2,
    ("write_file", "ok"): 3,
    ("execute", "ok"): 1,
    ("create_session", "ok"): 1,
    # `cd`, the tests, the nohup line, a poll that finds the job running, one that does not, and `cat`.
    ("run_in_session", "ok"): 6,
    ("read_file", "ok"): 1,
    ("stop", "ok"): 1,
}


@pytest.fixture(params=[*(f"python-{version}" for version in ROCK_PYTHON_VERSIONS), "typescript-1.2.1"])
def job(request):
    language, version = request.param.split("-")
    if language == "python":
        return [rock_python(version), JOBS / "job.py"]
    return ["node", JOBS / "job.mjs", rock_typescript()]


def test_a_job_runs_and_is_accounted_for(job, gateway, backend, image, experiment):
    began_ms = time.time() * 1000
    output = subprocess.check_output([*job, gateway.url, image, experiment], text=True, timeout=240)
    ended_ms = time.time() * 1000

    seen = json.loads(output.splitlines()[-1])
    assert seen["alive"] is True
    assert seen["listing"] == [0, "limit.txt\nprimes.py\ntest_primes.py\n"]
    assert seen["tests"][0] == 0
    assert "Ran 1 test" in seen["tests"][1]
    assert seen["tests"][1].endswith("OK")
    assert seen["nohup"] == [0, "written"]
    assert seen["result"] == "1060\n"

    [sandbox] = gateway.sql(
        "SELECT id, user_name, backend, state, end_reason FROM sandboxes WHERE experiment = :'name'", name=experiment
    )
    assert list(sandbox.values()) == [seen["id"], "lab", backend, "stopped", "requested"]

    [interval] = gateway.sql("SELECT * FROM cost_intervals WHERE sandbox_id = :'id'", id=seen["id"])
    assert began_ms <= interval["started_at"] < interval["ended_at"] <= ended_ms
    billed_ms = interval["ended_at"] - interval["started_at"]
    assert billed_ms >= 5000, "the SDK sleeps this long between polls"
    # The job asks for half a vCPU, and E2B has only whole ones.
    millicpus = 1000 if backend == "e2b" else 500
    assert (interval["millicpus"], interval["memory_bytes"]) == (millicpus, 512 << 20)
    assert interval["cost_nanos"] == billed_ms * (millicpus * NANOS_PER_MILLICPU_MS + NANOS_PER_HALF_GIB_MS)

    report = gateway.api("GET", "/v1/usage/cost?group_by=experiment")["rows"]
    [row] = [row for row in report if row["experiment"] == experiment]
    assert row["cost_usd"] == pytest.approx(interval["cost_nanos"] / 1e9, abs=1e-9)

    calls = gateway.calls(seen["id"])
    assert Counter((call["operation"], call["outcome"]) for call in calls) == CALLS
    assert all(call["backend"] == backend and call["duration_us"] > 0 for call in calls)
    report = gateway.api("GET", "/v1/usage/latency?group_by=experiment")["rows"]
    [row] = [row for row in report if row["experiment"] == experiment]
    assert (row["count"], row["errors"]) == (len(calls), 0)
