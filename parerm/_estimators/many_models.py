"""A model for each target, for each group, or for both."""

from __future__ import annotations

import copy
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from parerm._atomic import replacing
from parerm._cached import cached_property
from parerm._checks import choice
from parerm._columns import level_name
from parerm._data import arrow
from parerm._data.inputs import as_array, is_dask_vector, is_frame, open_input
from parerm._engine.graph import as_lazy_frame
from parerm._engine.threads import single_blas_thread
from parerm._estimators.base import ShardedEstimator
from parerm._fitting.opening import Call
from parerm._fitting.settings import Settings
from parerm._lazy import sklearn_base
from parerm._many.dispatch import fit_each
from parerm._many.members import Attempt
from parerm._many.naming import Keys, Place
from parerm._many.routing import Router, all_classes
from parerm._many.small_groups import Found
from parerm._many.stacks import Stacked
from parerm._postfit.grouped import index_of
from parerm._results.coefficients import beside_unpenalised, estimate_table
from parerm._storage.file import SavedModel, SavedModels, write_models
from parerm._text import counted, listed
from parerm._typing import Array
from parerm._warnings import silence, warn

_FIT_PARAMETERS = ("sample_weight", "offset", "exposure", "clusters")


def fit_many(
    estimator: Any, X: Any, y: Any = None, *, targets: Any = None, by: Any = None, **fit_params: Any
) -> ManyModels:
    """Fit a model for each target, for each group of rows, or for both.

    Each is the model that a fit of its own would give, but they share their reads of X.

    Parameters
    ----------
    estimator : a parerm estimator
        It is left as it is. With ``targets``, its formula has no target: ``"~ x + z"``.
    X, y
        As in ``fit``. Leave y out if there are ``targets``.
    targets : list of str, or array or table of shape (n_rows, n_targets), optional
        None of them is a feature. A missing value drops its row for that target alone.
    by : str or array of shape (n_rows,), or a list or table of them, optional
        The groups. These columns are no features either.
    **fit_params
        ``sample_weight``, ``offset``, ``exposure`` and ``clusters``, as in ``fit``.

    Returns
    -------
    ManyModels
        A mapping from target, group or (target, group) to a fitted estimator. Those that could not
        be fitted are in its ``failures``.

    Examples
    --------
    >>> import pandas as pd
    >>> from parerm import GLM, fit_many
    >>> shops = pd.DataFrame({"shop": list("aaabbb") * 9, "price": [1, 2, 3] * 18})
    >>> shops["sold"] = [9, 8, 5, 7, 7, 4] * 9
    >>> models = fit_many(GLM(), shops, "sold", by="shop")
    >>> {shop: model.coef_.round(1).tolist() for shop, model in models.items()}
    {'a': [-2.0], 'b': [-1.5]}
    """
    if not isinstance(estimator, ShardedEstimator):
        raise TypeError(
            f"fit_many takes a parerm estimator, such as GLM(), not {type(estimator).__name__}."
        )
    if unknown := [name for name in fit_params if name not in _FIT_PARAMETERS]:
        raise TypeError(
            f"fit_many has no {listed(unknown)}. A fit takes {listed(_FIT_PARAMETERS)}."
        )
    return fit_call(estimator, Call.of(X, y, **fit_params), targets, by)


def fit_call(estimator: Any, call: Call, targets: Any, by: Any) -> ManyModels:
    y = call.arguments["y"]
    if targets is None and (columns := columns_of(y, call.X)) is not None and len(columns[0]) > 1:
        targets, y = y, None
    if targets is None:
        if by is None or (isinstance(by, list | tuple) and not by):
            raise ValueError("fit_many needs targets=, by= or both. For one model, use fit.")
        return fitted_models(estimator, call, None, [y], by)
    if y is not None:
        raise ValueError("Give y or targets=, not both.")
    names, each = _checked_targets(targets)
    return fitted_models(estimator, replace(call, drops_targets=True), names, each, by)


