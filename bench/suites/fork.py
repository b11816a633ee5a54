"""Forking a sandbox that holds 300 MB into 16, until each has answered, beside one `cp -a` of the same files."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from contenders import Client, Field
from measure import Row, elapsed_ms, medians

COPIES = 16
# Bytes in each file, and how many files.
SHAPES = {"one file": (300_000_000, 1), "10,000 files": (30_000, 10_000)}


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
