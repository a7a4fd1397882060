"""A fitted model, and its sums over rows, to the files' records and back."""

import contextlib
import math
from dataclasses import astuple, fields, is_dataclass
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from msgspec.structs import asdict, replace

from parerm._absorb.effects import Effects, FactorEffects
from parerm._absorb.levels import Levels, spellings
from parerm._columns import as_labels, level_name, level_names
from parerm._covariance.cov_types import COV_TYPES
from parerm._data.periods import ForwardSplit
from parerm._data.schema import Schema
from parerm._data.witnesses import WITNESS
from parerm._files.libsvm import Numbering
from parerm._files.seen import SeenFile
from parerm._results.fitted import (
    Batch,
    Estimates,
    Fitted,
    RunningSums,
    Search,
    Selection,
    Unpenalised,
    groups_of,
    mixed,
)
from parerm._results.report import Report
from parerm._shard.expansion import Meat
from parerm._shard.moments import Moments, Spread, TargetSums
from parerm._shard.sums import RowMeans
from parerm._solvers.sufficient import PredictorShift, SufficientStatistics
from parerm._storage import records
from parerm._storage.records import DamageError, require
from parerm._storage.terms import read_schema, write_schema
from parerm._storage.values import (
    finite_or_none,
    optional,
    read_matrix,
    read_value,
    write_matrix,
    write_value,
)
from parerm._text import listed, printable, quoted
from parerm._typing import Array
from parerm._version import __version__
from parerm.losses import _BUILT_IN, Huber, Loss, NegativeBinomial
from parerm.losses._continuous import has_auto_delta, with_delta
from parerm.losses._counts import is_to_estimate
from parerm.losses._family import family_of
from parerm.losses._ordinal import is_ordinal

# This stands for NegativeBinomial("estimate"), where the model's loss holds the estimate.
_TO_ESTIMATE = {"loss": "estimate"}
# Likewise for Huber("auto").
_AUTO = {"loss": "auto"}
# More coefficients are stored as bytes, and without the zeros of a hash's empty levels.
_MOST_LISTED = 50_000
_MOST_COEFFICIENTS = 2**28


def to_document(estimator: records.Estimator, fitted: Fitted) -> records.Document:
    return records.Document(
        format=records.FORMAT,
        version=records.VERSION,
        written_by=f"parerm {__version__}",
        estimator=write_estimator(estimator, fitted.loss),
        loss=write_loss(fitted.loss),
        fit=records.Fit(**{name: getattr(fitted, name) for name in records.Fit.__struct_fields__}),
        report={name: _spelled(value) for name, value in vars(fitted.report).items()},
        coding=write_schema(fitted.schema),
        estimates=_write_estimates(fitted.estimates),
        cross_validation=optional(_write_selection, fitted.selection),
        absorbed=optional(_write_effects, fitted.effects),
        ledger=optional(_write_running_sums, fitted.running_sums),
        unpenalised=optional(_write_unpenalised, fitted.unpenalised),
    )


