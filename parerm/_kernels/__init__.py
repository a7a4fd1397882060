"""Loops in C, built with the package. Each module is None where there was no compiler."""

import importlib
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
