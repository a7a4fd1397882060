"""The loss of one row, as a function of its target and its linear predictor."""

from parerm.losses._base import Loss
from parerm.losses._classes import Binomial, CLogLog, Multinomial, Probit, SquaredHinge
from parerm.losses._continuous import Gamma, Gaussian, Huber, Tweedie
from parerm.losses._counts import NegativeBinomial, Poisson
from parerm.losses._kinked import Hinge, Quantile
from parerm.losses._ordinal import OrderedLogit, OrderedProbit

__all__ = [
    "Binomial",
    "CLogLog",
    "Gamma",
    "Gaussian",
    "Hinge",
    "Huber",
    "Loss",
    "Multinomial",
    "NegativeBinomial",
    "OrderedLogit",
    "OrderedProbit",
    "Poisson",
    "Probit",
    "Quantile",
    "SquaredHinge",
    "Tweedie",
]

# What family=, link=, their flags and model files can name. A family's usual link comes first.
_BUILT_IN = (
    Gaussian,
    Binomial,
    Probit,
    CLogLog,
    Multinomial,
    OrderedLogit,
    OrderedProbit,
    Poisson,
    NegativeBinomial,
    Gamma,
    Tweedie,
    Huber,
    Quantile,
    Hinge,
    SquaredHinge,
)
