"""Whole programs, unchanged: a job in JavaScript, and a benchmark that was written for hosted E2B."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from e2b import Sandbox

from installs import e2b_javascript, wheels


def test_the_javascript_sdk_runs_a_job(experiment):
    job = ["node", Path(__file__).with_name("job.mjs"), e2b_javascript(), f"{experiment} & more"]
    assert json.loads(subprocess.check_output(job, timeout=120)) == {
        "sum": "55\n",
        "failure": 3,
        "echoed": "typed",
        "files": ["result", "sum.sh"],
        "read": "55\n",
        "downloaded": "55\n",
        "listed": [True],
        "killed": True,
        "running": False,
    }


@pytest.fixture
def bench(tmp_path):
    """Runs one of the benchmark's commands, and gives its last line."""
    script = os.environ.get("SANDGATE_TEST_E2B_BENCH")
    assert script, "set SANDGATE_TEST_E2B_BENCH to the path of e2b_bench.py"

    def bench(command):
        environment = {**os.environ, "E2B_COST_LOG": str(tmp_path / "cost.log")}
        output = subprocess.check_output([sys.executable, script, *command.split()], env=environment, timeout=600)
        print(output.decode())
        return json.loads(output.splitlines()[-1])

    return bench


@pytest.fixture(scope="module")
def _base_with_wheels(gateway):
    """Puts a snapshot in the place of `base`, in which pip finds NumPy and pandas with no network."""
    with Sandbox.create() as sandbox:
        version = sandbox.commands.run("python3 -V").stdout.split()[1]
        for wheel in wheels(version, "numpy", "pandas"):
            sandbox.files.write(f"/opt/wheels/{wheel.name}", wheel.read_bytes())
        sandbox.files.write("/etc/pip.conf", "[global]\nno-index = true\nfind-links = /opt/wheels\ncompile = false\n")
        sandbox.create_snapshot(name="base")
    yield
    Sandbox.delete_snapshot("base")


def test_bench_cold(bench):
    summary = bench("cold --n 4 --conc 2")
    assert (summary["n"], summary["errors"]) == (4, [])


def test_bench_channel(bench):
    summary = bench("channel --iters 5")
    assert summary["transport_retries"] == 0
    assert [result["bytes"] for result in summary["results"] if "bytes" in result] == [64 << 20, 512 << 20]


def test_bench_rollout(bench):
    summary = bench("rollout --n 4 --steps 10")
    assert (summary["create_errors"], summary["steps_ok"], summary["errors"]) == ([], 40, 0)


def test_bench_cleanup(bench, create):
    create()
    assert bench("cleanup")["killed"] >= 1
    assert Sandbox.list().next_items() == []


@pytest.mark.local
@pytest.mark.usefixtures("_base_with_wheels")
def test_bench_snapshot(bench):
    summary = bench("snapshot")
    assert {key: value for key, value in summary.items() if "error" in key} == {}
    assert {"fork4_ms", "resume_to_exec_ms", "snapshot_deleted"} <= summary.keys()


@pytest.mark.local
@pytest.mark.usefixtures("_base_with_wheels")
def test_bench_forkmany(bench):
    summary = bench("forkmany --n 3 --iters 1")
    assert "error" not in summary
    assert [(round["ok"], round["errors"]) for round in summary["reps"]] == [(3, [])]
