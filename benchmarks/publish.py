"""The table and the chart of docs/speed.md. The README shows the same chart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import Timing

DOCS = Path(__file__).parent.parent / "docs"
HEADER = (
    "| Workload | parerm, s | Fastest peer | Peer, s | Speed-up | Reads' worth | Extra memory |",
    "| --- | ---: | --- | ---: | ---: | ---: | ---: |",
)


@dataclass(frozen=True)
class Row:
    workload: str
    ours: Timing
    peer: Timing | None
    reads: float
    memory: float
    limit: float

    def __str__(self) -> str:
        seconds = self.limit if self.peer is None else self.peer.seconds
        over = "over " if self.peer is None else ""
        speed = f"{over}{seconds / self.ours.seconds:.1f}x" if self.ours.is_accurate else "missed"
        peer = "none in time" if self.peer is None else f"{self.peer.name}, {self.peer.setting}"
        cells = [self.workload, f"{self.ours.seconds:.3g}", peer, f"{over}{seconds:.3g}", speed]
        return f"| {' | '.join(cells)} | {self.reads:,.0f} | {self.memory:.0%} |"


def write(rows: Sequence[Row]) -> None:
    """Replace these workloads' lines of the table, and keep the others."""
    page = DOCS / "speed.md"
    before, header, rest = page.read_text().partition("\n".join(HEADER))
    table, _, after = rest.partition("\n\n")
    lines = [*table.strip().splitlines(), *map(str, rows)]
    by_workload = {line.split("|")[1].strip(): line for line in lines}
    page.write_text("\n".join([before + header, *by_workload.values(), "", after]))
    _draw({name: line.split("|")[5].strip() for name, line in by_workload.items()})


def _draw(speeds: dict[str, str]) -> None:
    ratios = [
        float(s.removeprefix("over ").rstrip("x").replace("missed", "0")) for s in speeds.values()
    ]
    figure = Figure(figsize=(9, 0.3 * len(speeds) + 1.0), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(speeds), ratios, color="#2a6f97", height=0.65)
    axes.bar_label(bars, list(speeds.values()), padding=3)
    axes.axvline(1, color="#555555", linewidth=1)
    axes.set(xlabel="Times faster than the fastest peer, at equal accuracy (line: level)")
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    (DOCS / "figures").mkdir(exist_ok=True)
    figure.savefig(DOCS / "figures" / "speed.png", dpi=110)
