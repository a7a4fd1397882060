"""A binary model for each of many classes, against all the others, on rows that are loaded once."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parerm._fitting.modelling import choose_weighting
from parerm._fitting.opening import Call
from parerm._fitting.preparing import set_up
from parerm._fitting.settings import Settings
from parerm._fitting.steps import fit_prepared, running
from parerm._results.fitted import Estimates, Fitted
from parerm._shard.rows import Shard
from parerm._warnings import silence, warn
from parerm.losses import Multinomial
from parerm.losses._family import Family


def fit_one_vs_rest(settings: Settings, call: Call) -> dict[Any, tuple[Fitted, int]]:
    """Each class's model and its number of updates. Two classes have one, of the positive class."""
    # The rows are coded and measured as for one model of all classes.
    with running(replace(settings, many_classes=Multinomial()), call, is_one_fit=True) as prepared:
        dataset, classes = prepared.dataset, prepared.dataset.schema.classes or ()
        if len(classes) == 2:
            return {classes[1]: fit_prepared(settings, prepared)}
        if settings.checkpoint is not None:
            raise ValueError(
                "A checkpoint holds one model, and each of over two classes has its own. Leave it "
                "out, or fit the classes one by one."
            )
        weighting = choose_weighting(settings, dataset.engine, dataset.schema)
        schema, models = replace(dataset.schema, classes=(False, True)), {}
        for code, label in enumerate(classes):
            own = replace(settings, earlier=None)
            if weighting is not None and weighting.by_class is not None:
                # As in LIBLINEAR, a class's weight counts only in its own model.
                own = replace(own, class_weight={False: 1.0, True: weighting.by_class[code]})
            engine = dataset.engine.through(partial(_against_rest, code=code))
            binary = replace(dataset, engine=engine, schema=schema)
            with silence() as notes:
                ready = set_up(own, prepared.source, binary, prepared.is_shuffled)
                models[label] = fit_prepared(own, ready)
            for message, category in notes:
                warn(f"For the class {label!r}: {message}", category)
    return models


def _against_rest(shard: Shard, code: int) -> Shard:
    return replace(shard, target=(shard.target == code).astype(np.float64))


class _Margins(Multinomial):
    """Of each class against the rest. Its softmax ranks the classes, but is no probability."""

    def _declare_family(self) -> Family:
        return super()._declare_family()._replace(gives_margin=True)


def side_by_side(models: list[Fitted], classes: list[Any]) -> Fitted:
    """One model whose predictor has each class's margin, so that all take one read."""
    coef = np.column_stack([model.estimates.coef for model in models]).ravel()
    none = np.zeros(len(coef), dtype=bool)
    return replace(
        models[0],
        schema=replace(models[0].schema, classes=tuple(classes)),
        loss=_Margins(),
        estimates=Estimates(coef, None, none, none, is_complete=False),
        cov_type=None,
        unpenalised=None,
    )
