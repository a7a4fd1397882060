"""Check a chunk's values, and drop or refuse its incomplete rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy import sparse

from parerm._columns import Kind, Labels, Locate, as_numbers, code_type, empty_frame, kind_of
from parerm._data.chunks import Chunk
from parerm._data.clusters import numbered_ids, with_crossed_labels
from parerm._data.extent import Extent
from parerm._data.periods import as_times
from parerm._data.source import ABSORBED_ROLE, GROUP_ROLE, Roles
from parerm._data.tallies import Tallying
from parerm._engine.tasks import Task
from parerm._expression import Expression
from parerm._files.libsvm import SparseColumns
from parerm._formula.variables import FormulaPlan, Value, columns_of
from parerm._memory import count_bytes, reused_array, side_by_side
from parerm._sharing import is_sharing, once
from parerm._text import quoted
from parerm._typing import Array, Rows
from parerm.losses._family import family_of


@dataclass(frozen=True)
class Batch:
    """Complete rows, with levels still numbered in this batch's own way.

    Under ``keeps_missing`` a number may be NaN, until the schema fills it in.

    Attributes
    ----------
    numbers : the features that are no factors, as a matrix
    vectors : the values of "y", "sample_weight", "offset" and "clusters", where they were given
    complete : a mask of the chunk's rows that have no missing value, or None if all do
    extents : of the columns that a formula centres, scales or bounds
    binary : the columns that hold only 0 and 1, among a formula's that are no terms themselves
    single : the numbers that were given in single precision, whatever the matrix is in
    """

    numbers: Any
    factors: Mapping[str, Labels]
    vectors: Mapping[str, Any]
    complete: Array | None = None
    missing_by_column: Mapping[str, int] = field(default_factory=dict)
    extents: Mapping[str, Extent] = field(default_factory=dict)
    binary: frozenset[str] = frozenset()
    single: frozenset[str] = frozenset()
    tallying: Tallying = field(default_factory=Tallying)

    def __len__(self) -> int:
        return int(self.numbers.shape[0])

    @property
    def n_dropped(self) -> int:
        return 0 if self.complete is None else len(self.complete) - len(self)

    @property
    def weighted_rows(self) -> Rows:
        """Those with a weight above 0."""
        weights = self.vectors.get("sample_weight")
        return slice(None) if weights is None or weights.all() else np.flatnonzero(weights)

    def take(self, rows: Rows) -> Batch:
        if isinstance(rows, slice) and rows == slice(None):
            return self
        return replace(
            self,
            complete=None,
            numbers=self.numbers[rows],
            factors={name: labels.take(rows) for name, labels in self.factors.items()},
            vectors={
                r: v.take(rows) if isinstance(v, Labels) else v[rows]
                for r, v in self.vectors.items()
            },
        )

    def sample(self, rows: Array) -> Batch:
        """Without what may be far larger than a few rows: the extents, and the others' labels."""
        few = self.take(rows)
        vectors = {r: v.compact() if isinstance(v, Labels) else v for r, v in few.vectors.items()}
        return replace(few, vectors=vectors, extents={})

    def __sizeof__(self) -> int:
        return count_bytes(self)


def clean(chunk: Chunk, roles: Roles) -> Batch:
    if is_sharing() and (batch := _beside_shared(chunk, roles)) is not None:
        return batch
    return _clean(chunk, roles)


def _beside_shared(chunk: Chunk, roles: Roles) -> Batch | None:
    """With the other columns checked once for all targets. None if this one has gaps or faults."""
    vectors = {role: values for role, values in chunk.vectors.items() if role != "y"}
    named = {role: name for role, name in roles.named.items() if role != "y"}
    # Folds may be stratified by the target.
    if "y" not in {*chunk.vectors, *roles.named} or "folds" in vectors:
        return None
    features = _as_table(chunk.features, Roles(()))
    given = chunk.vectors["y"] if "y" in chunk.vectors else features[roles.named["y"]]
    try:
        target = _vector(given, "y", roles, chunk.locate)
        _missing_rows(target, "y", False, chunk.locate)
        _refuse_out_of_range({"y": target}, roles, chunk.locate)
    except ValueError:
        return None
    # The result holds the chunk, so that no other can come to have its id.
    others = Chunk(chunk.features, vectors, chunk.locate), replace(roles, named=named)
    flags = roles.check_features, roles.drop_missing, roles.keeps_missing, roles.tallying
    purpose = "clean", id(chunk.features), roles.features, *named.items(), *vectors, *flags
    batch, _ = once(purpose, (), lambda: (_clean(*others), chunk))
    if batch.complete is not None:
        target = (
            target.take(batch.complete) if isinstance(target, Labels) else target[batch.complete]
        )
    return replace(batch, vectors={**batch.vectors, "y": target})


