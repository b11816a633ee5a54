"""Resident memory, at rest and during a 1 GiB upload."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from contenders import Client, Field, keyed_gateway
from measure import Row, resident_mib, status_mib


def upload_rise_mib(executable: Path) -> float:
    """On a gateway of its own: one that has served uploads before could reuse the memory that they freed."""
    with keyed_gateway(executable) as gateway, Client.of(gateway).sandbox() as sandbox:
        # This resets the peak that VmHWM reports.
        Path(f"/proc/{gateway.process.pid}/clear_refs").write_text("5")
        before = resident_mib(gateway.process.pid, "VmHWM")
        sandbox.upload("/tmp/large", mib=1024)
        rise = resident_mib(gateway.process.pid, "VmHWM") - before
        sandbox.check_and_remove("/tmp/large", mib=1024)
        return rise


def run(field: Field) -> Iterator[Row]:
    rock = int(subprocess.check_output(["pgrep", "--oldest", "--full", "rock_admin.py"]))
    with field.sandboxes() as clients:
        # A command's parent is the agent.
        agents = {name: status_mib(client.shell("cat /proc/$PPID/status"), "VmRSS") for name, client in clients.items()}
        yield Row("Memory, agent", "MiB", agents)
        gateways = {"sandgate": resident_mib(field.gateway.process.pid), "ROCK": resident_mib(rock)}
        yield Row("Memory, gateway", "MiB", gateways)
    rise = upload_rise_mib(field.gateway.executable)
    yield Row("Memory, gateway's peak rise during a 1 GiB upload", "MiB", {"sandgate": rise})
