"""The programs in examples/ run as they are."""

import os
import subprocess
import sys

import pytest

from installs import REPOSITORY


@pytest.mark.local
def test_a_group_rollout_scores_each_answer_and_prints_what_the_ledger_holds(gateway, image):
    settings = {"SANDGATE_URL": gateway.url, "SANDGATE_IMAGE": image}
    example = [sys.executable, REPOSITORY / "examples/group_rollout.py"]
    *scores, total = subprocess.check_output(example, env=os.environ | settings, text=True).splitlines()

    assert [line.split()[1] for line in scores] == ["1", "0", "0", "0"]
    rows = gateway.api("GET", "/v1/usage/cost?group_by=experiment")["rows"]
    [row] = [row for row in rows if (row["experiment"] or "").startswith("rollout-")]
    count, cost = total.split(" sandboxes cost $")
    assert int(count) == row["sandboxes"] == 5
    assert float(cost) == pytest.approx(row["cost_usd"], abs=1e-6)
