"""Families and links by name."""

from __future__ import annotations

from collections.abc import Callable

from parerm._estimators.settings import choice
from parerm.losses import Binomial, Gaussian, Loss

# The first link of each family is its default.
FAMILIES: dict[str, dict[str, Callable[[], Loss]]] = {
    "gaussian": {"identity": Gaussian},
    "binomial": {"logit": Binomial},
}


def choose_loss(family: str | Loss, link: str | None) -> Loss:
    if isinstance(family, Loss):
        if link is not None:
            raise ValueError("link goes with a family's name. A Loss carries its own link.")
        return family
    links = FAMILIES[choice("family", family, list(FAMILIES))]
    if link is None:
        return next(iter(links.values()))()
    return links[choice(f"The link of the {family} family", link, list(links))]()
