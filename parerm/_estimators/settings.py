"""An estimator's parameters, checked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parerm._checks import choice, number, whole_number
from parerm._formula.algebra import Formula
from parerm._warnings import warn
from parerm.losses import Loss

METHODS = ("refine", "average", "admm")
COV_TYPES = ("auto", "HC0", "HC1", "HC2", "HC3", "cluster", "model", None)


@dataclass(frozen=True)
class Strength:
    """A penalty's strength, on the scale of the mean loss or of the summed loss."""

    value: float
    on_sum: bool
    l1_ratio: float = 0.0

    def alpha(self, total_weight: float) -> float:
        return self.value / total_weight if self.on_sum else self.value


@dataclass(frozen=True)
class Settings:
    loss: Loss
    strength: Strength
    method: str
    n_shards: int | None
    shuffle: Any
    tol: float
    max_iter: int
    cov_type: str | None
    fit_intercept: bool
    seed: int
    progress: bool
    cache: Any
    drop_missing: bool
    categorical: tuple[Any, ...]
    reference: Mapping[Any, Any]
    drop_first: Any
    formula: Formula | None
    admm_rho: float | None
    is_frequency: bool
    class_weight: Any = None
    many_classes: Loss | None = None  # the loss to use if the target has over two
    varies_alpha: bool = False  # then the strength's value only says that there is a penalty
    may_polish: bool = True  # whether refine may go on past tol on a small problem

    @property
    def has_lasso(self) -> bool:
        return self.strength.value * self.strength.l1_ratio > 0

    def loss_for(self, classes: Sequence[Any] | None) -> Loss:
        return (self.many_classes or self.loss) if len(classes or ()) > 2 else self.loss

    @classmethod
    def checked(cls, loss: Loss, strength: Strength, given: Mapping[str, Any]) -> Settings:
        def option(name: str, *choices: Any) -> Any:
            return choice(name, given[name], choices)

        option("handle_unknown", "error", "baseline")  # only predictions use it
        n_shards = given["n_shards"]
        formula = None if given["formula"] is None else Formula.parse(given["formula"])
        has_intercept = formula is None or formula.has_intercept
        return cls(
            loss,
            strength,
            method=option("method", *METHODS),
            n_shards=None if n_shards is None else whole_number("n_shards", n_shards, 1),
            shuffle=option("shuffle", "auto", True, False),
            admm_rho=_admm_rho(given["admm_rho"], given["method"]),
            is_frequency=option("weight_type", "sampling", "frequency") == "frequency",
            tol=number("tol", given["tol"], above=0.0),
            max_iter=whole_number("max_iter", given["max_iter"], 1),
            cov_type=option("cov_type", *COV_TYPES),
            fit_intercept=option("fit_intercept", True, False) and has_intercept,
            seed=seed_from(given["random_state"]),
            progress=option("progress", True, False),
            cache=option("cache", "auto", True, False),
            drop_missing=option("missing", "raise", "drop") == "drop",
            categorical=_columns(given["categorical"]),
            reference=_reference(given["reference"]),
            drop_first=option("drop_first", "auto", True, False),
            formula=formula,
        )


def seed_from(random_state: Any) -> int:
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return whole_number("random_state", random_state, 0)


def penalty_strength(value: float, on_sum: bool, l1_ratio: Any) -> Strength:
    ratio = number("l1_ratio", l1_ratio)
    if ratio > 1:
        raise ValueError(f"l1_ratio must lie between 0 and 1, but it is {l1_ratio}.")
    if ratio and not value:
        warn("l1_ratio has no effect, because there is no penalty. Set its strength too.")
    return Strength(value, on_sum, ratio)


def _admm_rho(rho: Any, method: str) -> float | None:
    if isinstance(rho, str):
        choice("admm_rho, if it is no number,", rho, ("auto",))
        return None
    if method != "admm":
        raise ValueError(f'admm_rho needs method="admm", but the method is "{method}".')
    return number("admm_rho", rho, above=0.0)


def _columns(categorical: Any) -> tuple[Any, ...]:
    if categorical is None:
        return ()
    if isinstance(categorical, str):
        return (categorical,)
    if not isinstance(categorical, Iterable):
        raise TypeError(f"categorical must be a list of columns, but it is {categorical!r}.")
    return tuple(categorical)


def _reference(reference: Any) -> Mapping[Any, Any]:
    if reference is not None and not isinstance(reference, Mapping):
        raise TypeError(f'reference must be a dict like {{"column": "level"}}, not {reference!r}.')
    return dict(reference or {})
