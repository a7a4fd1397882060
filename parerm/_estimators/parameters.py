"""Every estimator's parameters. ``parerm --help`` reads this, so it imports nothing heavy."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal

from parerm._checks import choice, number, whole_number
from parerm._covariance.cov_types import COV_TYPES
from parerm._estimators.declaration import (
    BOOL,
    BOOL_OR_AUTO,
    NOT_NEGATIVE,
    POSITIVE,
    Pairs,
    Values,
    at_least,
    number_or,
    one_of,
    optional,
    parameter,
)
from parerm._lazy import np
from parerm.losses import _BUILT_IN, Loss
from parerm.losses._family import family_of

FAMILIES: dict[str, dict[str, Callable[..., Loss]]] = {}
NO_EFFECT = "As in scikit-learn. It cannot change the answer."
METHODS = ("refine", "average", "debiased", "admm")
COMPARED_METHODS = ("refine", "average", "admm")
_MAX_ITER = 100
_ELASTIC_NET = "The penalty is ``l1_ratio * sum(|coef|) + (1 - l1_ratio) * sum(coef**2) / 2``."


for _kind in _BUILT_IN:
    FAMILIES.setdefault(family_of(_kind()).name, {})[family_of(_kind()).link_name] = _kind
_OTHER_LINKS = " ".join(
    f'The {name} family also has "{link}".' for name in FAMILIES for link in [*FAMILIES[name]][1:]
)


def choose_loss(family: str | Loss, link: str | None) -> Loss:
    if isinstance(family, Loss):
        if link is not None:
            raise ValueError("link goes with a family's name. A Loss carries its own link.")
        return family
    if isinstance(family, type) and issubclass(family, Loss):
        raise TypeError(f"family takes an instance of a loss: pass {family.__name__}().")
    if not isinstance(family, str):
        raise TypeError(f"family must be a name or a parerm.losses.Loss, but it is {family!r}.")
    links = FAMILIES[choice("family", family.replace("-", "_"), list(FAMILIES))]
    if link is None:
        return next(iter(links.values()))()
    return links[choice(f"The link of the {family} family", link, list(links))]()


def only(allowed: bool, reason: str) -> Values:
    """A switch whose other position is refused."""

    def check(name: str, value: Any) -> bool:
        if choice(name, value, (True, False)) != allowed:
            raise ValueError(f"{name}={value} is not supported: {reason}")
        return allowed

    return Values("bool", check)


def _verbosity(name: str, value: Any) -> int:
    return int(value) if isinstance(value, bool) else whole_number(name, value, 0)


def _solver(default: str, *others: str, doc: str = "") -> Any:
    return parameter(default, one_of(default, *others), f"{NO_EFFECT} ``method`` chooses how.{doc}")


def _n_jobs() -> Any:
    count: Callable[[str, Any], int] = partial(whole_number, least=-(2**31))
    return parameter(None, optional(Values("int", count)), f"{NO_EFFECT} Dask sets the threads.")


@dataclass(kw_only=True, eq=False, repr=False)
class BorrowedByLeastSquares:
    copy_X: bool = parameter(True, BOOL, f"{NO_EFFECT} X is never overwritten.")
    positive: bool = parameter(False, BOOL, "Gives every slope a lower bound of at least 0.")


@dataclass(kw_only=True, eq=False, repr=False)
class BorrowedByLinear(BorrowedByLeastSquares):
    n_jobs: int | None = _n_jobs()


@dataclass(kw_only=True, eq=False, repr=False)
class BorrowedByRidge(BorrowedByLeastSquares):
    solver: str = _solver("auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs")


@dataclass(kw_only=True, eq=False, repr=False)
class BorrowedByLasso(BorrowedByLeastSquares):
    precompute: Any = parameter(False, Values("bool or array"), NO_EFFECT)
    selection: str = parameter("cyclic", one_of("cyclic", "random"), NO_EFFECT)


@dataclass(kw_only=True, eq=False, repr=False)
class BorrowedByLogistic:
    penalty: str | None = parameter(
        "auto",
        one_of("auto", "l2", "l1", "elasticnet", "none", "deprecated", None),
        '"l2" and "l1" set the share of L1 to 0 and 1, and None removes the penalty.',
    )
    solver: str = _solver(
        "lbfgs",
        *("liblinear", "newton-cg", "newton-cholesky", "sag", "saga"),
        doc=' "liblinear" draws a warning, since in scikit-learn it penalises the intercept.',
    )
    dual: bool = parameter(False, BOOL, NO_EFFECT)
    intercept_scaling: float = parameter(1.0, POSITIVE, f"{NO_EFFECT} The intercept is free.")
    multi_class: str = parameter(
        "auto",
        one_of("auto", "multinomial", "ovr", "deprecated"),
        'Refused where it means another model: "ovr" of over two classes, or "multinomial" of two.',
    )
    n_jobs: int | None = _n_jobs()
    verbose: int = parameter(0, Values("int", _verbosity), "Above 0, the same as ``progress``.")


@dataclass(kw_only=True, eq=False, repr=False)
class BorrowedBySVC:
    dual: bool | Literal["auto"] = parameter("auto", BOOL_OR_AUTO, NO_EFFECT)
    intercept_scaling: float = parameter(1.0, POSITIVE, f"{NO_EFFECT} The intercept is free.")
    multi_class: str = parameter("ovr", one_of("ovr"), "Each class is fitted against the rest.")
    verbose: int = parameter(0, Values("int", _verbosity), "Above 0, the same as ``progress``.")


def seed_from(random_state: Any) -> int:
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return whole_number("random_state", random_state, 0)


def _number_or_auto(name: str, value: Any) -> float | None:
    if isinstance(value, str):
        choice(f"{name}, if it is no number,", value, ("auto",))
        return None
    return number(name, value, above=0.0)


def _share(name: str, value: Any) -> float:
    if number(name, value) > 1:
        raise ValueError(f"{name} must lie between 0 and 1, but it is {value}.")
    return float(value)


def _max_iter(name: str, value: Any) -> int:
    return _MAX_ITER if value is None else whole_number(name, value, 1)


def _or_warn(values: Values, default: Any) -> Values:
    """scikit-learn's get_params() has "warn" for a default that is going to change."""

    def check(name: str, value: Any) -> Any:
        return default if isinstance(value, str) and value == "warn" else values.check(name, value)

    return Values(values.text, check, values.read)


