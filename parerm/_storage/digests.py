"""Sums over rows to the files' records, and back."""

import math
from dataclasses import astuple, fields
from typing import Any

import numpy as np

from parerm._data.schema import Schema
from parerm._results.fitted import Ledger, groups_of
from parerm._shard.expansion import Meat
from parerm._shard.moments import Moments, Spread
from parerm._shard.sums import RowMeans
from parerm._shard.targets import TargetSums
from parerm._solvers.digest import Digest
from parerm._solvers.drift import Travel
from parerm._storage import records
from parerm._storage.records import require
from parerm._storage.values import finite_or_none, optional, read_matrix, write_matrix
from parerm._typing import Array


def write_ledger(ledger: Ledger) -> records.Ledger:
    travel = None
    if (own := ledger.travel) is not None:
        by_level, by_baseline = own.by_level.tolist(), own.by_baseline.tolist()
        second = finite_or_none(own.second)
        travel = records.Travel(own.first.tolist(), second, by_level, by_baseline)
    last = optional(finite_or_none, ledger.last_distance)
    return records.Ledger(write_digest(ledger.digest), travel, ledger.batches, last)


def read_ledger(record: records.Ledger, schema: Schema, n_outputs: int) -> Ledger:
    travel, n_terms = None, schema.n_terms
    if (stored := record.travel) is not None:
        first, by_level = (
            _vector(v, n_terms * n_outputs, "ledger.travel")
            for v in (stored.first, stored.by_level)
        )
        n_baselines = len(groups_of(schema)) * n_outputs
        by_baseline = _vector(stored.by_baseline, n_baselines, "ledger.travel.by_baseline")
        second = math.inf if stored.second is None else stored.second
        travel = Travel(first, second, by_level, by_baseline)
    digest = read_digest(record.sums, n_terms, n_outputs, "ledger.sums")
    return Ledger(digest, travel, record.batches, record.last_distance)


def _write_numbers(sums: Any) -> dict[str, float | None]:
    return {
        f.name: finite_or_none(value) for f, value in zip(fields(sums), astuple(sums), strict=True)
    }


def _read_numbers(kind: Any, stored: dict[str, float | None], place: str) -> Any:
    names = [f.name for f in fields(kind)]
    require(set(stored) == set(names), place, f"an object with {', '.join(names)}")
    return kind(**{name: math.nan if value is None else value for name, value in stored.items()})


def write_digest(digest: Digest) -> records.Digest:
    moments = digest.moments
    terms, target, offset = (
        records.Spread(np.ravel(spread.mean).tolist(), np.ravel(spread.variance).tolist())
        for spread in (moments.terms, moments.target, moments.offset)
    )
    return records.Digest(
        n_rows=moments.n_rows,
        weight=moments.weight,
        n_effective=moments.n_effective,
        least_weight=moments.least_weight,
        terms=terms,
        target=target,
        offset=offset,
        single_precision=np.flatnonzero(moments.is_single).tolist(),
        target_sums=_write_numbers(moments.targets),
        is_centred=bool(digest.centre.any()),
        axes=write_matrix(digest.axes),
        origin=digest.origin.tolist(),
        loss=digest.loss,
        gradient=digest.gradient.tolist(),
        hessian=optional(write_matrix, digest.hessian),
        meat=write_matrix(digest.meat.outer),
        meat_gradient=digest.meat.first.tolist(),
        means=_write_numbers(digest.means),
    )


def read_digest(record: records.Digest, n_terms: int, n_outputs: int, place: str) -> Digest:
    def spread(key: str, size: int) -> Spread:
        stored = getattr(record, key)
        pair = [_vector(v, size, f"{place}.{key}") for v in (stored.mean, stored.variance)]
        return Spread(*(v if size > 1 or key == "terms" else v.reshape(()) for v in pair))

    def matrix(key: str, n_columns: int) -> Array:
        values = read_matrix(getattr(record, key), rank, f"{place}.{key}")
        is_sound = values.shape[1] == n_columns and np.isfinite(values).all()
        require(is_sound, f"{place}.{key}", f"{rank:,} x {n_columns:,} finite numbers")
        return values

    terms, rank = spread("terms", n_terms), len(record.origin)
    centre = np.where((np.arange(n_terms) > 0) & record.is_centred, terms.mean, 0.0)
    moments = Moments(
        n_rows=record.n_rows,
        weight=record.weight,
        n_effective=record.n_effective,
        terms=terms,
        target=spread("target", n_outputs),
        offset=spread("offset", 1),
        typical=centre,
        row_cost=float(n_terms),
        is_dense=np.ones(n_terms, dtype=bool),
        is_single=np.isin(np.arange(n_terms), record.single_precision),
        targets=_read_numbers(TargetSums, record.target_sums, f"{place}.target_sums"),
        least_weight=record.least_weight,
    )
    first = _vector(record.meat_gradient, rank, f"{place}.meat_gradient")
    means = _read_numbers(RowMeans, {**record.means, "n_flat": 0}, f"{place}.means")
    return Digest(
        moments=moments,
        centre=centre,
        axes=matrix("axes", n_terms * n_outputs),
        origin=np.array(record.origin),
        loss=record.loss,
        gradient=_vector(record.gradient, rank, f"{place}.gradient"),
        hessian=None if record.hessian is None else matrix("hessian", rank),
        meat=Meat(matrix("meat", rank), first, 1.0 / record.n_effective),
        means=means,
    )


def _vector(values: list[float], size: int, place: str) -> Array:
    require(len(values) == size, place, f"{size:,} numbers")
    return np.array(values)
