"""Libraries that are imported on first use.

``parerm --help`` reads the declarations of the losses, covariances and parameters, whose modules
take NumPy and SciPy from here. A small ``parerm fit`` needs none of the others.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = [
    "Array",
    "np",
    "sklearn_base",
    "sklearn_datasets",
    "sklearn_exceptions",
    "special",
]


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        vars(self)[attribute] = value = getattr(import_module(self._name), attribute)
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, (self._name,)


if TYPE_CHECKING:
    import numpy as np
    from scipy import special
    from sklearn import base as sklearn_base
    from sklearn import datasets as sklearn_datasets
    from sklearn import exceptions as sklearn_exceptions

    from parerm._typing import Array
else:
    np, special = _LazyModule("numpy"), _LazyModule("scipy.special")
    sklearn_base = _LazyModule("sklearn.base")
    sklearn_datasets = _LazyModule("sklearn.datasets")
    sklearn_exceptions = _LazyModule("sklearn.exceptions")
    Array = Any
