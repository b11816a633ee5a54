"""Forking a sandbox that holds 300 MB into 16, until each has answered, beside one `cp -a` of the same files.

Also how long a fork stops a sandbox that holds many files.
"""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from contenders import Client, Field
from gateway import Gateway
from measure import Row, elapsed_ms, medians

COPIES = 16
# Bytes in each file, and how many files.
SHAPES = {"one file": (300_000_000, 1), "10,000 files": (30_000, 10_000)}
MANY_FILES = 100_000
# Prints the longest time in ms for which it did not run, once the file /done exists.
STOPWATCH = """
import os, time
longest, last = 0, time.monotonic()
while not os.path.exists("/done"):
    time.sleep(0.002)
    longest, last = max(longest, time.monotonic() - last), time.monotonic()
os.remove("/done")
print(longest * 1000)
"""


def make_state(size: int, count: int) -> str:
    return f"mkdir state && head -c {size * count} /dev/urandom | split -b {size} -a 4 - state/"


def settle(field: Field) -> None:
    """Waits until the last round's files are deleted, which would otherwise slow this one."""
    while any((field.gateway.data_dir / "local/trash").iterdir()):
        time.sleep(0.01)


def fork_ms(field: Field, original: Client, size: int) -> float:
    settle(field)
    began = time.perf_counter()
    forked = field.gateway.api("POST", f"/v1/sandboxes/{original.sandbox_id}/fork", {"count": COPIES})
    copy = original.another()
    for sandbox in forked["sandboxes"]:
        copy.sandbox_id = sandbox["id"]
        copy.expect("/execute", {"stdout": f"{size}\n"}, command=["stat", "-c", "%s", "/state/aaaa"])
    elapsed = (time.perf_counter() - began) * 1000
    for sandbox in forked["sandboxes"]:
        field.gateway.api("DELETE", f"/v1/sandboxes/{sandbox['id']}")
    return elapsed


def copy_ms(field: Field, folder: Path) -> float:
    settle(field)
    elapsed = elapsed_ms(lambda: subprocess.run(["cp", "-a", "state", "copy"], cwd=folder, check=True))
    shutil.rmtree(folder / "copy")
    return elapsed


def frozen_ms(gateway: Gateway, original: Client) -> float:
    api, path = gateway.api, f"/v1/sandboxes/{original.sandbox_id}"
    with ThreadPoolExecutor() as pool:
        stopwatch = pool.submit(api, "POST", f"{path}/exec", {"command": ["python3", "-c", STOPWATCH]})
        time.sleep(0.5)
        [copy] = api("POST", f"{path}/fork", {})["sandboxes"]
        original.shell("touch /done")
    api("DELETE", f"/v1/sandboxes/{copy['id']}")
    return float(stopwatch.result()["stdout"])


def longest_stop(gateway: Gateway, original: Client) -> Row:
    original.shell(f"cd / && {make_state(1000, MANY_FILES)}")
    frozen = {"sandgate": partial(frozen_ms, gateway, original)}
    return Row(f"The longest stop during a fork, with {MANY_FILES:,} files", "ms", medians(frozen))


def run(field: Field) -> Iterator[Row]:
    for shape, (size, count) in SHAPES.items():
        beside_the_data = field.gateway.data_dir.parent
        with field.sandgate.sandbox() as original, tempfile.TemporaryDirectory(dir=beside_the_data) as folder:
            original.shell(f"cd / && {make_state(size, count)}")
            subprocess.run(make_state(size, count), shell=True, cwd=folder, check=True)
            samplers = {
                "sandgate": partial(fork_ms, field, original, size),
                "one `cp -a`": partial(copy_ms, field, Path(folder)),
            }
            yield Row(f"Fork into {COPIES}, with 300 MB in {shape}", "ms", medians(samplers))

    with field.sandgate.sandbox() as original:
        yield longest_stop(field.gateway, original)
