"""Tie a checkpoint to one fit's settings and rows, and start a solve from it."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from parerm._absorb.absorbed_fit import AbsorbedProblem
from parerm._atomic import check_writable, local_path
from parerm._data.formula_schema import FormulaSchema
from parerm._fitting.preparing import Prepared
from parerm._fitting.settings import Settings
from parerm._random import stream
from parerm._shard.rows import Shard
from parerm._solvers.checkpoint import Checkpoint, Slot
from parerm._solvers.problem import Problem
from parerm._text import listed, printable
from parerm._typing import Array
from parerm.losses._family import family_of

# Those that decide the objective or the method. The terms show how the columns are coded.
_SETTINGS = (
    "method",
    "admm_rho",
    "fit_intercept",
    "class_weight",
    "penalty_factor",
    "bounds",
    "absorb",
    "is_path",
    "varies_alpha",
)
# In the sums of `_fingerprint`, one changed row shows as about 1, and a row's rounding as less.
_ROUNDING_A_ROW = 1e-11
# Beside the points of a trimmed fit, the positions of their terms are kept under this name.
_KEPT_TERMS = "kept terms"


@contextmanager
def checkpointed(
    settings: Settings, prepare: Callable[[], Prepared], others: Mapping[str, Any]
) -> Iterator[Prepared]:
    """The prepared fit with its checkpoint, which is removed once all its solves have converged.

    ``others`` are further arguments that must stay the same, such as the number of folds.
    """
    if settings.checkpoint is None:
        yield prepare()
        return
    checkpoint = Checkpoint.read(local_path(settings.checkpoint))
    check_writable(settings.checkpoint)
    saved, own = checkpoint.identity, _described(settings, others)
    if saved and (names := [name for name, text in own.items() if saved.get(name) != text]):
        raise _refusal(checkpoint, f"other settings ({listed(names)})")
    prepared = prepare()
    terms, rows = _digest_of_terms(prepared), _fingerprint(prepared.problem)
    slack = 1e-6 + _ROUNDING_A_ROW * prepared.problem.n_rows
    if saved and not _are_close(saved.get("rows"), rows, slack):
        raise _refusal(checkpoint, "other rows or columns")
    if saved and saved.get("terms") != terms:
        raise _refusal(checkpoint, "other terms, from other rows or settings")
    checkpoint.identity = own | {"terms": terms, "rows": rows}
    checkpoint.points = _renumbered(checkpoint.points, prepared)
    try:
        yield replace(prepared, checkpoint=checkpoint)
    except BaseException:
        with suppress(OSError):  # which would hide the error that ended the fit
            checkpoint.write()
        raise
    if checkpoint.unfinished:
        checkpoint.write()
    else:
        checkpoint.remove()


def _renumbered(points: dict[str, Array], prepared: Prepared) -> dict[str, Array]:
    """In the terms that this run solves for. It trims none where memory is short."""
    saved, trimmed = points.pop(_KEPT_TERMS, None), prepared.trimmed
    if saved is None and trimmed is None:
        return points
    objective = prepared.problem.objective
    start = objective.start.reshape(-1, objective.model.n_outputs)
    own = np.arange(len(start)) if trimmed is None else np.flatnonzero(trimmed.is_kept)
    earlier = slice(None) if saved is None else saved.astype(np.intp)
    for name, point in points.items():
        whole = start.copy()
        whole[earlier] = point.reshape(-1, start.shape[1])
        points[name] = whole[own].ravel()
    return points if trimmed is None else points | {_KEPT_TERMS: own}


def _refusal(checkpoint: Checkpoint, what: str) -> ValueError:
    return ValueError(
        f"The checkpoint {printable(checkpoint.path)} is of a fit with {what}. Repeat that fit's "
        "call, delete the file to start afresh, or give checkpoint (--checkpoint) another path."
    )


def _described(settings: Settings, others: Mapping[str, Any]) -> dict[str, Any]:
    loss, strength = settings.loss, settings.strength
    # A user's loss may print its address.
    numbers = {k: v for k, v in getattr(loss, "__dict__", {}).items() if isinstance(v, int | float)}
    values = {name: getattr(settings, name) for name in _SETTINGS} | dict(others)
    values |= {"family": (type(loss).__name__, family_of(loss).link_name, numbers)}
    values |= {"penalty": (strength.value, strength.on_sum), "l1_ratio": strength.l1_ratio}
    return {name: _text(value) for name, value in values.items()}


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return repr(sorted(map(repr, value.items())))
    return repr(value.tolist() if isinstance(value, np.ndarray) else value)


def _digest_of_terms(prepared: Prepared) -> str:
    schema, problem = prepared.dataset.schema, prepared.problem
    levels = problem.loaded.panels.graph.bounds if isinstance(problem, AbsorbedProblem) else ()
    # A hash's levels are numbered, and may be too many to name.
    hashes = schema.plan.hashes if isinstance(schema, FormulaSchema) else {}
    terms = schema.unsure_terms if hashes else schema.terms
    names = [*terms, *map(str, (*hashes.items(), *(schema.classes or ()), *levels))]
    return hashlib.sha256("\0".join(names).encode(errors="surrogatepass")).hexdigest()


def _fingerprint(problem: Problem) -> list[float]:
    """Sums that any changed row changes, whatever the rows' order and shards. It takes a round."""
    moments = problem.objective.moments
    sizes = [np.max(own.rms()) for own in (moments.target, moments.offset)]
    units = _unit(np.array([*sizes, moments.weight / moments.n_rows]))
    scales = np.where(moments.is_dense, _unit(moments.terms.rms()), 1.0)
    direction = stream(0, "checkpoint").uniform(1.0, 2.0, len(scales)) / scales
    sums = problem.engine.total("checking the rows", _waves, direction, units)
    return [moments.n_rows, float(np.log(scales).sum()), *np.log(units).tolist(), *sums.tolist()]


def _unit(sizes: Array) -> Array:
    """A power of two near each, so that their rounding errors do not reach the sums."""
    return np.ldexp(1.0, np.frexp(sizes * math.pi / 3.0)[1])


def _waves(shard: Shard, direction: Array, units: Array) -> Array:
    sums = np.zeros(2)
    for block in shard.blocks():
        phases = block.design.matvec(direction)
        vectors = zip((block.target, block.offset, block.weights), units, (2, 3, 5), strict=True)
        for values, unit, prime in vectors:
            phases += 0.0 if values is None else values * (math.sqrt(prime) / unit)
        sums += np.sin(phases).sum(), np.cos(phases).sum()
    return sums


def _are_close(saved: Any, own: list[float], slack: float) -> bool:
    if not (isinstance(saved, list) and len(saved) == len(own)):
        return False
    pairs = zip(saved, own, strict=True)
    return all(isinstance(a, int | float) and abs(a - b) <= slack for a, b in pairs)


def resumed(problem: Problem, slot: Slot) -> Problem | None:
    """With the slot's point as its warm start, or None if it has none."""
    size = len(problem.objective.free)
    if isinstance(problem, AbsorbedProblem):
        point = slot.point(size + problem.loaded.panels.graph.bounds[-1])
        if point is None or family_of(problem.objective.model.loss).is_quadratic:
            return None
        return replace(problem, warm=(point[:size], point[size:]), first=[])
    if (point := slot.point(size)) is None:
        return None
    objective = problem.objective.starting_from(
        point.reshape(-1, problem.objective.model.n_outputs)
    )
    # The first read's sums are those at a pilot, which the point has left behind.
    return replace(problem, objective=objective, reading=None)
