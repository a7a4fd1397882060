"""A block of rows as three operations: X v, X' r and X' diag(w) X."""

from parerm._design.basis import Basis
from parerm._design.compiled import MOST_GRAM_COLUMNS, Compiled, as_doubles, padded_probes
from parerm._design.matrix import Design
from parerm._design.parts import Codes, Dense, Part, Sparse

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
    "padded_probes",
]
