"""The classes of a target that holds labels."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from parerm._columns import is_numeral, level_name, lookalikes, sort_levels
from parerm._data.census import MOST_CLASSES
from parerm._text import listed, quoted
from parerm._warnings import warn

# What a model accepts: any number of labels, or else two labels or proportions.
Accepts: TypeAlias = Literal["labels", "two labels"]


def decide_classes(
    values: Sequence[Any], description: str, accepts: Accepts, positive: Any
) -> tuple[Any, ...] | None:
    """The classes in the order of their codes, or None for proportions."""
    classes = sort_levels(values)
    names = [level_name(label) for label in classes]
    count = f"over {MOST_CLASSES:,}" if len(classes) > MOST_CLASSES else f"{len(classes):,}"
    if any(isinstance(label, float) and not label.is_integer() for label in classes):
        if accepts == "labels":
            raise ValueError(
                f"Unknown label type: continuous. {description} has fractions, {listed(names)}, "
                "where classes are needed."
            )
        _check_proportions(classes, description, positive)
        return None
    if len(classes) == 1:
        raise ValueError(
            f"{description} has one class only, {listed(names)}, and at least two are needed."
        )
    similar = lookalikes(names)
    if len(classes) > 2 and accepts == "two labels":
        hint = f" Of these, {listed(similar)} differ only in case or spaces." if similar else ""
        raise ValueError(
            f"A binomial model needs two classes, but {description} has {count}: {listed(names)}."
            f'{hint} For more classes, use the family "multinomial".'
        )
    if len(classes) > MOST_CLASSES:
        raise ValueError(f"{description} has {count} different labels, which is too many classes.")
    if similar:
        warn(f"The classes {listed(similar)} of {description} differ only in case or spaces.")
    if positive is not None and len(classes) > 2:
        raise ValueError(
            f"pos_label (--positive) chooses one of two classes, but {description} has {count}: "
            f"{listed(names)}. Leave it out."
        )
    if positive is not None:
        classes.append(classes.pop(_position_of(positive, classes, description)))
    return tuple(classes)


def _check_proportions(values: Sequence[Any], description: str, positive: Any) -> None:
    outside = [v for v in values if not (isinstance(v, int | float) and 0 <= v <= 1)]
    if outside:
        raise ValueError(
            f"A binomial model needs two classes, or proportions from 0 to 1, but {description} "
            f"has {listed(map(level_name, outside))}."
        )
    if positive is not None:
        raise ValueError(
            f"pos_label (--positive) names a class, but {description} holds proportions."
        )


def _position_of(given: Any, classes: Sequence[Any], description: str) -> int:
    if given in classes:
        return classes.index(given)
    positive = level_name(given)
    for position, label in enumerate(classes):
        if isinstance(label, bool):
            words = ("true", "t", "yes", "y", "1") if label else ("false", "f", "no", "n", "0")
            matches = positive.lower() in words
        elif isinstance(label, int | float):
            matches = is_numeral(positive) and float(positive) == label
        else:
            matches = positive == str(label)
        if matches:
            return position
    raise ValueError(
        f"The positive class {quoted(positive)} is not among the labels of {description}: "
        f"{listed(map(level_name, classes))}. Give one of them as pos_label (--positive)."
    )
