"""How much memory cached rows may take."""

from collections.abc import Sequence

# Dask's workers spill at 60% of their limit, and reading and sweeping need memory too.
CACHE_SHARE = 0.4
_ALWAYS_FITS = 100e6


def machine_memory() -> int:
    """This machine's memory, or its container's limit if that is lower."""
    from distributed.system import MEMORY_LIMIT

    return int(MEMORY_LIMIT)


def fits_on_machine(n_bytes: float) -> bool:
    # Asking takes an import that lasts longer than a small fit.
    return n_bytes <= _ALWAYS_FITS or n_bytes <= CACHE_SHARE * machine_memory()


def fits_on_workers(n_bytes: float, limits: Sequence[int | None]) -> bool:
    """Workers without a limit are taken to share a machine like this one."""
    total = sum(limit or machine_memory() / len(limits) for limit in limits)
    return n_bytes <= CACHE_SHARE * total


def projected(sizes: Sequence[int], n_pieces: int) -> float:
    """The size of all pieces, from those of the first few."""
    return sum(sizes) * n_pieces / max(len(sizes), 1)
