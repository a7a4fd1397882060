"""The tables and the chart of fits in memory, in docs/benchmarks.md."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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


def write(rows: Sequence[Row]) -> None:
    """Replace these workloads' lines of the table, and keep the others."""
    with _table(HEADER) as lines:
        lines.update({row.workload: _cells(str(row)) for row in rows})
    _draw({name: cells[4] for name, cells in lines.items()})


def write_variant(workload: str, variant: str, row: Row) -> None:
    with _table(VARIANTS_HEADER) as lines:
        cells = lines.setdefault(workload, [workload, *["not run"] * len(VARIANTS)])
        cells[1 + VARIANTS.index(variant)] = row.speed


@contextmanager
def _table(header: Sequence[str]) -> Iterator[dict[str, list[str]]]:
    """The cells of each workload's line, to be changed."""
    page = DOCS / "benchmarks.md"
    before, found, rest = page.read_text().partition("\n".join(header))
    table, _, after = rest.partition("\n\n")
    lines = {cells[0]: cells for cells in map(_cells, table.strip().splitlines())}
    yield lines
    written = (f"| {' | '.join(cells)} |" for cells in lines.values())
    page.write_text("\n".join([before + found, *written, "", after]))


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.split("|")[1:-1]]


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
