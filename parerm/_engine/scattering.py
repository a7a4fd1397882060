"""Send values to the workers, so that none stays there if the sending is cut short."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_MOST_AT_ONCE = 16


def scatter(client: Any, values: Sequence[Any]) -> list[Any]:
    """Dask's futures of the values.

    Dask forgets what a call has already sent when it fails or is interrupted. So each value
    has a call of its own, in a thread that Ctrl-C does not reach.
    """
    pool, calls = ThreadPoolExecutor(_MOST_AT_ONCE, "parerm-scatter"), []
    try:
        for value in values:
            calls.append(pool.submit(client.scatter, [value], hash=False, timeout=1))
        return [call.result()[0] for call in calls]
    except BaseException:
        for call in calls:
            if not call.cancel():
                call.add_done_callback(_release)
        raise
    finally:
        pool.shutdown(wait=False)


def _release(call: Future[Any]) -> None:
    if call.exception() is None:
        call.result()[0].release()