def _clean(chunk: Chunk, roles: Roles) -> Batch:
    if roles.formula is None:
        return _clean_columns(chunk, roles)
    return _clean_variables(chunk, roles, roles.formula)


def _clean_columns(chunk: Chunk, roles: Roles, *, are_needed: bool = False) -> Batch:
    """``are_needed`` says that no row is kept without these features, whatever the roles say."""
    table, locate = _as_table(chunk.features, roles), chunk.locate
    number_names, factor_names = roles.features, tuple[str, ...]()
    if roles.factors:  # a sparse matrix has none, and may have millions of features
        number_names = tuple(name for name in roles.features if name not in roles.factors)
        factor_names = tuple(name for name in roles.features if name in roles.factors)
    numbers = _number_matrix(table, number_names, locate)
    factors = {name: Labels.of(table[name]) for name in factor_names}
    named = {role: _named(table, name, locate) for role, name in roles.named.items()}
    given = {**chunk.vectors, **named}
    vectors = {role: _vector(values, role, roles, locate) for role, values in given.items()}
    if roles.keeps_missing:
        factors = factors if are_needed else {n: labels.filled() for n, labels in factors.items()}
        vectors |= {r: _filled(v) for r, v in vectors.items() if r.startswith(ABSORBED_ROLE)}

    # Each column to check: its key in the counts of missing values, its name in errors, its values.
    checked = [(roles.named.get(r, r), roles.describe(r), v) for r, v in vectors.items()]
    features: list[tuple[str, Any]] = list(factors.items())
    if roles.check_features or roles.drop_missing:
        features += _columns_not_finite(numbers, number_names)
    checked += [(name, f"column {quoted(name)}", values) for name, values in features]
    missing = {}
    for k, (key, description, values) in enumerate(checked):
        is_kept = roles.keeps_missing and k >= len(vectors) and not are_needed
        may_drop = roles.drop_missing or (roles.drops_targets and values is vectors.get("y"))
        is_missing = _missing_rows(values, description, may_drop or is_kept, locate)
        if is_missing is not None and not is_kept:
            missing[key] = is_missing
    _refuse_out_of_range(vectors, roles, locate)
    if "exposure" in vectors:
        vectors["offset"] = np.log(cast(Array, vectors.pop("exposure")))
    single = _single_precision(table, number_names)
    batch = Batch(numbers, factors, vectors, single=single, tallying=roles.tallying)
    if missing:
        complete = ~np.logical_or.reduce(list(missing.values()))
        counts = {key: int(is_missing.sum()) for key, is_missing in missing.items()}
        batch = replace(batch.take(complete), complete=complete, missing_by_column=counts)
    return replace(batch, vectors=with_crossed_labels(batch.vectors))


def _named(table: Any, name: str, locate: Locate) -> Any:
    """A column, or else the weights that an expression gives."""
    if not isinstance(table, pd.DataFrame) or name in table.columns:
        return table[name]
    expression = Expression(name, "the weights")
    return expression.evaluate(plain_columns(table, expression.columns), locate)


def _filled(labels: Array | Labels) -> Array | Labels:
    if not isinstance(labels, Labels) and (np.isinf(labels).any() or not np.isnan(labels).any()):
        return labels
    return (labels if isinstance(labels, Labels) else Labels.of(labels)).filled()


def _single_precision(table: Any, names: Sequence[str]) -> frozenset[str]:
    if not isinstance(table, pd.DataFrame):
        return frozenset()
    dtypes = zip(table.columns.tolist(), table.dtypes.tolist(), strict=True)
    single = (name for name, dtype in dtypes if getattr(dtype, "numpy_dtype", dtype) == np.float32)
    return frozenset(single).intersection(names)


