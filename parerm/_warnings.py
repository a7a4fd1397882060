"""The warnings that a fit can raise."""

import inspect
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# A warning's message and category.
Note = tuple[str, type[Warning]]

_notes: ContextVar[list[Note] | None] = ContextVar("notes", default=None)


class AveragingWarning(UserWarning):
    """The average of the shards' fits lies over 0.5 standard errors from the pooled fit."""


class CollinearityWarning(UserWarning):
    """Some terms are linear combinations of earlier ones, and were dropped."""


class SeparationWarning(UserWarning):
    """Some terms predict their rows perfectly, and have no finite estimate."""


class StandardErrorWarning(UserWarning):
    """Some standard errors rest on too few rows or clusters, or ignore the clusters."""


class PredictionWarning(UserWarning):
    """Some predictions depend on aliased or separated terms, so the fit does not determine them."""


@contextmanager
def silence() -> Iterator[list[Note]]:
    """Only list this thread's warnings. ``warnings.catch_warnings`` would take every thread's."""
    notes: list[Note] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Raise a warning that points at the user's own line of code."""
    if (notes := _notes.get()) is not None:
        notes.append((message, category))
        return
    package = os.path.dirname(__file__) + os.sep
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