def _listed(name: str, value: Any) -> Any:
    if np.ndim(value) != 1 or not len(value):
        raise TypeError(f"{name} must be a list of numbers, but it is {value!r}.")
    return value


def _shares(name: str, value: Any) -> tuple[float, ...]:
    return tuple(_share(f"Each of {name}", share) for share in _listed(name, value))


def _inverse_strengths(name: str, value: Any) -> list[float]:
    if isinstance(value, Integral):
        value = np.logspace(-4, 4, whole_number(name, value, 1))
    return [number(f"Each of {name}", C, above=0.0) for C in _listed(name, value)]


def _columns(name: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, Iterable | None):
        raise TypeError(f"{name} must be a list of columns, but it is {value!r}.")
    return () if value is None else (value,) if isinstance(value, str) else tuple(value)


def _names(name: str, value: Any) -> tuple[str, ...]:
    names = _columns(name, value)
    if wrong := [item for item in names if not isinstance(item, str)]:
        raise TypeError(f"{name} must be a list of names, but it holds {wrong[0]!r}.")
    return names


def _levels(name: str, value: Any) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f'{name} must be a dict like {{"column": "level"}}, not {value!r}.')
    return dict(value or {})


def _class_weights(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {label: number(f"A {name}", weight) for label, weight in value.items()}
    return choice(f"{name}, if it is no dict,", value, ("balanced", None))


def _factors(name: str, value: Any) -> Mapping[str, float]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f'{name} must be a dict like {{"column": 0}}, not {value!r}.')
    return {str(key): number(f"{name}[{key!r}]", x) for key, x in (value or {}).items()}