def _binary_columns(table: pd.DataFrame, plan: FormulaPlan) -> frozenset[str]:
    """The moments show as much of a column that is a term, at no cost."""

    def is_binary(name: str) -> bool:
        if name not in operands and kind_of(table[name]) != "number":
            return False
        values = as_numbers(table[name], f"column {quoted(name)}", str)
        return all(((run == 0) | (run == 1)).all() for run in (values[:64], values))

    terms, operands = set(plan.terms), columns_of(plan.inputs("number", "offset").values())
    return frozenset(
        name
        for name in plan.features
        if plan.kinds[name] == "number" and (name,) not in terms and is_binary(name)
    )


def _clean_variables(chunk: Chunk, roles: Roles, plan: FormulaPlan) -> Batch:
    """Drop the incomplete rows, and only then evaluate the formula's variables."""
    named = list(roles.named.values())
    if "sample_weight" in roles.named and isinstance(chunk.features, pd.DataFrame):
        named = roles.named_columns([str(label) for label in chunk.features.columns])
    table, offsets = plain_columns(chunk.features, [*plan.columns, *named]), plan.inputs("offset")
    target = {} if plan.response is None else {plan.response.name: plan.response}
    needed = columns_of((target | offsets).values()) if roles.keeps_missing else plan.columns
    incomplete = tuple(name for name in needed if _has_missing(table[name]))
    not_floats = frozenset(name for name in incomplete if table[name].dtype.kind != "f")
    rows = _clean_columns(
        replace(chunk, features=table),
        replace(roles, features=incomplete, factors=not_floats, check_features=True, formula=None),
        are_needed=True,
    )
    table, locate = plain_columns(table, plan.columns), chunk.locate
    if rows.complete is not None:
        table = table[rows.complete].reset_index(drop=True)
        locate = Task(_locate_complete, rows.complete, chunk.locate)
    if table.empty:
        table = empty_frame(plan.kinds).reindex(table.index)
    wanted = target | offsets | plan.inputs("number", "boolean") | plan.inputs("factor")
    values = {name: _evaluate(value, table, plan.kinds, locate) for name, value in wanted.items()}
    derived = Chunk(pd.DataFrame(values, index=table.index, copy=False), {}, locate)
    strict = replace(roles.of_variables(), drop_missing=False, check_features=True)
    hashes = plan.hashes
    strict = replace(strict, features=tuple(name for name in strict.features if name not in hashes))
    batch = _clean_columns(derived, strict)
    factors = {
        name: Labels(np.asarray(values[name], code_type(hashes[name])), range(hashes[name]))
        if name in hashes
        else batch.factors[name]
        for name in plan.inputs("factor")
    }
    vectors = {**rows.vectors, **batch.vectors}
    if offsets:
        parts = _clean_columns(derived, Roles(tuple(offsets))).numbers
        vectors["offset"] = parts.sum(axis=1, dtype=np.float64) + vectors.get("offset", 0.0)
    repeats = vectors.get("sample_weight")
    if repeats is not None and not plan.weights_repeat_rows:
        repeats = None if repeats.all() else np.sign(repeats)
    measured = {name for variable in plan.variables.values() for name in variable.measured}
    ranked = {v.value.name for v in plan.variables.values() if v.basis and v.basis.n_quantiles}
    extents = {
        name: Extent.of(batch.numbers[:, j], repeats, with_quantiles=name in ranked)
        for j, name in enumerate(strict.features)
        if name in measured
    }
    return replace(
        rows,
        numbers=batch.numbers,
        factors=factors,
        vectors=vectors,
        extents=extents,
        binary=_binary_columns(table, plan),
        single=batch.single,
    )


