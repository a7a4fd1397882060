"""NumPy and SciPy, imported on first use.

``parerm --help`` reads the declarations of the losses, covariances and parameters. Their modules
take these names from here, because importing the libraries would make it several times slower.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["Array", "np", "special"]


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

    from parerm._typing import Array
else:
    np, special = _LazyModule("numpy"), _LazyModule("scipy.special")
    Array = Any