def _penalty_factor() -> Any:
    return parameter(
        None,
        Values("dict", _factors, Pairs(float)),
        "Multiplies the penalty of a column or term; 1 where not given. 0 leaves it unpenalised.",
        metavar="TERM=X",
    )


def _bounds(unbounded: float, doc: str) -> Any:
    def one(name: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, Real):
            kinds = "a number" if "[" in name else 'a number, or a dict like {"column": 0}'
            raise TypeError(f"{name} must be {kinds}, but it is {value!r}.")
        if not (math.isfinite(value) or value == unbounded):
            raise ValueError(f"{name} must be finite, or {unbounded} for none, but it is {value}.")
        return float(value)

    def check(name: str, value: Any) -> float | Mapping[str, float]:
        if isinstance(value, Mapping):
            return {str(key): one(f"{name}[{key!r}]", x) for key, x in value.items()}
        return unbounded if value is None else one(name, value)

    values = Values("float or dict", check, Pairs(float, takes_one=True))
    return parameter(None, values, doc, metavar="[TERM=]X")


def _path(name: str, value: Any) -> str:
    if not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise TypeError(f"{name} must be the path of a file, but it is {value!r}.")
    return str(os.fspath(value))


def _label(name: str, value: Any) -> Any:
    if np.ndim(value) or isinstance(value, Mapping | set):
        raise TypeError(f"{name} must be one of the target's labels, but it is {value!r}.")
    return value.item() if isinstance(value, np.generic) else value


