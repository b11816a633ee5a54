"""A whole rollout through ROCK's Python SDK, whose own sleeps count too."""

import os
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from contenders import Field
from measure import Row

PROGRAM = Path(__file__).parents[1] / "programs/sdk_rollout.py"
ROUNDS = 3


def run(field: Field) -> Iterator[Row]:
    def seconds(url: str) -> float:
        argv = [os.environ["ROCK_PYTHON"], str(PROGRAM), url, field.gateway.key]
        # The SDK logs a traceback for each upload, since neither server has OSS.
        printed = [subprocess.check_output(argv, stderr=subprocess.PIPE) for _ in range(ROUNDS)]
        return statistics.median(float(output.split()[-1]) for output in printed)

    figures = {"sandgate": seconds(field.sandgate.url), "ROCK": seconds(field.rock.url)}
    yield Row("A rollout through the SDK: start, `upload_dir`, 20 commands, a nohup job, stop", "s", figures)
