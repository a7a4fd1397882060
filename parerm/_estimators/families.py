"""Families and links by name."""

from __future__ import annotations

from collections.abc import Callable

from parerm import losses
from parerm._checks import choice

# The first link of each family is its default.
FAMILIES: dict[str, dict[str, Callable[..., losses.Loss]]] = {
    "gaussian": {"identity": losses.Gaussian},
    "binomial": {"logit": losses.Binomial, "probit": losses.Probit},
    "multinomial": {"logit": losses.Multinomial},
    "poisson": {"log": losses.Poisson},
    "negative_binomial": {"log": losses.NegativeBinomial},
    "gamma": {"log": losses.Gamma},
    "tweedie": {"log": losses.Tweedie},
    "huber": {"identity": losses.Huber},
}


def choose_loss(family: str | losses.Loss, link: str | None) -> losses.Loss:
    if isinstance(family, losses.Loss):
        if link is not None:
            raise ValueError("link goes with a family's name. A Loss carries its own link.")
        return family
    if isinstance(family, type) and issubclass(family, losses.Loss):
        raise TypeError(f"family takes an instance of a loss: pass {family.__name__}().")
    if not isinstance(family, str):
        raise TypeError(f"family must be a name or a parerm.losses.Loss, but it is {family!r}.")
    links = FAMILIES[choice("family", family.replace("-", "_"), list(FAMILIES))]
    if link is None:
        return next(iter(links.values()))()
    return links[choice(f"The link of the {family} family", link, list(links))]()