def _class_order(name: str, value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    if isinstance(value, Mapping | set) or np.ndim(value) != 1:
        raise TypeError(f"{name} must be a list of the target's labels, but it is {value!r}.")
    labels = tuple(_label(f"Each of {name}", label) for label in value)
    if len(set(labels)) < len(labels):
        raise ValueError(f"{name} must list each label once, but it is {list(labels)!r}.")
    return labels


def _pos_label() -> Any:
    return parameter(
        None,
        Values("str, int or bool", _label),
        "The positive one of two classes. By default, the later in sorted order.",
        flags=("positive", "pos-label"),
        metavar="LABEL",
        help="The positive class [the last when sorted].",
    )


def _read_alphas(text: str) -> int | list[float]:
    try:
        return int(text) if text.isdigit() else [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"expected a count or a list of numbers, found {text!r}.") from None


@dataclass(kw_only=True, eq=False, repr=False)
class SharedParameters:
    method: str = parameter(
        "refine",
        one_of(*METHODS, read=str),
        '"refine" reaches the pooled fit to within ``tol``. "average" gives the weighted mean of '
        "the shards' own minimisers, and nothing else. \"debiased\" removes that mean's "
        'bias, still in one round. "admm" is consensus ADMM, to ``tol``.',
        metavar="NAME",
    )
    n_shards: int | None = parameter(
        None,
        optional(at_least(1)),
        "The number of shards, at most one for each row. By default, one for each partition of "
        "lazy input, or a number that depends on the shape of input in memory.",
        flags=("shards", "n-shards"),
        metavar="K",
        help="The number of shards [from the files' sizes].",
    )
    shuffle: bool | Literal["auto"] = parameter(
        "auto",
        BOOL_OR_AUTO,
        'Deal rows to shards at random; "auto" does so only to average rows in memory.',
    )
    admm_rho: float | Literal["auto"] = parameter(
        "auto",
        Values('float or "auto"', _number_or_auto, number_or("auto")),
        "A number gives textbook ADMM, with this weight on the squared gap to the consensus.",
        metavar="RHO",
    )
    tol: float = parameter(
        0.01, POSITIVE, "The distance from the pooled fit to reach, in standard errors."
    )
    max_iter: int | None = parameter(
        _MAX_ITER, Values("int or None", _max_iter, int), "The limit on global updates."
    )
    cov_type: str | None = parameter(
        "auto",
        one_of("auto", *COV_TYPES, None, read=str),
        'The covariance; None saves its cost. "auto" is a sandwich, by cluster if there are any, '
        "that is corrected for leverage wherever that matters. It is None under L1, or above 4,096 "
        "terms without ``errors_for``.",
        metavar="TYPE",
        help=f"auto, {', '.join(COV_TYPES)} or none [auto].",
    )
    errors_for: Sequence[str] | None = parameter(
        None,
        Values("list of str", _names, list),
        "The terms or factors that get standard errors in a model of over 4,096 terms. In a "
        "narrower one, all do.",
    )
    use_t: bool | Literal["auto"] = parameter(
        "auto",
        BOOL_OR_AUTO,
        "Student's t and F for intervals and tests, with a ``df`` column in the table. "
        '"auto" means with the default errors, absorbed factors, several clusterings, CR2 or CR3.',
    )
    fit_intercept: bool = parameter(
        True,
        BOOL,
        "The intercept is never penalised.",
        flags=("intercept", "fit-intercept"),
        help="Fit an intercept [yes].",
    )
    lower_bounds: float | Mapping[Any, float] | None = _bounds(
        -math.inf,
        "The least that a slope may be: one number for all, or some by column or term. A "
        "coefficient at its bound has no standard error.",
    )
    upper_bounds: float | Mapping[Any, float] | None = _bounds(
        math.inf, "Likewise, the most. Equal bounds fix a coefficient."
    )
    random_state: Any = parameter(
        0,
        Values("int, generator or None", lambda _, value: seed_from(value), int),
        "Seeds the shuffle and the pilot sample.",
        flags=("seed", "random-state"),
    )
    warm_start: bool = parameter(
        False,
        BOOL,
        "Start from the fitted or loaded model, if it suits the rows. The answer is the same.",
    )
    checkpoint: str | os.PathLike[str] | None = parameter(
        None,
        optional(Values("str or Path", _path)),
        "A local file in which the fit keeps its point. If the fit is stopped, the same call goes "
        "on from there. The file is removed once the fit has converged.",
        metavar="FILE",
    )
    progress: bool = parameter(
        False,
        BOOL,
        "Show a progress bar on standard error.",
        help="Show a progress bar [on a terminal].",
    )
    cache: bool | Literal["auto"] = parameter(
        "auto",
        replace(BOOL_OR_AUTO, read={"auto": "auto", "always": True, "never": False}),
        "Hold the shards in memory, or read them again in every round and take a route with few "
        "rounds. \"auto\" holds them if they fit in 40% of the workers' or this machine's memory, "
        "unless one read of local Parquet is likely to do.",
    )
    weight_type: str = parameter(
        "sampling",
        one_of("sampling", "frequency"),
        "A frequency weight counts its row that many times. The two differ in their errors only.",
    )
    missing: str = parameter(
        "raise",
        one_of("raise", "drop", "indicator"),
        '"drop" leaves incomplete rows out of a fit, and predicts a missing value for them. '
        '"indicator" makes a missing level a level, and gives a missing number its column\'s mean '
        "and an indicator; it drops only rows that lack a target, weight, offset or cluster.",
        flag_default="drop",
    )
    formula: str | None = parameter(
        None,
        Values("str"),
        'The target and the terms, as in ``"I(delay > 15) ~ C(month) + carrier * log(distance)"``.',
        metavar="F",
    )
    absorb: Sequence[str] | None = parameter(
        None,
        Values("list of str", _names, list),
        'Factors whose effects are fitted but are no terms, as in ``["worker", "firm:year"]``. '
        "They may have millions of levels. In a formula: ``y ~ x | worker + firm^year``.",
        help="Factors to absorb as fixed effects, as in worker,firm:year.",
    )
    bias_correction: str | None = parameter(
        "auto",
        one_of("auto", None, read=str),
        "Removes the bias that absorbed effects give a binomial model's slopes. None gives the "
        "plain maximum likelihood fit.",
        metavar="auto|none",
        help="Remove the bias that absorbed effects give a binomial model's slopes [auto].",
    )
    categorical: Sequence[str | int] | None = parameter(
        None,
        Values("list of str or int", _columns, list),
        "Columns to treat as factors, besides those of text and categories.",
    )
    reference: Mapping[str, Any] | None = parameter(
        None,
        Values("dict", _levels, Pairs(str)),
        "The baseline level of a factor, by column. By default, its first level.",
        metavar="COLUMN=LEVEL",
    )
    drop_first: bool | Literal["auto"] = parameter(
        "auto",
        BOOL_OR_AUTO,
        'Whether the baseline goes without a term; "auto" means only without a penalty.',
    )
    min_frequency: int | None = parameter(
        None,
        optional(at_least(1)),
        "A factor's levels with fewer rows share one term, which also serves unseen levels.",
        metavar="N",
    )
    handle_unknown: str = parameter(
        "error",
        one_of("error", "baseline", "ignore"),
        '"baseline" or "ignore" gives a level that the fit did not see no effect in predictions.',
    )


@dataclass(eq=False, repr=False)
class FamilyParameters(SharedParameters):
    family: str | Loss = parameter(
        "gaussian",
        Values("str or parerm.losses.Loss"),
        ", ".join(f'"{name}"' for name in FAMILIES)
        + ", or a loss with its parameters, such as ``Tweedie(power=1.2)``. A binomial target has "
        "two labels, of which the later in sorted order is positive, or holds proportions, with "
        "the numbers of trials as weights.",
        metavar="NAME",
        help=f"{', '.join(FAMILIES)} [gaussian].",
    )
    _: KW_ONLY
    link: str | None = parameter(
        None, Values("str"), f"The family's usual link by default. {_OTHER_LINKS}", metavar="NAME"
    )
    l1_ratio: float = parameter(0.0, Values("float", _share, float), _ELASTIC_NET)
    penalty_factor: Mapping[Any, float] | None = _penalty_factor()
    pos_label: Any = _pos_label()
    class_order: Sequence[Any] | None = parameter(
        None,
        Values("list", _class_order, list),
        "An ordinal target's classes, from lowest to highest. By default, their declared or "
        "numeric order.",
    )


@dataclass(kw_only=True, eq=False, repr=False)
class GLMParameters(FamilyParameters):
    alpha: float = parameter(
        0.0,
        Values("float", number, number_or("cv")),
        "The strength of the penalty, beside the weighted mean of the loss.",
        metavar="A",
        help="The penalty, beside the mean loss, or cv to choose it by cross-validation [0].",
    )


@dataclass(kw_only=True, eq=False, repr=False)
class GLMCVParameters(FamilyParameters):
    alphas: int | Sequence[float] = parameter(
        50,
        Values("int or list of float", read=_read_alphas),
        "As in ``GLM.path``.",
        metavar="N|A,B",
        help="With --alpha cv: what to try [50].",
    )
    cv: Any = parameter(
        5,
        Values("int, splitter or list of (train, test) positions", read=int),
        "The number of folds. Rows are dealt to them at random; clusters are dealt whole. "
        "``parerm.ForwardSplit`` validates on later rows. Rows in memory also take any splitter of "
        "scikit-learn's, whose groups are the clusters.",
        metavar="FOLDS",
        help="With --alpha cv: the folds [5].",
    )


@dataclass(kw_only=True, eq=False, repr=False)
class ClassifierParameters(SharedParameters):
    class_weight: Mapping[Any, float] | Literal["balanced"] | None = parameter(
        None,
        Values('dict or "balanced"', _class_weights),
        'Multiplies the weight of each class\'s rows. "balanced" gives all classes the same total.',
    )
    pos_label: Any = _pos_label()
    penalty_factor: Mapping[Any, float] | None = _penalty_factor()


@dataclass(kw_only=True, eq=False, repr=False)
class LogisticCVParameters(ClassifierParameters):
    Cs: int | Sequence[float] = parameter(
        10,
        Values("int or list of float", _inverse_strengths),
        "The values of ``C`` to try, or how many to spread from 1e-4 to 1e4 on a log scale.",
    )
    l1_ratios: Sequence[float] | None = parameter(
        None,
        _or_warn(optional(Values("list of float", _shares)), None),
        "The values of ``l1_ratio`` to try.",
    )
    cv: Any = parameter(
        None,
        Values("int, splitter or list of (train, test) positions"),
        "The number of folds, 5 by default. Rows in memory are split as by ``StratifiedKFold``; "
        "lazy rows are dealt at random, and clusters whole. ``parerm.ForwardSplit`` validates on "
        "later rows. Rows in memory take any splitter, whose groups are the clusters.",
    )
    scoring: Any = parameter(
        None,
        _or_warn(Values("str or scorer"), None),
        'Accuracy by default. Any scorer of scikit-learn\'s, such as "neg_log_loss" or "roc_auc".',
    )
    refit: bool = parameter(
        True, only(True, "a mean of the folds' fits minimises nothing."), "False is refused."
    )
    use_legacy_attributes: bool = parameter(
        True,
        _or_warn(BOOL, True),
        "As in scikit-learn: False makes ``C_`` a number and ``scores_`` an array.",
    )


@dataclass(eq=False, repr=False)
class LogisticParameters(ClassifierParameters):
    C: float = parameter(
        1.0,
        Values("float", partial(number, above=0.0, infinite=True)),
        "Multiplies the sum of the weighted losses, beside the penalty. ``np.inf`` means none.",
    )
    _: KW_ONLY
    l1_ratio: float | None = parameter(0.0, optional(Values("float", _share)), _ELASTIC_NET)


@dataclass(eq=False, repr=False)
class SVCParameters(ClassifierParameters):
    penalty: str = parameter("l2", one_of("l2", "l1"), "``sum(coef**2) / 2``, or ``sum(|coef|)``.")
    loss: str = parameter(
        "squared_hinge", one_of("squared_hinge", "hinge"), "The hinge is minimised exactly."
    )
    _: KW_ONLY
    C: float = parameter(
        1.0,
        Values("float", partial(number, above=0.0, infinite=True)),
        "Multiplies the sum of the weighted losses, beside the penalty.",
    )


@dataclass(eq=False, repr=False)
class RidgeParameters(SharedParameters):
    alpha: float = parameter(
        1.0,
        NOT_NEGATIVE,
        "Multiplies ``|coef|**2``, beside the sum of the weighted squared errors.",
    )
    _: KW_ONLY
    penalty_factor: Mapping[Any, float] | None = _penalty_factor()


@dataclass(eq=False, repr=False)
class LassoParameters(SharedParameters):
    alpha: float = parameter(
        1.0, NOT_NEGATIVE, "Multiplies the penalty, beside half the weighted mean squared error."
    )
    _: KW_ONLY
    penalty_factor: Mapping[Any, float] | None = _penalty_factor()


@dataclass(kw_only=True, eq=False, repr=False)
class ElasticNetParameters(LassoParameters):
    l1_ratio: float = parameter(0.5, Values("float", _share), _ELASTIC_NET)


@dataclass(kw_only=True, eq=False, repr=False)
class QuantileParameters(SharedParameters):
    quantile: float = parameter(0.5, POSITIVE, "The quantile to predict, between 0 and 1.")
    alpha: float = parameter(
        1.0, NOT_NEGATIVE, "Multiplies ``sum(|coef|)``, beside the weighted mean of the check loss."
    )
    penalty_factor: Mapping[Any, float] | None = _penalty_factor()
    solver: str = _solver("highs", "highs-ds", "highs-ipm", "interior-point", "revised simplex")
    solver_options: Mapping[str, Any] | None = parameter(None, Values("dict"), NO_EFFECT)
