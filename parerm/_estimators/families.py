"""Families and links by name."""

from collections.abc import Callable

from parerm._checks import choice
from parerm.losses import _BUILT_IN, Loss
from parerm.losses._family import family_of

FAMILIES: dict[str, dict[str, Callable[..., Loss]]] = {}
for _kind in _BUILT_IN:
    FAMILIES.setdefault(family_of(_kind()).name, {})[family_of(_kind()).link_name] = _kind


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
