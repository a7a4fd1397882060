"""Which numbers of shards the workers have room for. A shard must fit in one task's memory."""

from dataclasses import replace

from parerm._data.loading import reader_for
from parerm._engine.meter import Meter
from parerm._engine.schedulers import count_threads
from parerm._fitting.preparing import Prepared
from parerm._studies.plan import StudyPlan

# A shard is put together from its pieces, which for a moment lie beside it.
_COPIES = 2
_STEP = 4


def fewest_shards(pooled: Prepared, meter: Meter) -> int:
    """A power of two, or 1 for input that is in memory."""
    if not pooled.source.is_lazy:
        return 1
    moments, can_hold = pooled.problem.objective.moments, reader_for(pooled.source, meter).can_cache
    size, count = 8.0 * moments.n_rows * (moments.row_cost + 1.0), 1
    # No shard is smaller than a piece, and those have been shown to fit.
    while count < pooled.dataset.engine.n_shards and not can_hold(
        _COPIES * size * min(count_threads() / count, 1.0)
    ):
        count *= 2
    return min(count, pooled.dataset.engine.n_shards)


def with_room(plan: StudyPlan, fewest: int) -> StudyPlan:
    """With the usual numbers of shards raised until all fit. Those that were asked for stay."""
    factor, least = 1, min(settings.n_shards or 1 for settings in plan.runs)
    while plan.has_usual_shards and factor * least < fewest:
        factor *= _STEP
    runs = (replace(s, n_shards=factor * (s.n_shards or 1)) for s in plan.runs)
    return replace(plan, runs=tuple(runs))


def no_room(n_shards: int, fewest: int) -> str:
    return (
        f"Not run, because each of {n_shards:,} shards would be too large for its worker's memory. "
        f"Use {fewest:,} or more (--shards)."
    )
