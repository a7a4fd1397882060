"""The loss of one row, as a function of its target and its linear predictor."""

from parerm.losses._base import Loss
from parerm.losses._binomial import Binomial
from parerm.losses._gaussian import Gaussian

__all__ = ["Binomial", "Gaussian", "Loss"]
