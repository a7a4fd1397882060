"""What the estimators that predict a mean have in common. None of it needs scikit-learn."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from parerm._estimators.base import ShardedEstimator
from parerm._estimators.declaration import declared
from parerm._estimators.parameters import FamilyParameters, GLMParameters, choose_loss
from parerm._fitting.settings import Strength
from parerm._results.fitted import Fitted
from parerm.losses import Loss


class Regressor(ShardedEstimator):
    def predict(self, X: Any, *, offset: Any = None, exposure: Any = None) -> Any:
        """The predicted mean of each row, of shape (n_rows,): a Dask array if X is lazy.

        A multinomial or ordinal model gives each class's probability, of shape (n_rows, n_classes).
        A table's columns are found by name. An offset or exposure column that the fit was given by
        name is used again; any other must be passed.
        """
        return self._predictor.apply(X, offset, self._model.loss.mean, exposure)

    def score(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
    ) -> float:
        """The coefficient of determination, R squared."""
        from parerm._postfit.scores import score

        return score(self._predictor, X, y, sample_weight, offset, exposure).r_squared


class FamilyModel(FamilyParameters, Regressor):
    _is_namesake = False

    def _objective(self, checked: Mapping[str, Any]) -> tuple[Loss, Strength]:
        strength = Strength(checked.get("alpha", 1.0), on_sum=False, l1_ratio=checked["l1_ratio"])
        return choose_loss(self.family, self.link), strength

    def _set_fitted(self, fitted: Fitted, n_iter: int) -> Self:
        self.family_ = fitted.loss
        return super()._set_fitted(fitted, n_iter)

    def score(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
    ) -> float:
        """The share of deviance explained, against an intercept and the offset on these rows."""
        from parerm._postfit.scores import score

        return score(self._predictor, X, y, sample_weight, offset, exposure).deviance_explained


@dataclass(eq=False, repr=False)
class GLM(GLMParameters, FamilyModel):
    """The commands' own ``parerm.GLM``, as which it is saved.

    To import scikit-learn's base classes would take longer than all else in a small fit.
    """

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in declared(type(self))}

    def set_params(self, **parameters: Any) -> Self:
        vars(self).update(parameters)
        return self
