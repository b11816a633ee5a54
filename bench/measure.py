"""Timing, and the rows of the table."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

HEADER = "| Measure | sandgate | Beside it | How many times better |\n|---|---|---|---|"
ROUNDS = 5


@dataclass
class Row:
    """One measure of `sandgate`, and of whatever it is compared with."""

    measure: str
    unit: str
    figures: Mapping[str, float]
    more_is_better: bool = False

    def __str__(self) -> str:
        others = dict(self.figures)
        ours = others.pop("sandgate")
        beside = ", ".join(f"{name} {self.show(figure)}" for name, figure in others.items())
        ratios = ", ".join(f"{self.ratio(ours, figure):.1f}x {name}" for name, figure in others.items())
        return f"| {self.measure} | {self.show(ours)} | {beside} | {ratios} |"

    def show(self, figure: float) -> str:
        return f"{figure:,.0f} {self.unit}" if figure >= 100 else f"{figure:.3g} {self.unit}"

    def ratio(self, ours: float, theirs: float) -> float:
        return ours / theirs if self.more_is_better else theirs / ours


def elapsed_ms(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000


def medians(samplers: Mapping[str, Callable[[], float]], seconds: float = 2) -> dict[str, float]:
    """Each sampler's median over about `seconds`. They take turns, so a drift in the machine's speed hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for warm_up in samplers.values():
        warm_up()
    for _ in range(ROUNDS):
        for name, sample in samplers.items():
            until = time.monotonic() + seconds / ROUNDS
            while time.monotonic() < until:
                samples[name].append(sample())
    return {name: statistics.median(values) for name, values in samples.items()}


def status_mib(status: str, field: str) -> float:
    """A memory figure from the text of /proc/PID/status."""
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def resident_mib(pid: int, figure: str = "VmRSS") -> float:
    return status_mib(Path(f"/proc/{pid}/status").read_text(), figure)
