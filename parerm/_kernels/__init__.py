"""Loops in C, built with the package. Each module is None where there was no compiler."""

import importlib
import os
from typing import Any

try:
    loops: Any = importlib.import_module("parerm._kernels._loops")
except ImportError:
    loops = None

try:
    levels: Any = importlib.import_module("parerm._kernels._levels")
except ImportError:
    levels = None

LOSS_CODES = {"gaussian": 0, "binomial": 1, "poisson": 2}


def allows_compiled() -> bool:
    """Whether the environment variable PARERM_BACKEND lets a fit use these loops."""
    name = os.environ.get("PARERM_BACKEND") or "auto"
    if name.lower() not in ("auto", "numpy"):
        raise ValueError(
            'The environment variable PARERM_BACKEND must be "auto" or "numpy", but it is '
            f"{name!r}."
        )
    return name.lower() == "auto"
