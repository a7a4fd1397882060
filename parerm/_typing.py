"""Type aliases shared by every layer."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Rows: TypeAlias = slice | NDArray[Any]
