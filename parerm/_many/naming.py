"""The keys of many models, and warnings that name them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from parerm._cached import cached_property
from parerm._columns import level_name
from parerm._text import quoted
from parerm._warnings import Note, warn

# The numbers of a model's target and group.
Place = tuple[int, int]
_MOST_NAMED = 5
# Messages of one kind start alike, but for their numbers and names.
_FIRST_WORDS = 3


@dataclass(frozen=True)
class Keys:
    """What the models are called.

    Attributes
    ----------
    targets : None if the keys have no target, since there is only one
    by : the columns of the groups, each with whether it was given by name
    labels : of each group. Without ``by`` there is one, with no labels.
    """

    targets: Sequence[Any] | None
    by: Sequence[tuple[str, bool]]
    labels: Sequence[tuple[Any, ...]]

    @property
    def n_targets(self) -> int:
        return len(self.targets or [None])

    @cached_property
    def numbers(self) -> dict[tuple[str, ...], int]:
        return {tuple(map(level_name, labels)): k for k, labels in enumerate(self.labels)}

    @cached_property
    def _numbers_of_targets(self) -> dict[str, int]:
        return {level_name(target): k for k, target in enumerate(self.targets or ())}

    def key(self, place: Place) -> Any:
        labels = self.labels[place[1]]
        group = labels[0] if len(labels) == 1 else labels
        if self.targets is None:
            return group
        return (self.targets[place[0]], group) if self.by else self.targets[place[0]]

    def place(self, key: Any) -> Place | None:
        """By the names of its labels, however they are stored."""
        target: int | None = 0
        if self.targets is not None:
            if self.by and not (isinstance(key, tuple) and len(key) == 2):
                return None
            name, key = key if self.by else (key, ())
            target = self._numbers_of_targets.get(level_name(name))
        labels = key if len(self.by) != 1 and isinstance(key, tuple) else (key,)
        group = self.numbers.get(tuple(map(level_name, labels)))
        return None if target is None or group is None else (target, group)

    def name(self, place: Place) -> str:
        pairs = zip(self.by, self.labels[place[1]], strict=True)
        group = " and ".join(f"{by} {quoted(level_name(label))}" for (by, _), label in pairs)
        if self.targets is None:
            return group
        target = f"target {quoted(self.targets[place[0]])}"
        return f"{target} in {group}" if group else target

    def names(self, places: Sequence[Place]) -> str:
        rest = len(places) - _MOST_NAMED
        return ", ".join(map(self.name, places[:_MOST_NAMED])) + (
            f" and {rest:,} more" if rest > 0 else ""
        )

    def warn(self, notes: Iterable[tuple[Place, Note]]) -> None:
        """One warning of each kind, in the words of the first model that has it."""
        kinds: dict[Any, dict[Place, str]] = defaultdict(dict)
        for place, (message, category) in notes:
            words = re.findall("[a-z]{3,}", re.sub(r'"[^"]*"', "", message).lower())
            kind = category, *(word.removesuffix("s") for word in words[:_FIRST_WORDS])
            kinds[kind].setdefault(place, message)
        for (category, *_), messages in kinds.items():
            (first, message), *others = messages.items()
            likewise = f" Likewise for {self.names([place for place, _ in others])}."
            warn(f"For {self.name(first)}: {message}{likewise * bool(others)}", category)
