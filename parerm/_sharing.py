"""Work on the same rows that is done once for several targets' fits.

Within ``sharing``, a result is remembered if it is made of shared arrays: those that the scope was
given, and those of earlier results. None of these is ever written to, and the scope keeps them
alive, so an array is known by where it lies. Anything else, such as scratch memory or one target's
own rows, is worked on as usual.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from greenlet import getcurrent, greenlet
from scipy import sparse

from parerm._typing import Array

T = TypeVar("T")
R = TypeVar("R")

# Each step that waits holds its own target, twice.
_MOST_AT_A_MEETING = 12


class _Scope:
    def __init__(self) -> None:
        self.owners: dict[int, Array] = {}
        self.results: dict[Hashable, Any] = {}
        self.home: Any = None  # the greenlet that serves meetings, if there is one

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
    if (key := _key(purpose, inputs)) not in scope.results:
        scope.share(result := make())
        scope.results[key] = result
    return cast(T, scope.results[key])


def _key(purpose: Hashable, inputs: Any) -> Hashable:
    def of_each(item: Any) -> Hashable:
        return tuple((a.ctypes.data, a.shape, a.strides, a.dtype) for a in arrays_in(item))

    return purpose, *map(of_each, inputs if isinstance(inputs, tuple) else [inputs])


class _Meeting(NamedTuple):
    key: Hashable
    request: Any
    serve: Callable[[Sequence[Any]], Sequence[Any]]


def together(
    purpose: Hashable, inputs: Any, request: R, serve: Callable[[Sequence[R]], Sequence[T | None]]
) -> T | None:
    """This request's answer, once other steps have come with the same purpose and inputs.

    ``serve`` answers them all at once. None if there can be no others.
    """
    if (scope := _scope.get()) is None or scope.home is None or not is_shared(inputs):
        return None
    return cast(T, scope.home.switch(_Meeting(_key(purpose, inputs), request, serve)))


def run_steps(
    steps: Sequence[Callable[[], None]], is_ready: Callable[[int], bool], *given: Any
) -> None:
    """Run each step once it is ready, in a scope in which they can meet. ``given`` is shared."""
    pending, meetings = list(range(len(steps))), dict[Any, _Meeting]()

    def resume(run: Any, *reply: Any) -> None:
        if isinstance(meeting := run.switch(*reply), _Meeting):
            meetings[run] = meeting

    with sharing(*given):
        cast(_Scope, _scope.get()).home = getcurrent()
        try:
            while pending or meetings:
                for k in pending.copy():
                    if len(meetings) < _MOST_AT_A_MEETING and is_ready(k):
                        pending.remove(k)
                        run = greenlet(steps[k])
                        run.gr_context = copy_context()
                        resume(run)
                for first in list(meetings.values())[:1]:
                    alike = {
                        run: own.request for run, own in meetings.items() if own.key == first.key
                    }
                    for run, answer in zip(alike, first.serve(list(alike.values())), strict=True):
                        del meetings[run]
                        resume(run, answer)
        finally:
            # A suspended greenlet is never collected, and would hold on to the rows.
            for run in meetings:
                run.throw()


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
