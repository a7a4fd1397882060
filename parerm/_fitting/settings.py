"""An estimator's parameters, checked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from parerm._data.penalty_names import Bounds
from parerm._formula.algebra import Formula
from parerm._results.fitted import Fitted
from parerm._warnings import warn
from parerm.losses import Huber, Loss
from parerm.losses._continuous import has_auto_delta, with_delta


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
    """A field with the name of a parameter gets its checked value."""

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
    keeps_missing: bool = False
    min_frequency: int | None = None
    checkpoint: str | None = None
    class_weight: Any = None
    penalty_factor: Mapping[str, float] = field(default_factory=dict)
    bounds: Bounds = field(default_factory=Bounds)
    pos_label: Any = None
    class_order: tuple[Any, ...] = ()
    use_t: Any = "auto"
    bias_correction: str | None = "auto"
    errors_for: tuple[str, ...] = ()
    absorb: tuple[str | tuple[str, ...], ...] = ()  # as written, or a formula's columns
    many_classes: Loss | None = None  # the loss to use if the target has over two
    multi_class: str = "auto"
    varies_alpha: bool = False  # then the strength's value only says that there is a penalty
    is_path: bool = False  # whether each alpha's fit is wanted, and not the best alone
    earlier: Fitted | None = None  # the model from which to start
    keeps_sums: bool = False  # whether rows will be added, even if there is no covariance
    is_theorem: bool = False  # whether "auto" is the plain sandwich, which the theorems are about
    may_polish: bool = True  # whether refine may go on past tol on a small problem

    @property
    def averages(self) -> bool:
        """Whether the method is a mean of the shards' own fits."""
        return self.method in ("average", "debiased")

    @property
    def has_lasso(self) -> bool:
        return self.strength.value * self.strength.l1_ratio > 0

    def with_delta_of(self, fitted: Loss) -> Settings:
        """With Huber's "auto" held at the delta that an earlier fit has estimated."""
        if not (has_auto_delta(self.loss) and isinstance(fitted, Huber)):
            return self
        return replace(self, loss=with_delta(self.loss, fitted.delta))

    def loss_for(self, classes: Sequence[Any] | None) -> Loss:
        return (self.many_classes or self.loss) if len(classes or ()) > 2 else self.loss

    @classmethod
    def of(cls, loss: Loss, strength: Strength, checked: Mapping[str, Any]) -> Settings:
        method = checked["method"]
        if checked["admm_rho"] is not None and method != "admm":
            raise ValueError(f'admm_rho needs method="admm", but the method is "{method}".')
        if strength.l1_ratio and not strength.value:
            warn("l1_ratio has no effect, because there is no penalty. Set its strength too.")
        values = {f.name: checked[f.name] for f in fields(cls) if f.name in checked}
        values.pop("loss", None)  # LinearSVC's is a name
        if not strength.value and values.pop("penalty_factor", None):
            warn("penalty_factor has no effect, because there is no penalty. Set its strength too.")
        if values["formula"] is not None:
            values["formula"] = formula = Formula.parse(values["formula"])
            values["fit_intercept"] &= formula.has_intercept
            if formula.absorbed and values["absorb"]:
                raise ValueError("Name the absorbed factors after | or in absorb=, not in both.")
            values["absorb"] = values["absorb"] or formula.absorbed
        # Absorbed factors span a constant, so the other factors drop their baselines as usual.
        values["fit_intercept"] |= bool(values["absorb"])
        return cls(
            loss,
            strength,
            bounds=Bounds(
                checked["lower_bounds"], checked["upper_bounds"], checked.get("positive", False)
            ),
            seed=checked["random_state"],
            drop_missing=checked["missing"] != "raise",
            keeps_missing=checked["missing"] == "indicator",
            is_frequency=checked["weight_type"] == "frequency",
            **values,
        )