def _checked_targets(targets: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(targets, str):
        targets = [targets]
    if np.ndim(targets) < 2 and not hasattr(targets, "columns"):
        names = each = [str(name) if isinstance(name, str) else None for name in targets]
        if not names or None in names:
            raise TypeError("targets must be the names of columns, or have a column for each.")
    else:
        names, each = columns_of(targets, None) or ([], [])
    if repeated := [name for name, count in Counter(map(level_name, names)).items() if count > 1]:
        raise ValueError(f"targets has {listed(repeated)} twice.")
    return names, each


def columns_of(y: Any, X: Any) -> tuple[list[Any], list[Any]] | None:
    """The names and the columns of a ``y`` that has some, or that lists those of X."""
    if y is None or isinstance(y, str) or arrow.is_arrow_column(y):
        return None
    if isinstance(y, list | tuple) and y and all(isinstance(name, str) for name in y):
        is_names = len(set(y)) == len(y) and set(y) <= set(open_input(X).columns)
        return (list(y), list(y)) if is_names else None
    y = arrow.as_frame(y) if arrow.is_arrow_table(y) else y
    y = y if is_frame(y) or is_dask_vector(y) or isinstance(y, pd.Series) else as_array(y)
    if y.ndim != 2 or not (count := len(y.columns) if is_frame(y) else y.shape[1]):
        return None
    if is_frame(y):
        return list(y.columns), [y.iloc[:, [k]][name] for k, name in enumerate(y.columns)]
    return list(range(count)), [y[:, k] for k in range(count)]


def fitted_models(
    estimator: Any,
    call: Call,
    names: Sequence[Any] | None,
    targets: Sequence[Any],
    by: Any,
    *,
    needs_all: bool = False,
) -> ManyModels:
    """``names`` are those of the targets, unless the keys are to have none."""
    estimator = sklearn_base.clone(estimator)
    keys, found = fit_each(estimator, call, targets, by, names is not None)
    models = ManyModels(replace(keys, targets=names), found, estimator)
    keys, reasons = models._keys, models._reasons
    # The same fault everywhere is one of the call.
    if reasons and (needs_all or (not models and len(set(reasons.values())) == 1)):
        place, reason = next(iter(reasons.items()))
        raise ValueError(f"For {keys.name(place)}: {reason}" if models else reason)
    keys.warn((place, note) for place, own in models._found.items() for note in own.notes)
    if reasons:
        (place, reason), *others = reasons.items()
        warn(
            f"{len(reasons):,} of {counted(len(found), 'model')} could not be fitted. For "
            f"{keys.name(place)}: {reason}"
            + f" The reasons for {keys.names([place for place, _ in others])} are in failures."
            * bool(others)
        )
    return models


class ManyModels(Mapping[Any, Any]):
    """What ``fit_many`` gives: fitted estimators by target, by group or by (target, group).

    The group of several columns is a tuple. Labels are found however they are stored.
    """

    def __init__(self, keys: Keys, found: Found, estimator: Any) -> None:
        self._keys, self._estimator = keys, estimator
        reasons = {place: getattr(found[place], "failure", None) for place in sorted(found)}
        self._reasons = {place: reason for place, reason in reasons.items() if reason is not None}
        self._found = {place: found[place] for place in reasons if place not in self._reasons}

    def __len__(self) -> int:
        return len(self._found)

    def __iter__(self) -> Iterator[Any]:
        return map(self._keys.key, self._found)

    def __contains__(self, key: object) -> bool:
        return self._keys.place(key) in self._found

    def __getitem__(self, key: Any) -> Any:
        place = self._keys.place(key)
        if place in self._reasons:
            raise KeyError(
                f"There is no model for {self._keys.name(place)}: {self._reasons[place]}"
            )
        if place not in self._found:
            raise KeyError(key)
        return self._model_at(place)

    def __repr__(self) -> str:
        by = ["target"] * (self._keys.targets is not None) + [name for name, _ in self._keys.by]
        failures = f", and {counted(len(self._reasons), 'failure')}" * bool(self._reasons)
        return f"<{counted(len(self), 'model')} by {', '.join(by)}{failures}>"

    @property
    def failures(self) -> dict[Any, str]:
        """Why each of the others could not be fitted."""
        return {self._keys.key(place): reason for place, reason in self._reasons.items()}

    @cached_property
    def _settings(self) -> Settings:
        with silence():
            settings: Settings = copy.deepcopy(self._estimator)._settings()
        return settings

    def _model_at(self, place: Place) -> Any:
        if isinstance(own := self._found[place], Stacked):
            with single_blas_thread():
                model = copy.deepcopy(self._estimator)._set_fitted(*own.fitted(self._settings))
            own = self._found[place] = Attempt(model, own.notes)
        return own.model

    def _classes_at(self, place: Place) -> tuple[Any, ...]:
        own = self._found[place]
        return (own if isinstance(own, Stacked) else own.model._fitted).schema.classes or ()

    def coef_table(
        self, level: float = 0.95, exponentiate: bool = False, *, of: str = "unpenalised"
    ) -> pd.DataFrame:
        """The models' own tables, one below the other. The index has the key, and then the term."""
        exponentiate = choice("exponentiate", exponentiate, (True, False))
        is_own = choice("of", of, ("unpenalised", "penalised")) == "penalised"
        stacked = {place: own for place, own in self._found.items() if isinstance(own, Stacked)}
        tables = [self._stacked_table(stacked, level, exponentiate, is_own)] if stacked else []
        places = list(stacked)
        terms = [own.schema.terms[not self._settings.fit_intercept :] for own in stacked.values()]
        classes: dict[Place, Any] = {}
        for place in self._found.keys() - stacked.keys():
            tables.append(table := self._model_at(place).coef_table(level, exponentiate, of=of))
            places.append(place)
            terms.append(table.index.get_level_values("term").tolist())
            if table.index.nlevels > 1:
                classes[place] = table.index.get_level_values(0).tolist()
        if not tables:
            return estimate_table(np.empty(0), np.empty(0), None, level, pd.Index([], name="term"))
        of_rows = np.repeat(places, list(map(len, terms)), axis=0)
        inner = {"term": [term for own in terms for term in own]}
        if classes:
            # Beside models of more classes, one of two has the terms of its positive class.
            pairs = zip(places, terms, strict=True)
            each = (classes.get(p) or [self._classes_at(p)[-1]] * len(own) for p, own in pairs)
            inner = {"class": [label for own in each for label in own], **inner}
        order = np.lexsort(of_rows.T[::-1])
        table = pd.concat(tables, ignore_index=True).take(order)
        if "at_bound" in table:
            table["at_bound"] = table["at_bound"].eq(True)
        return table.set_axis(self._index(of_rows, inner).take(order))

    def _stacked_table(
        self, stacked: Mapping[Place, Stacked], level: float, exponentiate: bool, is_own: bool
    ) -> pd.DataFrame:
        has_df = self._settings.cov_type is not None and self._settings.use_t is not False

        def table(each: list[Any]) -> pd.DataFrame:
            estimate, error, df = np.hstack(each)
            labels = pd.RangeIndex(len(df))
            return estimate_table(
                estimate, error, df if has_df else None, level, labels, exponentiate=exponentiate
            )

        own = table([fit.numbers for fit in stacked.values()])
        unpenalised = [fit.unpenalised_numbers for fit in stacked.values()]
        if is_own or unpenalised[0] is None:
            return own
        return beside_unpenalised(own, table(unpenalised))

    def _index(self, places: Array, inner: Mapping[str, list[Any]]) -> pd.MultiIndex:
        """With the target and the group of each row, and then these levels."""
        keys, columns = self._keys, list[tuple[str, Sequence[Any], Any]]()
        if keys.targets is not None:
            columns.append(("target", keys.targets, places[:, 0]))
        taken = {*inner, *(name for name, _, _ in columns)}
        for (name, _), labels in zip(keys.by, zip(*keys.labels, strict=True), strict=True):
            columns.append((f"by {name}" if name in taken else name, labels, places[:, 1]))
        columns += [(name, labels, slice(None)) for name, labels in inner.items()]
        coded = [
            pd.Index(list(labels), tupleize_cols=False).factorize() for _, labels, _ in columns
        ]
        return pd.MultiIndex(
            levels=[levels for _, levels in coded],
            codes=[codes[rows] for (codes, _), (_, _, rows) in zip(coded, columns, strict=True)],
            names=[name for name, _, _ in columns],
        )

    def predict(self, X: Any, *, by: Any = None, offset: Any = None, exposure: Any = None) -> Any:
        """What the model of each row's group predicts. A row whose group has none gets NaN.

        Parameters
        ----------
        X, offset, exposure
            As in the estimators' ``predict``.
        by : optional
            As in ``fit_many``. Columns that it named are used again.

        Returns
        -------
        array of shape (n_rows,), or DataFrame; lazy if X is
            A frame has a column for each target, and for each class of a multinomial model.
        """
        return self._labelled("predict", X, by, offset=offset, exposure=exposure)

    def predict_proba(self, X: Any, *, by: Any = None, offset: Any = None) -> Any:
        """Of classifiers: a frame of each class's probability, which is 0 in groups without it."""
        return self._labelled("predict_proba", X, by, offset=offset)

    def _router(self, method: str) -> Router:
        if not self._found:
            raise ValueError("No model could be fitted, so none can predict. See failures.")
        first = self._model_at(next(iter(self._found)))
        if not hasattr(first, method):
            raise TypeError(f"{type(first).__name__} has no {method}. Use predict.")
        gives_labels = method == "predict" and isinstance(first, sklearn_base.ClassifierMixin)
        classes: list[list[Any]] = [[] for _ in range(self._keys.n_targets)]
        if method != "predict" or (not gives_labels and first._fitted.n_means > 1):
            for target, places in groupby(self._found, lambda place: place[0]):
                classes[target] = all_classes([self._classes_at(place) for place in places])
        return Router(
            keys=self._keys,
            places=self._found,
            model_at=self._model_at,
            method=method,
            classes=classes,
            gives_labels=gives_labels,
        )

    def _labelled(self, method: str, X: Any, by: Any, **arguments: Any) -> Any:
        router, targets = self._router(method), self._keys.targets
        values = router.predict(X, by, arguments)
        is_lazy = not isinstance(values, np.ndarray)
        if targets is None and not any(router.classes):
            column = values[:, 0]
            is_whole = router.gives_labels and not is_lazy and not pd.isna(column).any()
            return (
                pd.Series(column, dtype=object).infer_objects().to_numpy() if is_whole else column
            )
        labels = [
            (t, c)
            for t, own in zip(targets or [0], router.classes, strict=True)
            for c in own or [""]
        ]
        kept = slice(targets is None, 1 + any(router.classes))
        columns = index_of([label[kept] for label in labels], ["target", "class"][kept])
        if is_lazy:
            return as_lazy_frame(values, columns)  # type: ignore[arg-type]
        index = X.index if isinstance(X, pd.DataFrame) else None
        return pd.DataFrame(values, index=index, columns=columns).infer_objects()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all the models and the failures as one JSON file, for ``parerm.load``."""
        self._save(path, is_joint=False)

    def _save(self, path: str | os.PathLike[str], *, is_joint: bool) -> None:
        models = {place: self._model_at(place) for place in self._found}
        if any(len(getattr(model, "_each", ())) > 1 for model in models.values()):
            raise ValueError(
                "One file cannot hold several models that each have a model for every class. Save "
                "them one by one: models[key].save(path)."
            )
        each = {
            place: SavedModel(model._record(int(np.max(model.n_iter_))), model._model)
            for place, model in models.items()
        }
        keys = self._keys
        saved = SavedModels(keys.targets, keys.by, keys.labels, each, self._reasons, is_joint)
        with replacing(path) as file:
            write_models(saved, file)
