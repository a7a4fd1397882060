"""Work on the same rows that is done once for several targets' fits.

Within ``sharing``, a result is remembered if it is made of shared arrays: those that the scope was
given, and those of earlier results. None of these is ever written to, and the scope keeps them
alive, so an array is known by where it lies. Anything else, such as scratch memory or one target's
own rows, is worked on as usual.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar, cast

import numpy as np
from scipy import sparse

from parerm._typing import Array

T = TypeVar("T")


class _Scope:
    def __init__(self) -> None:
        self.owners: dict[int, Array] = {}
        self.results: dict[Hashable, Any] = {}

    def share(self, item: Any) -> None:
        self.owners |= {id(owner): owner for owner in map(_owner, arrays_in(item))}


_scope: ContextVar[_Scope | None] = ContextVar("sharing", default=None)


@contextmanager
def sharing(*given: Any) -> Iterator[None]:
    scope = _Scope()
    scope.share(given)
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def is_sharing() -> bool:
    return _scope.get() is not None


def is_shared(inputs: Any) -> bool:
    scope = _scope.get()
    return scope is not None and all(id(_owner(a)) in scope.owners for a in arrays_in(inputs))


def once(purpose: Hashable, inputs: Any, make: Callable[[], T]) -> T:
    """``make()``, which must depend on nothing but its purpose and the arrays in ``inputs``."""
    if (scope := _scope.get()) is None or not is_shared(inputs):
        return make()
    key = purpose, *((a.ctypes.data, a.shape, a.strides, a.dtype) for a in arrays_in(inputs))
    if key not in scope.results:
        scope.share(result := make())
        scope.results[key] = result
    return cast(T, scope.results[key])


def arrays_in(item: Any) -> Iterator[Array]:
    """At any depth. A long list of labels is not searched."""
    if isinstance(item, np.ndarray):
        yield item
    elif isinstance(item, sparse.csr_array):
        yield from (item.data, item.indices, item.indptr)
    elif isinstance(item, dict):
        yield from arrays_in(tuple(item.values()))
    elif is_dataclass(item):
        yield from arrays_in(tuple(getattr(item, field.name) for field in fields(item)))
    elif isinstance(item, tuple | list) and not (len(item) > 100 and np.isscalar(item[-1])):
        for part in item:
            yield from arrays_in(part)


def _owner(array: Array) -> Array:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array