def _evaluate(value: Value, table: pd.DataFrame, kinds: Mapping[str, Kind], locate: Locate) -> Any:
    if value.expression is None:
        return table[value.name]
    operands: dict[str, Any] = {name: table[name] for name in value.columns}
    for name, column in operands.items():
        if name not in value.expression.operands:
            continue
        if kinds[name] == "number" and (column.dtype == object or kind_of(column) != "number"):
            operands[name] = as_numbers(column, f"column {quoted(name)}", locate)
    frame = pd.DataFrame(operands, index=table.index, copy=False)
    result = value.expression.evaluate(frame, locate)
    return result.astype(bool) if result.dtype == "boolean" and not result.hasnans else result


def plain_columns(table: Any, names: Sequence[str]) -> pd.DataFrame:
    """These columns, with text for labels, rows numbered from 0, and none of them sparse."""
    if not isinstance(table, pd.DataFrame):
        return pd.DataFrame({name: table[name] for name in names}, index=range(table.shape[0]))
    # Column by column, since before pandas 3 each selection or relabelling copies them all.
    table = table.copy(deep=False)
    table.index, table.columns = pd.RangeIndex(len(table)), [str(label) for label in table.columns]
    columns = {
        name: np.asarray(column) if isinstance(column.dtype, pd.SparseDtype) else column
        for name, column in ((name, table[name]) for name in names)
    }
    return pd.DataFrame(columns, index=table.index, copy=False)


def _has_missing(column: pd.Series[Any]) -> bool:
    if column.dtype.kind != "f":
        return bool(column.hasnans)
    # Nullable floats may hold NaN beside their missing values.
    return not np.isfinite(as_numbers(column, "", str)).all()


def _locate_complete(row: int, complete: Array, locate: Locate) -> str:
    return locate(int(np.flatnonzero(complete)[row]))


def _as_table(features: Any, roles: Roles) -> Any:
    """A frame whose labels are text, or an array if it holds nothing but number features."""
    if isinstance(features, SparseColumns):
        return features
    if isinstance(features, pd.DataFrame):
        if all(isinstance(label, str) for label in features.columns):
            return features
        return features.set_axis([str(label) for label in features.columns], axis=1)
    if roles.factors and hasattr(features, "tocsr"):
        raise ValueError("categorical cannot name columns of a sparse matrix. Pass a data frame.")
    if roles.factors:
        return pd.DataFrame(features, columns=list(roles.features), copy=False)
    return features


def _number_matrix(table: Any, names: Sequence[str], locate: Locate) -> Any:
    if isinstance(table, SparseColumns):
        return _as_csr(table.select(names))
    if not isinstance(table, pd.DataFrame):
        return _as_csr(table) if hasattr(table, "tocsr") else _array_of_numbers(table)
    # Before pandas 3 a selection of columns is a copy, so select only to return it.
    by_name = dict(zip(table.columns.tolist(), table.dtypes.tolist(), strict=True))
    dtypes = {by_name[name] for name in names}
    if dtypes and all(isinstance(d, pd.SparseDtype) and d.fill_value == 0 for d in dtypes):
        return _as_csr(cast(Any, table[list(names)]).sparse.to_coo())
    if (
        len(names) > 1
        and len(dtypes) == 1
        and dtypes <= {np.dtype(np.float64), np.dtype(np.float32)}
    ):
        first, last = (table[name].to_numpy().base for name in (names[0], names[-1]))
        if first is last:
            return table[list(names)].to_numpy()  # often a view
    columns = [as_numbers(table[name], f"column {quoted(name)}", locate) for name in names]
    is_float32 = any(c.dtype == np.float32 for c in columns) and all(map(_fits_float32, columns))
    dtype = np.float32 if is_float32 else np.float64
    if columns and columns[0].dtype == dtype and (view := side_by_side(columns)) is not None:
        return view
    matrix = reused_array((len(names), len(table)), dtype)
    for row, column in zip(matrix, columns, strict=True):
        row[:] = column
    return matrix.T


def _fits_float32(column: Array) -> bool:
    """Whether float32 holds the column exactly, so that other float32 columns can stay so."""
    if column.dtype.itemsize <= 2 or column.dtype == np.float32 or not len(column):
        return True
    return column.dtype.kind in "iu" and -(2**16) < int(column.min()) <= int(column.max()) < 2**16


