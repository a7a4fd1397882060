"""Shares that must not be combined: of different models or rounds, or of the same rows."""

import math
from collections.abc import Sequence
from itertools import chain, combinations
from typing import Any, TypeAlias

from parerm._data.formula_schema import FormulaSchema
from parerm._data.schema import Schema
from parerm._data.uniting import refuse_other_kinds, refuse_other_truth_values, with_every_level
from parerm._estimators.restore import restored
from parerm._fitting.settings import Settings
from parerm._pooling import pooling
from parerm._results.share import SiteSums
from parerm._storage import records
from parerm._storage.sections import write_loss
from parerm._text import printable

Named: TypeAlias = tuple[str, records.Estimator, SiteSums]

_MOST_SHOWN = 200
_SETTINGS = (
    "fit_intercept",
    "reference",
    "drop_first",
    "class_weight",
    "penalty_factor",
    "cov_type",
    "use_t",
)
_REMEDIES = {
    "the classes": "If a site lacks a class, have all pass as at= (--at) the model of one that has "
    "all.",
    "the numbering of LIBSVM files": "Give every site the same n_features (--n-features) and "
    "zero_based (--zero-based).",
}


def refuse_disagreement(shares: Sequence[Named]) -> None:
    (name, estimator, sums), *others = shares
    ours = _model_of(estimator, sums)
    for other, their_estimator, their_sums in others:
        theirs = _model_of(their_estimator, their_sums)
        for fact in (fact for fact in ours if ours[fact] != theirs[fact]):
            one, another = (printable(repr(m[fact]))[:_MOST_SHOWN] for m in (ours, theirs))
            remedy = _REMEDIES.get(fact, "Every site must fit the same model.")
            raise ValueError(
                f"The shares are of different models. They differ in {fact}: {name} has {one}, and "
                f"{other} has {another}. {remedy}"
            )
        refuse_other_kinds(list(sums.schema.factors), list(their_sums.schema.factors), name, other)
        _refuse_other_terms(name, sums.schema, other, their_sums.schema)
        _refuse_other_round(name, sums, other, their_sums)
    prints = [pooling.fingerprint(sums.digest.moments) for _, _, sums in shares]
    for j, k in combinations(range(len(shares)), 2):
        losses = shares[j][2].digest.loss, shares[k][2].digest.loss
        if prints[j] == prints[k] and math.isclose(*losses):
            raise ValueError(
                f"The same rows are given twice, in {shares[j][0]} and in {shares[k][0]}. Give one "
                "share from each site."
            )


def differing_settings(ours: Settings, theirs: Settings) -> list[str]:
    one, another = _of_settings(ours), _of_settings(theirs)
    return [fact for fact in one if one[fact] != another[fact]]


def _of_settings(settings: Settings) -> dict[str, Any]:
    """All that decides the pooled fit and its errors, and nothing of how a site runs."""
    loss = write_loss(settings.loss)
    return {
        "the family": " ".join([loss.name, *(f"{k}={v}" for k, v in loss.parameters.items())]),
        "the formula": settings.formula and "".join(settings.formula.text.split()),
        "the penalty": settings.strength.value,
        "frequency weights": settings.is_frequency,
        **{name: getattr(settings, name) for name in _SETTINGS},
    }


def _model_of(estimator: records.Estimator, sums: SiteSums) -> dict[str, Any]:
    schema = sums.schema
    return {
        "the estimator": estimator.class_name,
        **_of_settings(restored(estimator)._settings()),
        "the numbering of LIBSVM files": sums.numbering,
        "the features": sorted(schema.features),
        "the columns of the target, weights and offset": dict(sums.named),
        "having an offset": sums.has_offset,
        "the classes": schema.classes,
    }


def _refuse_other_terms(name: str, ours: Schema, other: str, theirs: Schema) -> None:
    ours, theirs = with_every_level(ours), with_every_level(theirs)
    if not (isinstance(ours, FormulaSchema) and isinstance(theirs, FormulaSchema)):
        return
    refuse_other_truth_values(ours.plan, theirs.plan, name, other)
    one, another = ({*map(frozenset, chain(*schema.blocks))} for schema in (ours, theirs))
    if one != another:
        raise ValueError(
            f"The formula makes other terms in {name} than in {other}, because its dot follows the "
            "order of their columns. Write the columns out."
        )


def _refuse_other_round(name: str, sums: SiteSums, other: str, theirs: SiteSums) -> None:
    def made(site: SiteSums) -> str:
        if site.meeting is None:
            return "at the site's own fit"
        return f"in round {site.meeting.round}, at the model {site.meeting.fingerprint[:8]}"

    if (sums.meeting and sums.meeting.fingerprint) != (
        theirs.meeting and theirs.meeting.fingerprint
    ):
        raise ValueError(
            f"The shares are of different rounds: {name} was made {made(sums)}, and {other} "
            f"{made(theirs)}. Every site must pass the same model as at= (--at), or none."
        )
