"""Resident memory, at rest and during a 1 GiB upload."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from contenders import Field
from measure import Row, status_mib


def resident_mib(pid: int, figure: str = "VmRSS") -> float:
    return status_mib(Path(f"/proc/{pid}/status").read_text(), figure)


def run(field: Field) -> Iterator[Row]:
    gateway = field.gateway.process.pid
    rock = int(subprocess.check_output(["pgrep", "--oldest", "--full", "rock_admin.py"]))
    with field.sandboxes() as clients:
        # A command's parent is the agent.
        agents = {name: status_mib(client.shell("cat /proc/$PPID/status"), "VmRSS") for name, client in clients.items()}
        yield Row("Memory, agent", "MiB", agents)

        before = resident_mib(gateway)
        yield Row("Memory, gateway", "MiB", {"sandgate": before, "ROCK": resident_mib(rock)})

        # This resets the peak that VmHWM reports.
        Path(f"/proc/{gateway}/clear_refs").write_text("5")
        clients["sandgate"].upload("/tmp/large", mib=1024)
        rise = resident_mib(gateway, "VmHWM") - before
        clients["sandgate"].check_and_remove("/tmp/large", mib=1024)
        yield Row("Memory, gateway's peak rise during a 1 GiB upload", "MiB", {"sandgate": rise})
