"""What one of many models is fitted to, and its ordinary fit."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from parerm._columns import Kind, Ranked
from parerm._compatibility import refuse_conflicts
from parerm._data.chunks import Chunk, Paired
from parerm._data.inputs import Input, Located, Stream, open_input, order_of_vector
from parerm._data.periods import ForwardSplit
from parerm._data.source import ABSORBED_ROLE, GROUP_ROLE, Roles, Source, warn_of_merged_labels
from parerm._files.libsvm import Numbering
from parerm._fitting.new_files import with_padded_ids
from parerm._fitting.opening import Call, open_source
from parerm._fitting.settings import Settings
from parerm._postfit.grouped import group_arguments
from parerm._text import listed, unknown_column
from parerm._warnings import Note, silence

# Each target after the first has this role and its number.
_TARGET_ROLE = "target "
# The parameters that would show each model's own progress.
_QUIET = {"progress": False, "verbose": 0}


@dataclass(frozen=True, kw_only=True, eq=False)
class View(Input):
    """A chunk's rows of a table, with what that table knows of its columns."""

    columns: tuple[str, ...]
    is_table: bool
    has_names: bool
    numbering: Numbering | None
    na_values: tuple[str, ...]
    read_options: Mapping[str, Any] = field(default_factory=dict)
    notices_changes: bool
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    orders: Mapping[str, Sequence[Any] | None] = field(default_factory=dict)
    may_be_features: Sequence[str] = ()
    chunks: Sequence[Any] = ()

    @classmethod
    def of(cls, table: Input, **others: Any) -> View:
        names = ("columns", "is_table", "has_names", "numbering", "na_values", "notices_changes")
        known = {name: getattr(table, name) for name in names}
        return cls(**(known | others), read_options=dict(table.read_options))

    def kind(self, name: str) -> Kind:
        return self.kinds.get(name, "number")

    def level_order(self, name: str) -> Sequence[Any] | None:
        return self.orders.get(name)

    @property
    def candidates(self) -> Sequence[str]:
        return self.may_be_features

    def stream(self, names: Sequence[str], *, is_paired: bool) -> Stream:
        (chunk,) = self.chunks
        return Stream([Located(chunk.features, chunk.locate)], [self.shape[0]], is_lazy=False)

    # A splitter for cross-validation takes rows in memory as it would a frame.
    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.chunks[0].features.shape)

    def __getitem__(self, name: str) -> Any:
        return self.chunks[0].features.rename(columns=str)[name]


@dataclass(frozen=True, kw_only=True, eq=False)
class LazyView(View, Paired):
    """Its ``chunks`` are references. The sizes are those of the reads that it shares."""

    n_bytes: float | None
    n_bytes_read: float | None
    is_quick_to_read: bool

    is_lazy = True

    def estimate_bytes(self, names: Sequence[str]) -> float | None:
        return self.n_bytes

    def bytes_to_read(self, names: Sequence[str]) -> float | None:
        return self.n_bytes_read


@dataclass(frozen=True)
class Attempt:
    """A fitted estimator with its warnings, or else why there is none."""

    model: Any = None
    notes: tuple[Note, ...] = ()
    failure: str | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    """The call, without its rows. It is small enough to send to every worker.

    Attributes
    ----------
    estimator : not fitted
    call : whose X is a view without rows, and whose vectors are empty
    targets : each one's ``y``, as in that call
    """

    estimator: Any
    call: Call
    targets: tuple[Any, ...]

    def new_estimator(self) -> Any:
        return copy.deepcopy(self.estimator)

    @property
    def settings(self) -> Settings:
        with silence():
            settings: Settings = self.new_estimator()._settings()
        return settings

    def own_chunk(self, chunk: Chunk, target: int) -> Chunk:
        """With the vectors of this target's model alone."""
        vectors = dict(chunk.vectors)
        if target and not isinstance(self.targets[target], str):
            vectors["y"] = vectors[f"{_TARGET_ROLE}{target}"]
        elif target:
            vectors.pop("y", None)
        own = {r: v for r, v in vectors.items() if not r.startswith((_TARGET_ROLE, GROUP_ROLE))}
        return replace(chunk, vectors=own)

    def _of_view(self, chunks: Sequence[Any]) -> dict[str, Any]:
        return {**vars(self.call.X), "chunks": chunks}

    def call_on(self, chunk: Chunk, target: int) -> Call:
        """Of a model's own chunk."""
        view = View(**self._of_view([chunk]))
        arguments = {**self.call.arguments, "y": self.targets[target], **chunk.vectors}
        return replace(self.call, X=view, arguments=arguments)

    def lazy_call_on(self, chunks: Sequence[Any], target: int, shared: Source) -> Call:
        """Of references to a model's own chunks."""
        table, columns = shared.table, shared.column_names
        view = LazyView(
            **self._of_view(chunks),
            n_bytes=table.estimate_bytes(columns),
            n_bytes_read=table.bytes_to_read(columns),
            is_quick_to_read=table.is_quick_to_read,
        )
        return replace(
            self.call, X=view, arguments={**self.call.arguments, "y": self.targets[target]}
        )

    def fit(self, call: Call) -> Attempt:
        model = self.new_estimator()
        given = {name: getattr(model, name) for name in _QUIET if hasattr(model, name)}
        vars(model).update({name: _QUIET[name] for name in given})
        try:
            with silence() as notes:
                model._fit(call)
        except ValueError as error:
            return Attempt(failure=str(error))
        vars(model).update(given)
        return Attempt(model, tuple(notes))

    def fit_chunk(self, chunk: Chunk, target: int) -> Attempt:
        return self.fit(self.call_on(self.own_chunk(chunk, target), target))


