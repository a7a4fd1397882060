"""The loss of one row, as a function of its target and its linear predictor."""

from parerm.losses._base import Loss
from parerm.losses._binomial import Binomial, CLogLog, Probit
from parerm.losses._counts import NegativeBinomial, Poisson
from parerm.losses._multinomial import Multinomial
from parerm.losses._positive import Gamma, Tweedie
from parerm.losses._real import Gaussian, Huber

__all__ = [
    "Binomial",
    "CLogLog",
    "Gamma",
    "Gaussian",
    "Huber",
    "Loss",
    "Multinomial",
    "NegativeBinomial",
    "Poisson",
    "Probit",
    "Tweedie",
]

# What family=, link=, their flags and model files can name. A family's usual link comes first.
_BUILT_IN = (
    Gaussian,
    Binomial,
    Probit,
    CLogLog,
    Multinomial,
    Poisson,
    NegativeBinomial,
    Gamma,
    Tweedie,
    Huber,
)
