"""Which features do not go together, and why. The refusals and the manual's table come from here.

Any pair that is not listed works.
"""

from collections.abc import Mapping
from dataclasses import dataclass

# Each feature's name in the manual.
FEATURES = {
    "absorb": "Absorbed factors",
    "admm": '`method="admm"`',
    "averaging": '`method="average"` or `"debiased"`',
    "balanced": '`class_weight="balanced"`',
    "bounds": "Bounds on coefficients",
    "by cluster leverage": "CR2 or CR3",
    "by row leverage": "HC2 or HC3",
    "checkpoint": "`checkpoint`",
    "clusters": "`clusters`",
    "cv": "Cross-validation",
    "debiased": '`method="debiased"`',
    "delta": '`Huber(delta="auto")`',
    "dispersion": "An estimated dispersion",
    "errors_for": "`errors_for`",
    "kink": "A quantile or hinge loss",
    "lasso": "An L1 penalty",
    "lr": '`anova(test="lr")`',
    "mean_interval": "`mean_interval`",
    "many": "`fit_many`, or several targets",
    "model errors": '`cov_type="model"`',
    "multinomial": "A multinomial model",
    "multiway": "Several clusterings",
    "named errors": "A named `cov_type`",
    "no errors": "No covariance",
    "no likelihood": "A loss that is no likelihood",
    "offset": "An offset",
    "ordinal": "An ordinal model",
    "path": "`GLM.path`",
    "penalty": "A penalty",
    "share": "`share`",
    "sql": "`to_sql`",
    "study": "The studies",
    "update": "`partial_fit`",
    "use_t": "`use_t=True`",
    "wide": "Over 4,096 terms",
    "wide without penalty": "Over 4,096 terms without a penalty",
}


@dataclass(frozen=True)
class Conflict:
    """A feature, and the others that it does not go with.

    The message may name the ``{reason}``, and the call's ``{method}``, ``{cov_type}``, ``{loss}``,
    ``{size}``, ``{task}`` and the like.
    """

    feature: str
    others: tuple[str, ...]
    reason: str
    message: str


_AS_TERMS = "make the factors ordinary terms (categorical=, or C(column) in a formula)"
_GIVE_IT = "give the dispersion as a number, such as the estimate of a simpler model"
_ONE_METHOD = "the studies compare methods, and such a fit has only one"
_NO_EFFECT = "the argument would have no effect"
_NO_ERRORS = "with cov_type=None or an L1 penalty"


def _absorb(others: tuple[str, ...], name: str, reason: str, remedy: str) -> Conflict:
    message = f"{name} does not go with absorbed factors (absorb): {{reason}}. {remedy}."
    return Conflict("absorb", others, reason, message)


def _dispersion(others: tuple[str, ...], name: str, reason: str, remedy: str = "") -> Conflict:
    lead = f'{name} does not go with NegativeBinomial("estimate") (--dispersion estimate)'
    remedy = f"{remedy}, or" if remedy else "Instead,"
    return Conflict("dispersion", others, reason, f"{lead}: {{reason}}. {remedy} {_GIVE_IT}.")


def _likelihood_ratio(other: str, reason: str) -> Conflict:
    message = 'There is no likelihood-ratio test, because {reason}. Use test="wald" (--test wald).'
    return Conflict("lr", (other,), reason, message)


def _checkpoint(others: tuple[str, ...], name: str, reason: str) -> Conflict:
    message = f"checkpoint (--checkpoint) does not go with {name}: {{reason}}. Leave it out."
    return Conflict("checkpoint", others, reason, message)


def _ordinal(others: tuple[str, ...], name: str, reason: str, remedy: str) -> Conflict:
    message = f"{name} does not go with an ordinal model: {{reason}}. {remedy}."
    return Conflict("ordinal", others, reason, message)


def _bounds(others: tuple[str, ...], name: str, reason: str, remedy: str) -> Conflict:
    message = f"Bounds on coefficients do not go with {name}: {{reason}}. {remedy}."
    return Conflict("bounds", others, reason, message)