def _spelled(value: Any) -> Any:
    """Infinity and NaN as text, because JSON has neither."""
    if isinstance(value, tuple):
        return [_spelled(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def from_document(document: records.Document, own: Loss | None) -> tuple[records.Estimator, Fitted]:
    fit, loss, schema = document.fit, read_loss(document.loss, own), read_schema(document.coding)
    require(not (is_to_estimate(loss) or has_auto_delta(loss)), "loss.parameters", "numbers")
    n_outputs = count_outputs(loss, schema)
    size = schema.n_terms * n_outputs
    estimates = _read_estimates(document.estimates, size)
    rises = np.diff(estimates.coef[1 : schema.n_constant_terms]) >= 0
    require(rises.all(), "estimates.coefficients", "those of rising thresholds")
    cov_types = [None] if estimates.covariance_root is None else list(COV_TYPES)
    require(fit.cov_type in cov_types, "fit.cov_type", f"one of {listed(cov_types)}")
    is_absorbed, has_several = document.absorbed is not None, size > schema.n_terms
    require(not (is_absorbed and has_several), "absorbed", "null for several outputs")
    require(is_absorbed == (document.report.n_absorbed > 0), "absorbed", "as the report has it")
    names_offset = fit.named.keys() & {"offset", "exposure"}
    require(fit.has_offset or not names_offset, "fit.has_offset", "true")
    copied, selection = asdict(fit), document.cross_validation
    if fit.numbering is not None:
        copied["numbering"] = Numbering(**asdict(fit.numbering))
    if (search := fit.search) is not None:
        shapes = {(len(fold), len(row)) for fold in search.scores for row in fold or [[]]}
        require(shapes == {(len(search.l1_ratios), len(search.Cs))}, "fit.search.scores", "a grid")
        copied["search"] = Search(**asdict(search))
    fitted = Fitted(
        schema=schema,
        loss=loss,
        estimates=estimates,
        report=msgspec.convert(asdict(document.report), Report, strict=False),
        selection=optional(_read_selection, selection),
        effects=optional(_read_effects, document.absorbed, size),
        running_sums=optional(_read_running_sums, document.ledger, schema, n_outputs),
        unpenalised=optional(_read_unpenalised, document.unpenalised, size, is_absorbed),
        **copied,
    )
    return read_estimator(document.estimator, loss), fitted


def count_outputs(loss: Loss, schema: Schema) -> int:
    n_classes, is_per_class = len(schema.classes or ()), family_of(loss).has_output_per_class
    # A binomial target may hold proportions, and then has no classes.
    suits = n_classes > 0 if is_per_class else n_classes in (0, 2 * family_of(loss).takes_labels)
    suits = (suits or schema.is_ordered) and schema.is_ordered == is_ordinal(loss)
    require(suits, "coding.classes", "those that suit the loss")
    return n_classes if is_per_class else 1


def write_estimator(estimator: records.Estimator, loss: Loss) -> records.Estimator:
    parameters = {name: _write_parameter(name, v) for name, v in estimator.parameters.items()}
    stored = replace(estimator, parameters=parameters)
    read_estimator(stored, loss)  # refuses what could not be read back
    return stored


def _write_parameter(name: str, value: Any) -> Any:
    if isinstance(value, ForwardSplit):
        return {"forward": [value.column, value.n_splits]}
    if has_auto_delta(value):
        return _AUTO
    if isinstance(value, Loss):
        return _TO_ESTIMATE if is_to_estimate(value) else records.THE_LOSS
    return write_value(value, f"the parameter {name}")


def read_estimator(stored: records.Estimator, loss: Loss) -> records.Estimator:
    def read(name: str, value: Any) -> Any:
        if value == _AUTO and isinstance(loss, Huber):
            return with_delta(loss, "auto")
        if isinstance(value, dict) and value.keys() == {"forward"}:
            with contextlib.suppress(TypeError, ValueError):  # and else it is reported below
                return ForwardSplit(*value["forward"])
        if value == _TO_ESTIMATE:
            return NegativeBinomial("estimate")
        return (
            loss if value == records.THE_LOSS else read_value(value, f"estimator.parameters.{name}")
        )

    return replace(stored, parameters={k: read(k, value) for k, value in stored.parameters.items()})


def write_loss(loss: Loss) -> records.Loss:
    if is_dataclass(loss):
        given = {field.name: getattr(loss, field.name) for field in fields(loss) if field.init}
    else:
        given = {k: v for k, v in getattr(loss, "__dict__", {}).items() if not k.startswith("_")}
    is_built_in, parameters = type(loss) in _BUILT_IN, {}
    for key, value in given.items():
        # Those of a user's loss serve only to tell whether the same one is passed in again.
        if is_built_in or isinstance(value, str | int | float):
            with contextlib.suppress(TypeError):
                parameters[key] = write_value(value, key)
    return records.Loss(type(loss).__name__, is_built_in, parameters)


def read_loss(record: records.Loss, family: Loss | None) -> Loss:
    """A user's own loss is never imported, and must be passed in."""
    parameters = {k: read_value(v, f"loss.parameters.{k}") for k, v in record.parameters.items()}
    call = printable(f"{record.name}({', '.join(f'{k}={v!r}' for k, v in parameters.items())})")
    if family is not None:
        if has_auto_delta(family) and "delta" in parameters:
            family = with_delta(family, parameters["delta"])
        if write_loss(family) != record:
            raise ValueError(
                f"the model was fitted with the loss {call}, and family= is another: {family!r}. "
                f"{'Leave family out' if record.built_in else 'Pass the same one'}."
            )
        return family
    if not record.built_in:
        raise ValueError(
            f"the model was fitted with a loss of your own, {quoted(record.name)}, and a model "
            f"file holds no code. In Python: parerm.load(path, family={call})."
        )
    known = {kind.__name__: kind for kind in _BUILT_IN}
    require(record.name in known, "loss.name", f"one of {listed(known)}")
    try:
        return known[record.name](**parameters)
    except (TypeError, ValueError) as error:
        raise DamageError(f"loss.parameters must be valid for the loss ({error})") from None


def _write_estimates(estimates: Estimates) -> records.Estimates:
    def positions(mask: Array) -> list[int]:
        return [int(j) for j in np.flatnonzero(mask)]

    counts = estimates.effective_counts
    return records.Estimates(
        coefficients=_write_coefficients(estimates.coef),
        aliased=positions(estimates.aliased),
        separated=positions(estimates.separated),
        complete_separation=estimates.is_complete,
        covariance_root=optional(write_matrix, estimates.covariance_root),
        effective_counts=None if counts is None else [*map(finite_or_none, counts)],
        probes=optional(write_matrix, estimates.probes),
        degrees_of_freedom=optional(np.ndarray.tolist, estimates.df),
        with_errors=optional(positions, estimates.has_error),
        at_bound=optional(positions, estimates.held),
        loadings=optional(write_matrix, estimates.loadings),
        covariations=optional(write_matrix, estimates.covariations),
        unseen_root=optional(write_matrix, estimates.unseen),
        negative_root=optional(write_matrix, estimates.negative_root),
        alias_probes=optional(write_matrix, estimates.alias_probes),
        aliases=optional(write_matrix, estimates.aliases),
    )


def _write_coefficients(coef: Array) -> list[float] | records.LongVector:
    if len(coef) <= _MOST_LISTED:
        return list(coef.tolist())
    present = np.flatnonzero(coef)
    if 3 * len(present) > 2 * len(coef):
        return records.LongVector(None, coef.astype("<f8").tobytes())
    return records.LongVector(
        present.astype("<u4").tobytes(), coef[present].astype("<f8").tobytes()
    )


def _read_coefficients(stored: list[float] | records.LongVector, size: int) -> Array:
    place, expected = "estimates.coefficients", f"{size:,} finite numbers"
    if isinstance(stored, list):
        require(len(stored) == size, place, expected)
        return np.array(stored)
    count = size if stored.positions is None else len(stored.positions) / 4
    require(len(stored.float64) == 8 * count and count % 1 == 0, place, expected)
    require(size <= _MOST_COEFFICIENTS, place, f"{_MOST_COEFFICIENTS:,} numbers at most")
    values = np.frombuffer(stored.float64, "<f8")
    require(np.isfinite(values).all(), place, expected)
    if stored.positions is None:
        return values.astype(np.float64)
    positions, coef = np.frombuffer(stored.positions, "<u4"), np.zeros(size)
    require(positions.max(initial=0) < size, place, f"at positions below {size:,}")
    coef[positions] = values
    return coef


def _read_estimates(record: records.Estimates, size: int) -> Estimates:
    coef = _read_coefficients(record.coefficients, size)

    def mask(key: str) -> Array:
        positions = getattr(record, key)
        require(max(positions, default=0) < size, f"estimates.{key}", f"positions below {size:,}")
        found = np.zeros(size, dtype=bool)
        found[positions] = True
        return found

    root, place = record.covariance_root, "estimates.covariance_root"
    counts, probes = record.effective_counts, None
    require(counts is None or len(counts) == size, "estimates.effective_counts", f"{size:,} counts")
    df = record.degrees_of_freedom
    require(df is None or len(df) == size, "estimates.degrees_of_freedom", f"{size:,} numbers")
    loadings = optional(read_matrix, record.loadings, size, "estimates.loadings")
    n_axes = 0 if loadings is None else loadings.shape[1]
    covariations = optional(read_matrix, record.covariations, n_axes, "estimates.covariations")
    shape = (0, 0) if covariations is None else covariations.shape
    require(shape == (n_axes, n_axes), "estimates.covariations", "a row and column for each axis")
    aliases = optional(read_matrix, record.aliases, size, "estimates.aliases")
    has_each = aliases is None or aliases.shape[1] == mask("aliased").sum()
    require(has_each, "estimates.aliases", "a column for each aliased coefficient")
    if record.probes is not None:
        probes = read_matrix(record.probes, size, "estimates.probes")
    elif len(separated := np.flatnonzero(mask("separated"))):
        # Version 1 says only which terms are separated, so any row that has one is in doubt.
        probes = mixed(1e12 * (np.arange(size)[:, None] == separated))
    return Estimates(
        coef=coef,
        covariance_root=optional(read_matrix, root, size, place),
        aliased=mask("aliased"),
        separated=mask("separated"),
        is_complete=record.complete_separation,
        effective_counts=None
        if counts is None
        else np.array([math.inf if c is None else c for c in counts]),
        probes=probes,
        df=optional(np.array, df),
        has_error=None if record.with_errors is None else mask("with_errors"),
        held=mask("at_bound") if record.at_bound else None,
        loadings=loadings,
        covariations=covariations,
        unseen=optional(read_matrix, record.unseen_root, size, "estimates.unseen_root"),
        negative_root=optional(read_matrix, record.negative_root, size, "estimates.negative_root"),
        alias_probes=optional(read_matrix, record.alias_probes, size, "estimates.alias_probes"),
        aliases=aliases,
    )


def _write_unpenalised(found: Unpenalised) -> records.Unpenalised:
    return records.Unpenalised(
        estimates=optional(_write_estimates, found.estimates),
        cov_type=found.cov_type,
        is_exact=found.is_exact,
        dispersion=found.dispersion,
        absorbed=optional(_write_effects, found.effects),
        failure=found.failure,
    )


def _read_unpenalised(record: records.Unpenalised, size: int, is_absorbed: bool) -> Unpenalised:
    if record.failure is not None:
        return Unpenalised(failure=printable(record.failure))
    estimates = optional(_read_estimates, record.estimates, size)
    has_root = estimates is not None and estimates.covariance_root is not None
    require(has_root and record.cov_type in COV_TYPES, "unpenalised", "estimates with errors")
    require((record.absorbed is not None) == is_absorbed, "unpenalised.absorbed", "as the model's")
    return Unpenalised(
        estimates=estimates,
        cov_type=record.cov_type,
        is_exact=record.is_exact,
        dispersion=record.dispersion,
        effects=optional(_read_effects, record.absorbed, size),
    )


def _write_selection(selection: Selection) -> records.CrossValidation:
    alphas, shares = selection.alphas.tolist(), selection.fold_shares.tolist()
    return records.CrossValidation(alphas, shares, write_matrix(selection.losses))


def _read_selection(record: records.CrossValidation) -> Selection:
    losses = read_matrix(record.losses, len(record.alphas), "cross_validation.losses")
    shares = np.array(record.fold_shares)
    require(len(shares) == losses.shape[1], "cross_validation.fold_shares", "one for each fold")
    return Selection(alphas=np.array(record.alphas), losses=losses, fold_shares=shares)


def _write_effects(effects: Effects) -> records.Absorbed:
    """Levels are stored by label, never by their hashed key."""
    factors = [
        records.AbsorbedFactor(
            columns=factor.spec,
            levels=[_write_labels(column) for column in factor.levels.columns],
            effects=factor.values.astype("<f8").tobytes(),
            probe=None if factor.probe is None else factor.probe.astype("<f8").tobytes(),
            limits=optional(np.ndarray.tobytes, factor.limits),
            uncorrected=None
            if factor.uncorrected is None
            else factor.uncorrected.astype("<f8").tobytes(),
        )
        for factor in effects.factors
    ]
    uncorrected = optional(np.ndarray.tolist, effects.uncorrected)
    return records.Absorbed(factors, dict(effects.n_diverging), effects.trials, uncorrected)


def _write_labels(labels: Array) -> bytes | list[Any]:
    if labels.dtype == np.int64:
        return labels.astype("<i8").tobytes()
    return [label if type(label) is str else _write_label(label) for label in labels.tolist()]


def _write_label(label: Any) -> Any:
    """A label that would not be read back the same is stored as its level's name."""
    try:
        written = write_value(label, "a level")
    except TypeError:
        return level_name(label)
    is_same = level_name(read_value(written, "a level")) == level_name(label)
    return written if is_same else level_name(label)


def _read_effects(record: records.Absorbed, size: int) -> Effects:
    factors = [_read_factor(f, f"absorbed.factors[{k}]") for k, f in enumerate(record.factors)]
    is_distinct = len({factor.name for factor in factors}) == len(factors)
    require(is_distinct, "absorbed.factors", "free of repeats")
    return Effects(
        factors=tuple(factors),
        n_diverging=record.diverging,
        trials=record.trials,
        uncorrected=optional(_vector, record.uncorrected, size, "absorbed.uncorrected"),
    )


def _read_factor(record: records.AbsorbedFactor, place: str) -> FactorEffects:
    size = len(record.effects) // 8

    def numbers(stored: bytes, key: str, dtype: str = "<f8") -> Array:
        require(size and len(stored) == 8 * size, f"{place}.{key}", "a number for each level")
        return np.frombuffer(stored, dtype).astype(dtype[1:])

    def labels(stored: bytes | list[Any]) -> Array:
        if isinstance(stored, bytes):
            return numbers(stored, "levels", "<i8")
        values = read_value(stored, f"{place}.levels")
        are_labels = not any(value is None or isinstance(value, list | dict) for value in values)
        require(are_labels and len(values) == size, f"{place}.levels", "a label for each level")
        return as_labels(values)

    values = numbers(record.effects, "effects")
    probe = None if record.probe is None else numbers(record.probe, "probe")
    require(not np.isinf(values).any(), f"{place}.effects", "finite, or NaN for a dropped level")
    require(probe is None or np.isfinite(probe).all(), f"{place}.probe", "finite")
    uncorrected = optional(numbers, record.uncorrected, "uncorrected")
    limits = optional(np.frombuffer, record.limits, np.int8)
    are_signs = limits is None or (len(limits) == size and np.isin(limits, (-1, 0, 1)).all())
    require(are_signs, f"{place}.limits", "a sign for each level")
    require(len(record.levels) == len(record.columns), f"{place}.levels", "a list for each column")
    columns = [labels(stored) for stored in record.levels]
    levels, is_spelt = Levels.of(columns), False
    if len(pd.unique(levels.keys)) < size:
        levels, is_spelt = Levels.of(columns, spellings), True
    order = np.argsort(levels.keys, kind="stable")
    levels = levels.take(order)
    require((levels.keys[1:] != levels.keys[:-1]).all(), f"{place}.levels", "free of repeats")
    return FactorEffects(
        spec=record.columns,
        levels=levels,
        naming=spellings if is_spelt else level_names,
        values=values[order],
        probe=None if probe is None else probe[order],
        limits=None if limits is None else limits[order],
        uncorrected=None if uncorrected is None else uncorrected[order],
    )


def _write_running_sums(running: RunningSums) -> records.RunningSums:
    shift = None
    if (own := running.shift) is not None:
        by_level, by_baseline = own.by_level.tolist(), own.by_baseline.tolist()
        second = finite_or_none(own.second)
        shift = records.PredictorShift(own.first.tolist(), second, by_level, by_baseline)
    last = optional(finite_or_none, running.last_distance)
    batches = tuple(b if isinstance(b, str) else records.Batch(**vars(b)) for b in running.batches)
    sums, files = write_sufficient(running.sufficient), write_files(running.files)
    return records.RunningSums(sums, shift, batches, last, files, running.witnesses)


def write_files(files: tuple[SeenFile, ...]) -> tuple[records.SeenFile, ...]:
    return tuple(records.SeenFile(**vars(file)) for file in files)


def read_files(files: tuple[records.SeenFile, ...]) -> tuple[SeenFile, ...]:
    return tuple(SeenFile(**asdict(file)) for file in files)


def _read_running_sums(record: records.RunningSums, schema: Schema, n_outputs: int) -> RunningSums:
    shift, n_terms = None, schema.n_terms
    if (stored := record.travel) is not None:
        first, by_level = (
            _vector(v, n_terms * n_outputs, "ledger.travel")
            for v in (stored.first, stored.by_level)
        )
        n_baselines = len(groups_of(schema)) * n_outputs
        by_baseline = _vector(stored.by_baseline, n_baselines, "ledger.travel.by_baseline")
        second = math.inf if stored.second is None else stored.second
        shift = PredictorShift(first, second, by_level, by_baseline)
    sufficient = read_sufficient(record.sums, n_terms, n_outputs, "ledger.sums")
    batches = tuple(b if isinstance(b, str) else Batch(**asdict(b)) for b in record.batches)
    sizes = {len(b.coef) for b in batches if isinstance(b, Batch) and b.coef is not None}
    require(sizes <= {n_terms * n_outputs}, "ledger.batches", "of the model's coefficients")
    files, witnesses = read_files(record.files), record.witnesses
    require(not any(len(w) % WITNESS.itemsize for w in witnesses), "ledger.witnesses", "whole")
    return RunningSums(sufficient, shift, batches, record.last_distance, files, witnesses)


def _write_numbers(sums: Any) -> dict[str, float | None]:
    return {
        f.name: finite_or_none(value) for f, value in zip(fields(sums), astuple(sums), strict=True)
    }


def _read_numbers(kind: Any, stored: dict[str, float | None], place: str) -> Any:
    names = [f.name for f in fields(kind)]
    require(set(stored) == set(names), place, f"an object with {', '.join(names)}")
    return kind(**{name: math.nan if value is None else value for name, value in stored.items()})


def write_sufficient(sufficient: SufficientStatistics) -> records.SufficientStatistics:
    moments = sufficient.moments
    terms, target, offset = (
        records.Spread(np.ravel(spread.mean).tolist(), np.ravel(spread.variance).tolist())
        for spread in (moments.terms, moments.target, moments.offset)
    )
    return records.SufficientStatistics(
        n_rows=moments.n_rows,
        weight=moments.weight,
        n_effective=moments.n_effective,
        least_weight=moments.least_weight,
        terms=terms,
        target=target,
        offset=offset,
        single_precision=np.flatnonzero(moments.is_single).tolist(),
        target_sums=_write_numbers(moments.targets),
        is_centred=bool(sufficient.centre.any()),
        axes=write_matrix(sufficient.axes),
        origin=sufficient.origin.tolist(),
        loss=sufficient.loss,
        gradient=sufficient.gradient.tolist(),
        hessian=optional(write_matrix, sufficient.hessian),
        meat=write_matrix(sufficient.meat.outer),
        meat_gradient=sufficient.meat.first.tolist(),
        means=_write_numbers(sufficient.means),
    )


def read_sufficient(
    record: records.SufficientStatistics, n_terms: int, n_outputs: int, place: str
) -> SufficientStatistics:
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
    return SufficientStatistics(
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