def open_job(
    estimator: Any, call: Call, targets: Sequence[Any], by: Any, are_listed: bool
) -> tuple[Job, Source, Source]:
    """The job, the source of all that it needs, and that of the groups' labels alone.

    Mistakes in the call are raised here. Each target is a name, a vector, or None for a formula's.
    """
    settings = copy.deepcopy(estimator)._settings()
    refuse_conflicts({"checkpoint": settings.checkpoint, "many": True})
    table = open_input(
        with_padded_ids(call.X, settings.formula.variables if settings.formula else ())
    )
    for name in targets if table.is_table else ():
        if isinstance(name, str) and name not in table.columns:
            raise unknown_column(name, table.columns, "a target")
    others = {f"{_TARGET_ROLE}{k}": target for k, target in enumerate(targets) if k}
    arguments = {**call.arguments, "y": targets[0], **others, **group_arguments(table, by)}
    if isinstance(cv := getattr(estimator, "cv", None), ForwardSplit):
        arguments["folds"] = cv.column
    has_response = settings.formula is not None and settings.formula.response is not None
    if has_response and are_listed:
        raise ValueError('With several targets, the formula must have none: write "~ x + z".')
    source, coding = open_source(settings, replace(call, X=table, arguments=arguments))
    roles, named = source.roles, source.roles.named
    by_named = {role: name for role, name in named.items() if role.startswith(GROUP_ROLE)}
    factors = roles.of_variables().factors | set(by_named.values())
    warn_of_merged_labels(replace(source, roles=replace(roles, factors=factors, formula=None)))
    texts = () if roles.formula is None else roles.formula.texts
    table.refuse_unmatched([*texts, *map(str, (*coding.reference.values(), coding.positive))])

    given = {**named, **{role: _emptied(vector) for role, vector in source.vectors.items()}}
    own_targets = (None,) if has_response else tuple(given[role] for role in ("y", *others))
    names = [own for own in (named.get("y"), *own_targets) if isinstance(own, str)]
    if both := set(names) & set(by_named.values()):
        raise ValueError(f"{listed(both)} cannot be a target, and define the groups too.")
    if by is not None and isinstance(cv, Collection):
        raise TypeError(
            "With by=, cv must be a number of folds or a splitter, not a list of splits."
        )
    taken = {*names, *by_named.values()}
    columns = source.column_names if table.is_table and table.numbering is None else []
    ordered = [*factors, *names * roles.target_is_labels]
    ordered += [v.name for v in roles.formula.inputs("factor").values()] if roles.formula else []
    view = View.of(
        table,
        kinds={name: table.kind(name) for name in columns},
        orders={n: table.level_order(n) for n in {*ordered} & {*columns} - {*by_named.values()}},
        may_be_features=tuple(name for name in table.candidates if name not in taken),
    )
    own = {
        r: v
        for r, v in given.items()
        if not r.startswith((_TARGET_ROLE, GROUP_ROLE, ABSORBED_ROLE))
    }
    job = Job(
        estimator=estimator,
        call=replace(call, X=view, arguments={**dict.fromkeys(call.arguments), **own}),
        targets=own_targets,
    )
    by_vectors = {r: vector for r, vector in source.vectors.items() if r.startswith(GROUP_ROLE)}
    by_roles = Roles((), named=by_named, drop_missing=roles.drop_missing)
    return job, source, Source(table, by_roles, by_vectors)


def _emptied(vector: Any) -> Any:
    """It still says that its role is taken, and in what order any labels come."""
    order = order_of_vector(vector)
    if order is None:
        return np.empty(0)
    return pd.Series(pd.Categorical([], list(order), ordered=isinstance(order, Ranked)))