def _as_csr(matrix: Any) -> Any:
    """A CSR array of floats with no repeated entries, sharing the matrix's memory if it can."""
    matrix = sparse.csr_array(matrix.tocsr())
    if matrix.dtype not in (np.float32, np.float64):
        matrix = matrix.astype(np.float64)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _array_of_numbers(array: Any) -> Any:
    if np.ma.isMaskedArray(array):
        return np.ma.filled(array.astype(np.float64), np.nan)
    if array.dtype.kind in "fiub":
        return np.asarray(array)
    try:
        return np.where(pd.isna(array), np.nan, array.astype(object)).astype(np.float64)
    except ValueError as error:
        raise ValueError(
            f"X must hold numbers ({error}). Pass a data frame, or name the text columns in "
            "categorical=."
        ) from None


def _vector(values: Any, role: str, roles: Roles, locate: Locate) -> Array | Labels:
    if role == "folds" and role in roles.named:
        return as_times(values, roles.describe(role))
    is_grouping = role.startswith(("clusters", ABSORBED_ROLE, GROUP_ROLE))
    if is_grouping or (role == "y" and roles.target_is_labels):
        is_plain = isinstance(values.dtype, np.dtype) and values.dtype.kind in "fiubc"
        if not is_plain and values.dtype.kind != "f":
            ids = numbered_ids(values) if role.startswith("clusters") else None
            return Labels.of(values) if ids is None else ids
        return as_numbers(values, roles.describe(role), locate)
    return np.ascontiguousarray(as_numbers(values, roles.describe(role), locate), dtype=np.float64)


def _columns_not_finite(numbers: Any, names: Sequence[str]) -> Iterator[tuple[str, Array]]:
    if numbers.dtype.kind != "f":
        return
    if isinstance(numbers, sparse.csr_array):
        for j in np.unique(numbers.indices[~np.isfinite(numbers.data)]).tolist():
            yield names[j], numbers[:, [j]].toarray().ravel()
        return
    with np.errstate(over="ignore", invalid="ignore"):
        not_finite = np.flatnonzero(~np.isfinite(numbers.sum(axis=0)))
    for j in not_finite.tolist():
        yield names[j], numbers[:, j]


def _missing_rows(
    values: Array | Labels, description: str, may_drop: bool, locate: Locate
) -> Array | None:
    """The rows where a value is missing, if there are any and they may be dropped."""
    if isinstance(values, Labels):
        is_missing = values.codes < 0
    elif values.dtype.kind != "f" or np.isfinite(values).all():
        return None
    else:
        is_missing, infinite = np.isnan(values), np.isinf(values)
        if infinite.any():
            row = int(infinite.argmax())
            raise ValueError(
                f"{locate(row)}, {description}: found infinity ({values[row]}), where a finite "
                "number is needed. Correct the value or leave the row out."
            )
    if not is_missing.any():
        return None
    if not may_drop:
        raise ValueError(
            f"{locate(int(is_missing.argmax()))}, {description}: the value is missing (NaN). "
            'Fill it in, or pass missing="drop" (--missing drop) to leave out incomplete rows. '
            'A missing feature can also be kept, by missing="indicator".'
        )
    return np.asarray(is_missing)


def _refuse_out_of_range(vectors: Mapping[str, Any], roles: Roles, locate: Locate) -> None:
    def refuse(role: str, is_valid: Array, message: str) -> None:
        wrong = ~is_valid & ~np.isnan(vectors[role])
        if wrong.any():
            row = int(wrong.argmax())
            found = message.format(f"{vectors[role][row]:g}")
            raise ValueError(f"{locate(row)}, {roles.describe(role)}: {found}")

    if "sample_weight" in vectors:
        message = "found the negative weight {}. Weights must be 0 or more."
        refuse("sample_weight", vectors["sample_weight"] >= 0, message)
    if "exposure" in vectors:
        message = "found {}, but an exposure must be above 0. Leave such rows out."
        refuse("exposure", vectors["exposure"] > 0, message)
    loss = roles.loss
    if loss is not None and "y" in vectors and not roles.target_is_labels:
        valid = family_of(loss).valid_targets
        message = f"found {{}}, but a {type(loss).__name__} target must be {valid}."
        refuse("y", np.asarray(loss.is_valid(vectors["y"]), dtype=bool), message)
