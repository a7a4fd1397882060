"""The tables and the chart of docs/speed.md. The README shows the same chart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import Timing
from benchmarks.workloads import VARIANTS

DOCS = Path(__file__).parent.parent / "docs"
HEADER = (
    "| Workload | parerm, s | Fastest peer | Peer, s | Speed-up | Reads' worth | Extra memory |",
    "| --- | ---: | --- | ---: | ---: | ---: | ---: |",
)
VARIANTS_HEADER = (f"| Workload | {' | '.join(VARIANTS)} |", "| --- |" + " ---: |" * len(VARIANTS))


@dataclass(frozen=True)
class Row:
    workload: str
    ours: Timing
    peer: Timing | None
    reads: float
    memory: float
    limit: float

    @property
    def _peers_seconds(self) -> tuple[str, float]:
        return ("over ", self.limit) if self.peer is None else ("", self.peer.seconds)

    @property
    def speed(self) -> str:
        over, seconds = self._peers_seconds
        return f"{over}{seconds / self.ours.seconds:.1f}x" if self.ours.is_accurate else "missed"

    def __str__(self) -> str:
        peer = "none in time" if self.peer is None else f"{self.peer.name}, {self.peer.setting}"
        seconds = "{}{:.3g}".format(*self._peers_seconds)
        cells = [self.workload, f"{self.ours.seconds:.3g}", peer, seconds, self.speed]
        return f"| {' | '.join(cells)} | {self.reads:,.0f} | {self.memory:.0%} |"


def variants_line(workload: str, variants: Sequence[Row]) -> str:
    return f"| {workload} | {' | '.join(row.speed for row in variants)} |"


def write(rows: Sequence[Row]) -> None:
    lines = _update(HEADER, [str(row) for row in rows])
    _draw({name: line.split("|")[5].strip() for name, line in lines.items()})


def write_variants(workload: str, variants: Sequence[Row]) -> None:
    _update(VARIANTS_HEADER, [variants_line(workload, variants)])


def _update(header: Sequence[str], lines: Sequence[str]) -> dict[str, str]:
    """Replace these workloads' lines of a table, and keep the others."""
    page = DOCS / "speed.md"
    before, found, rest = page.read_text().partition("\n".join(header))
    table, _, after = rest.partition("\n\n")
    everything = [*table.strip().splitlines(), *lines]
    by_workload = {line.split("|")[1].strip(): line for line in everything}
    page.write_text("\n".join([before + found, *by_workload.values(), "", after]))
    return by_workload


def _draw(speeds: dict[str, str]) -> None:
    ratios = [
        float(s.removeprefix("over ").rstrip("x").replace("missed", "0")) for s in speeds.values()
    ]
    figure = Figure(figsize=(9, 0.3 * len(speeds) + 1.0), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(speeds), ratios, color="#2a6f97", height=0.65)
    axes.bar_label(bars, list(speeds.values()), padding=3, bbox={"color": "white", "pad": 0.5})
    axes.axvline(1, color="#555555", linewidth=1)
    axes.set(xlabel="Times faster than the fastest peer, at equal accuracy (line: level)")
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    (DOCS / "figures").mkdir(exist_ok=True)
    figure.savefig(DOCS / "figures" / "speed.png", dpi=110)