def _from_sums(feature: str, reason: str, remedy: str) -> Conflict:
    return Conflict(
        feature, ("share", "update"), reason, f"{{task}}, because {{reason}}. {remedy}."
    )


CONFLICTS = (
    _from_sums(
        "ordinal",
        "rows that lack a class have no threshold for it",
        "Fit all rows together",
    ),
    _ordinal(
        ("averaging",),
        'method="{method}"',
        "a shard that lacks a class has no threshold for it",
        'Use method="refine" or "admm"',
    ),
    _ordinal(
        ("study",),
        "A study",
        "the studies average shards' fits, and one that lacks a class has no threshold for it",
        "Study a binomial model of the classes above one threshold",
    ),
    _ordinal(
        ("absorb",),
        "absorb",
        "so many effects would bias the slopes and the thresholds",
        f"Instead, {_AS_TERMS}",
    ),
    _ordinal(
        ("wide",),
        "Having over 4,096 terms",
        "its steps need the whole Hessian",
        "Merge rare levels (min_frequency), or use fewer columns",
    ),
    _ordinal(
        ("sql",),
        "A query (to_sql)",
        "a row has several means",
        "weights_table() (--weights-table) has the slopes and the thresholds",
    ),
    _ordinal(
        ("mean_interval",),
        "{task}",
        "a row has several means",
        "average_prediction (parerm effects --predictions) has an interval for each class",
    ),
    _from_sums("bounds", "which bounds bind depends on all rows at once", "Fit all rows together"),
    _bounds(
        ("kink",),
        "the {loss} loss",
        "its exact solver takes no constraints",
        "Use a smooth loss, such as the squared hinge or Huber's",
    ),
    _bounds(
        ("multinomial",),
        "a multinomial model",
        "only differences between the classes' coefficients have a meaning",
        "Fit each class against the rest",
    ),
    _bounds(
        ("absorb",),
        "absorbed factors (absorb)",
        "their errors cannot hold a slope fixed",
        f"Instead, {_AS_TERMS}",
    ),
    _bounds(
        ("averaging",),
        'method="{method}"',
        "a mean of bounded fits is biased away from the bounds",
        'Use method="refine" or "admm"',
    ),
    _bounds(
        ("study",),
        "a study",
        "the theorems that the studies check are of fits without constraints",
        "Leave the bounds out",
    ),
    Conflict(
        "lr",
        ("bounds",),
        "under bounds its statistic is not chi-squared",
        'There is no likelihood-ratio test, because {reason}. Use test="wald" (--test wald).',
    ),
    _from_sums("lasso", "an L1 penalty chooses its terms from all rows at once", "Use l1_ratio=0"),
    _from_sums(
        "dispersion", "estimating the dispersion needs every row again", "Give it as a number"
    ),
    _from_sums(
        "kink",
        "a loss with a kink needs the rows near it, which sums cannot show",
        "Fit all rows together",
    ),
    Conflict(
        "kink",
        ("absorb",),
        "its exact solver has an equation for every term",
        "The {loss} loss does not go with absorbed factors (absorb): {reason}. Instead, "
        f"{_AS_TERMS}.",
    ),
    Conflict(
        "kink",
        ("wide",),
        "its exact solver factorises a matrix of all terms",
        "The {loss} loss takes at most 4,096 terms, and the model has {size:,}: {reason}. Use a "
        "smooth loss, such as the squared hinge or Huber's.",
    ),
    Conflict(
        "kink",
        ("debiased",),
        "the correction needs a third derivative",
        'method="debiased" does not go with the {loss} loss: {reason}. Use "refine", which is '
        'exact, or "average".',
    ),
    Conflict(
        "kink",
        ("checkpoint",),
        "its fit takes a sweep or two, and no saved point would shorten it",
        "The {loss} loss has no use for a checkpoint: {reason}. Leave it out.",
    ),
    _from_sums("absorb", "absorbed factors need every row again", "Make them ordinary factors"),
    _from_sums(
        "clusters",
        "clustered errors need each cluster's rows together, which sums cannot show",
        "Instead, fit all rows again with warm_start=True (parerm fit --start MODEL.json)",
    ),
    _from_sums("by row leverage", "HC2 and HC3 need every row's leverage", 'Use "auto"'),
    _from_sums(
        "balanced", "balanced class weights depend on all rows", "Give class_weight as numbers"
    ),
    Conflict(
        "delta",
        ("share",),
        "each site would estimate another delta",
        '{task}, because under Huber(delta="auto") {reason}. Give all sites one number (--delta), '
        "such as family_.delta of one site's own fit.",
    ),
    Conflict(
        "cv",
        ("share",),
        "cross-validation needs all rows",
        "{task}, because {reason}. Choose alpha, and give it to GLM (--alpha).",
    ),
    Conflict(
        "cv",
        ("study",),
        "a study needs one fixed objective",
        "A study needs one fixed penalty. Choose it by cross-validation first, and pass it as "
        "GLM's alpha (--alpha).",
    ),
    Conflict(
        "lr",
        ("lasso",),
        "it chooses its terms from the same rows",
        "There is no test under an L1 penalty, because {reason}. Fit without it.",
    ),
    _likelihood_ratio("no likelihood", "the loss is no likelihood"),
    _likelihood_ratio("penalty", "a penalised fit does not maximise the likelihood"),
    _likelihood_ratio("wide", "the degrees of freedom of over 4,096 terms are not known"),
    _dispersion(
        ("absorb",),
        "absorb",
        "so many effects would bias the dispersion",
        "Use the Poisson family with clustered errors",
    ),
    _dispersion(
        ("averaging", "admm"),
        'method="{method}"',
        "the objective is not convex in the dispersion",
        'Use method="refine"',
    ),
    _dispersion(
        ("cv",),
        "A choice of alpha by cross-validation",
        "each fold would have its own dispersion, so held-out losses would not compare",
    ),
    _dispersion(("study",), "Anything but a plain fit, such as a study,", _ONE_METHOD),
    _dispersion(("wide",), "A model of over 4,096 terms", "its steps need the whole Hessian"),
    _absorb(
        ("averaging", "admm"),
        'method="{method}"',
        "no shard has all the rows of a level",
        'Use method="refine"',
    ),
    _absorb(
        ("cv",),
        "A choice of alpha by cross-validation",
        "a held-out row's level may have no other rows",
        f"Fit at one alpha, or {_AS_TERMS}",
    ),
    _absorb(
        ("multinomial",),
        "A multinomial model",
        "a level that lacks some class would have infinite effects",
        f"{{classes}}Fit each class against the rest, or {_AS_TERMS}",
    ),
    _absorb(("study",), "A study", _ONE_METHOD, f"Instead, {_AS_TERMS}"),
    Conflict(
        "absorb",
        ("mean_interval",),
        "a single effect rests on too few rows to have an error",
        "{task} needs the errors of all terms, and absorbed effects have none. Instead, "
        f"{_AS_TERMS}.",
    ),
    Conflict(
        "lasso",
        ("averaging",),
        "an average of sparse fits is not sparse",
        'method="{method}" cannot take an L1 penalty: {reason}. Use method="refine" or "admm".',
    ),
    Conflict(
        "lasso",
        ("named errors",),
        "it chooses the terms from the same rows, and its estimates are not normal around 0",
        'cov_type="{cov_type}" is refused. An L1 penalty has no standard errors or p-values: '
        "{reason}.",
    ),
    Conflict(
        "no errors",
        ("clusters",),
        _NO_EFFECT,
        f"clusters affect only the covariance, and there is none {_NO_ERRORS}. Leave them out.",
    ),
    Conflict(
        "no errors",
        ("use_t",),
        _NO_EFFECT,
        f"use_t affects only intervals and tests, and there are none {_NO_ERRORS}. Leave it out.",
    ),
    Conflict(
        "no errors",
        ("errors_for",),
        _NO_EFFECT,
        f"errors_for asks for standard errors, and there are none {_NO_ERRORS}. Leave it out.",
    ),
    Conflict(
        "no errors",
        ("mean_interval",),
        "intervals come from the covariance",
        "{task} needs the covariance. {cause}",
    ),
    Conflict(
        "path",
        ("averaging", "admm"),
        "each fit starts from the last pooled one",
        'A path is solved by method="refine" only, not "{method}".',
    ),
    Conflict(
        "path",
        ("named errors",),
        _NO_EFFECT,
        'A path has no standard errors, so cov_type="{cov_type}" would have no effect. Leave it at '
        '"auto", and fit at one alpha for the errors.',
    ),
    Conflict(
        "path",
        ("use_t",),
        _NO_EFFECT,
        "A path has no intervals, so use_t would have no effect. Leave it out.",
    ),
    Conflict(
        "multiway",
        ("cv",),
        "folds cannot hold out whole clusters in several ways",
        "Cross-validation holds out whole clusters, which several clusterings do not allow. Choose "
        "alpha with one of them, and then fit at that alpha with all.",
    ),
    Conflict(
        "multiway",
        ("by cluster leverage",),
        "they are defined for one clustering",
        'cov_type="{cov_type}" is defined for one clustering. Give one, or use cov_type="cluster" '
        "(--cov-type).",
    ),
    Conflict(
        "no likelihood",
        ("model errors",),
        "the loss says nothing of the targets' variance",
        'cov_type="{cov_type}" needs a likelihood, and the {loss} loss is none. Use "auto".',
    ),
    Conflict(
        "multinomial",
        ("offset",),
        "it would cancel between classes",
        "A multinomial model takes no offset: {reason}.",
    ),
    Conflict(
        "multinomial",
        ("sql",),
        "a row has several means",
        "There is no query for a multinomial model, because {reason}. Fit each class against the "
        "rest, or use weights_table() (--weights-table).",
    ),
    Conflict(
        "multinomial",
        ("mean_interval",),
        "a row has several means",
        "{task} is for one mean a row, and a multinomial model has several.",
    ),
    Conflict(
        "wide",
        ("by row leverage", "by cluster leverage"),
        "leverages take the covariance of all terms",
        'cov_type="{cov_type}" needs the leverages, which take all {size:,} terms\' covariance. '
        'With errors_for, use "HC1" or "cluster".',
    ),
    Conflict(
        "wide",
        ("debiased",),
        "it weights the shards by their whole Hessians",
        'method="debiased" takes at most 4,096 terms, and the model has {size:,}: {reason}. Use '
        'method="refine", or "average" under a ridge.',
    ),
    Conflict(
        "wide without penalty",
        ("averaging",),
        "no shard could pin them down",
        'Without a penalty, method="{method}" takes at most 4,096 terms, and the model has '
        '{size:,}: {reason}. Add a ridge, or use method="refine".',
    ),
    _checkpoint(("averaging",), 'method="{method}"', "one round has no point to go on from"),
    _checkpoint(("share", "update"), "a share or an update", "those read the rows once"),
    _checkpoint(("many", "study"), "many models or a study", "the file holds one fit"),
    Conflict(
        "wide",
        ("mean_interval",),
        "only the terms in errors_for have errors",
        "{task} needs the errors of all terms, and only those in errors_for have any.",
    ),
)


def refuse_conflicts(features: Mapping[str, object], **facts: object) -> None:
    """Raise the first conflict among the features that are true. ``facts`` fill in its message."""
    assert features.keys() <= FEATURES.keys()
    for conflict in CONFLICTS:
        if features.get(conflict.feature) and any(map(features.get, conflict.others)):
            raise ValueError(conflict.message.format(reason=conflict.reason, **facts))
