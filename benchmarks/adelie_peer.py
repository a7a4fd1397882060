"""adelie's lasso path. It needs an older NumPy, so it runs in an environment of its own.

``time_path`` runs this file there, by the Python that ADELIE_PYTHON names.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

_TOLS = (1e-7, 1e-8, 1e-9, 1e-10, 1e-11, 1e-12)


def time_path(X: Any, y: Any, alphas: Any, limit: float) -> Iterator[tuple[str, float, Any]]:
    """The setting, the seconds of the fit alone and its path, from loose to tight."""
    if not (python := os.environ.get("ADELIE_PYTHON")):
        return
    with tempfile.TemporaryDirectory() as name:
        given, found = Path(name, "given.npz"), Path(name, "found.npz")
        np.savez(given, X=np.asfortranarray(X, np.float64), y=y, alphas=alphas)
        for tol in _TOLS:
            try:
                command = [python, __file__, given, found, str(tol)]
                subprocess.run(command, check=True, timeout=limit + 20)
            except subprocess.TimeoutExpired:
                return
            with np.load(found) as result:
                yield f"tol={tol:g}", float(result["seconds"]), result["path"]


def main(given: str, found: str, tol: str) -> None:
    import adelie

    with np.load(given) as arrays:
        X, y, alphas = arrays["X"], arrays["y"].astype(np.float64), arrays["alphas"]
    options = {"tol": float(tol), "irls_tol": float(tol), "n_threads": os.cpu_count()}
    started = time.perf_counter()
    state = adelie.grpnet(
        X, adelie.glm.binomial(y), lmda_path=alphas, early_exit=False, progress_bar=False, **options
    )
    seconds = time.perf_counter() - started
    np.savez(
        found, seconds=seconds, path=np.column_stack([state.intercepts, state.betas.toarray()])
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
