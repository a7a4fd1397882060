"""Random streams."""

import zlib

import numpy as np


def stream(seed: int, purpose: str, position: int = 0) -> np.random.Generator:
    """A generator of its own for each purpose and position.

    It never repeats ``default_rng(seed)``: simulated data often comes from that very stream,
    and a sample drawn with the same numbers would depend on the target.
    """
    key = (zlib.crc32(f"parerm {purpose}".encode()), position)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
