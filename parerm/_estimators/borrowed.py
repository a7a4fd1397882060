"""Parameters that only scikit-learn's scripts pass. Each is honoured, harmless or refused."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from parerm._checks import choice, whole_number
from parerm._estimators.declaration import BOOL, POSITIVE, Values, one_of, optional, parameter

NO_EFFECT = "As in scikit-learn. It cannot change the answer."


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
    positive: bool = parameter(
        False, only(False, "coefficients cannot be constrained."), "True is refused."
    )


@dataclass(kw_only=True, eq=False, repr=False)
class BorrowedByLinear(BorrowedByLeastSquares):
    n_jobs: int | None = _n_jobs()


@dataclass(kw_only=True, eq=False, repr=False)
class BorrowedByRidge(BorrowedByLeastSquares):
    solver: str = _solver("auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs")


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
