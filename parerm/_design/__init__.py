"""A block of rows as three operations: X v, X' r and X' diag(w) X."""

from parerm._design.basis import Basis
from parerm._design.matrix import Design
from parerm._design.parts import (
    MOST_GRAM_COLUMNS,
    Codes,
    Compiled,
    Dense,
    Part,
    Sparse,
    as_doubles,
    is_run,
    padded_probes,
)

__all__ = [
    "MOST_GRAM_COLUMNS",
    "Basis",
    "Codes",
    "Compiled",
    "Dense",
    "Design",
    "Part",
    "Sparse",
    "as_doubles",
    "is_run",
    "padded_probes",
]
