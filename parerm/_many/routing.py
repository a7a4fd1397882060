"""Predictions in which each row goes to the models of its group."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parerm._columns import are_text, level_name, sort_levels
from parerm._data.chunks import Chunk, pair
from parerm._data.inputs import reusable
from parerm._data.loading import reader_for
from parerm._data.row_order import warn_of_unknown_order
from parerm._data.source import GROUP_ROLE, Roles
from parerm._engine.meter import Meter
from parerm._engine.tasks import Task
from parerm._engine.threads import single_blas_thread
from parerm._files import FileTable
from parerm._fitting.new_files import read_as_fitted
from parerm._many.group_rows import Grouping, GroupRows
from parerm._many.members import View
from parerm._many.naming import Keys, Place
from parerm._postfit.grouped import group_arguments
from parerm._postfit.prediction import end_to_end
from parerm._text import counted, listed
from parerm._typing import Array
from parerm._warnings import Note, PredictionWarning, silence, warn


@dataclass(frozen=True, kw_only=True)
class Router:
    """Of some fitted models.

    Attributes
    ----------
    model_at : the estimator of one of the ``places``
    method : the estimators' own that predicts
    classes : for each target, those that have a column each. Empty if the target has one column.
    """

    keys: Keys
    places: Mapping[Place, Any]
    model_at: Callable[[Place], Any]
    method: str
    classes: Sequence[Sequence[Any]]
    gives_labels: bool

    def predict(self, X: Any, by: Any, arguments: Mapping[str, Any]) -> Any:
        """An array with the columns of each target side by side, lazy if X is."""
        if isinstance(X, FileTable):
            X = self._read_as_fitted(X)
        X = reusable(X)
        with silence():  # each model gives its own
            first = self.model_at(next(iter(self.places)))
            source = first._label_predictor.open(X, {**arguments, **self._group_arguments(X, by)})
        table, named = source.table, source.roles.named
        warn_of_unknown_order(table.reorderings())
        by_named = {role: name for role, name in named.items() if role.startswith(GROUP_ROLE)}
        others = {role: name for role, name in named.items() if role not in by_named}
        used = replace(source, roles=replace(source.roles, named=others)).column_names
        spare = set(by_named.values()) - set(used)
        view = View.of(table, columns=tuple(name for name in table.columns if name not in spare))
        given = {role: name for role, name in arguments.items() if isinstance(name, str)}
        task = Task(_predict, self, view, Roles((), named=by_named, drop_missing=True), used, given)
        runner = reader_for(source, meter := Meter())
        chunks, lengths = pair(source, runner)
        with single_blas_thread():
            pieces = [runner.defer(task, chunk) for chunk in chunks]
        return end_to_end(source, runner, meter, pieces, lengths, lambda: self.blank(1))

    def blank(self, n_rows: int) -> Array:
        shape = n_rows, sum(len(own) or 1 for own in self.classes)
        return np.full(shape, None if self.gives_labels else np.nan)

    def _group_arguments(self, X: Any, by: Any) -> dict[str, Any]:
        if by is None and not all(is_named for _, is_named in self.keys.by):
            raise ValueError(
                "The groups were given as values, so these rows need theirs: pass by=."
            )
        roles = group_arguments(X, [name for name, _ in self.keys.by] if by is None else by)
        if len(roles) != len(self.keys.by):
            raise ValueError(
                f"by has {counted(len(roles), 'column')}, but the models' groups have "
                f"{len(self.keys.by)}."
            )
        return roles

    def _read_as_fitted(self, table: Any) -> Any:
        for model in map(self.model_at, self.places):
            predictor = model._label_predictor
            table = read_as_fitted(table, predictor.fitted, None, predictor.allow_unseen)
        columns = zip(self.keys.by, zip(*self.keys.numbers, strict=True), strict=True)
        text = [name for (name, _), names in columns if are_text(names)]
        changed = [name for name in text if table.kinds.get(name) in ("number", "boolean")]
        return table._with_text(changed) if changed else table


def all_classes(each: Sequence[Sequence[Any]]) -> list[Any]:
    """Of several models of one target, in their own order if they agree."""
    distinct = {tuple(map(level_name, own)): own for own in each}
    labels = {level_name(label): label for own in distinct.values() for label in own}
    whole = {names: own for names, own in distinct.items() if len(names) == len(labels)}
    return list(*whole.values()) if len(whole) == 1 else sort_levels(labels.values())


def _predict(
    chunk: Chunk, router: Router, view: View, roles: Roles, used: list[str], given: dict[str, str]
) -> Array:
    keys, n_rows = router.keys, chunk.features.shape[0]
    parts: list[tuple[int, Any, Chunk]] = [(0, slice(None), chunk)]
    if keys.by:
        rows = GroupRows.of(chunk, Grouping.of(chunk, roles).numbered(keys.numbers), used)
        parts = [(group, own.places, own.chunk(chunk.locate)) for group, own in rows.each()]
    result, is_left = router.blank(n_rows), np.ones((keys.n_targets, n_rows), dtype=bool)
    starts = np.cumsum([0, *(len(own) or 1 for own in router.classes)])
    notes: list[tuple[Place, Note]] = []
    for group, places, own in parts:
        for target, classes in enumerate(router.classes):
            if (place := (target, group)) not in router.places:
                continue
            model = router.model_at(place)
            try:
                with silence() as found:
                    predict = getattr(model, router.method)
                    values = predict(replace(view, chunks=[own]), **given, **own.vectors)
            except ValueError as error:
                raise ValueError(f"For {keys.name(place)}: {error}") from None
            notes += [(place, note) for note in found]
            result[places, starts[target] : starts[target + 1]] = _among(classes, model, values)
            is_left[target, places] = False
    keys.warn(notes)
    if n_left := int(is_left.any(axis=0).sum()):
        lacking = [t for t, own in zip(keys.targets or (), is_left, strict=False) if own.any()]
        warn(
            f"There is no prediction {f'of {listed(lacking)} ' * bool(lacking)}for "
            f"{counted(n_left, 'row')}, whose group is missing, new or among the failures.",
            PredictionWarning,
        )
    return result


def _among(classes: Sequence[Any], model: Any, values: Array) -> Array:
    """A class that a group never had has no chance in it."""
    if not classes:
        return values[:, None]
    positions = {level_name(label): k for k, label in enumerate(classes)}
    spread = np.zeros((len(values), len(classes))) * values[:, :1]
    spread[:, [positions[level_name(label)] for label in model._fitted.schema.classes]] = values
    return spread
