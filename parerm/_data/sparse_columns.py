"""What a fitted model remembers of LIBSVM files."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Numbering:
    """How LIBSVM files number their features. A later file may not show it by itself."""

    n_features: int
    zero_based: bool
