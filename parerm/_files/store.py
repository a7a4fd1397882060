"""Remote file systems: passing faults are retried, and errors give the cause and no secret."""

import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from http.client import responses
from typing import Any, TypeVar
from urllib.parse import unquote

import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem

from parerm._text import printable

T = TypeVar("T")

# Outside HTTP, a question mark is a wildcard unless a key follows it.
_QUERY = r"""(?i)(https?:/[^\s?"']*)\?{0}|(\w://[^\s?"']*)\?[\w-]+={0}"""
_LOGIN = re.compile(r"(?i)(https?://?)[^\s/]*@|(://)[^\s/:@]*:[^\s/]*@")
_SECRET_OPTION = re.compile(r"(?i)key|secret|token|pass|auth|credential|connection|header|cookie")
_SHORTEST_SECRET = 6

# Those from 520 on are what Cloudflare and the like say of a busy server behind them.
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524, 529)
_MOST_ATTEMPTS = 7
_BACK_OFF = tenacity.wait_exponential(0.1) + tenacity.wait_random(0, 0.1)
_MOST_WAIT_SECONDS = 60


class StoreError(OSError):
    """A store's fault, with what to do about it."""


class UnreachableError(OSError, ValueError):
    """A file that cannot be reached, whether the fault is the store's or the path's."""


def is_web(path: str) -> bool:
    return path.lower().startswith(("http://", "https://"))


def unsigned(path: str) -> str:
    """The path with no query, which may be a signature, and no password."""
    return _without_secrets(path, ".*")


def without_login(text: str) -> str:
    return _LOGIN.sub(r"\1\2", text)


def _without_secrets(text: str, query: str) -> str:
    return without_login(re.sub(_QUERY.format(query), r"\1\2", text))


def connect(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """The file system, and the path within it."""
    if not isinstance(options, Mapping):
        raise TypeError(f"storage_options must be a dict, not {type(options).__name__}.")
    if re.match(r"(?i)https?:/[^/]", url):
        raise StoreError("an address has two slashes, which Path makes one. Give it as a string.")
    secrets = (*_secrets_among(options), *re.findall(r"://[^/:@]*:([^/]+)@", url))
    filesystem, path = _guarded(partial(fsspec.url_to_fs, url, **options), secrets)
    if "blockcache" in type(filesystem).protocol:
        filesystem = filesystem.fs  # threads that share its sparse files can read zeros
    if isinstance(filesystem, LocalFileSystem):
        return filesystem, path
    return Store(filesystem, secrets, is_web(path)), path


def _secrets_among(options: Mapping[str, Any], is_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        is_own = is_secret or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets_among(value, is_own)
        elif is_own and isinstance(value, str):
            yield from (word for word in re.split(r"[\s;&]", value) if word != "Bearer")


class Store:
    """The methods of an fsspec file system, guarded."""

    def __init__(self, filesystem: Any, secrets: tuple[str, ...], is_web: bool) -> None:
        self.protocol, self._filesystem = filesystem.protocol, filesystem
        self._secrets, self._is_web = secrets, is_web

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self.call, getattr(self._filesystem, name))

    def call(self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        attempt: Callable[[], T] = partial(function, *arguments, **options)
        if self._is_web:  # the clients of S3, Azure and Google Cloud retry by themselves
            retrying = tenacity.Retrying(
                retry=tenacity.retry_if_exception(_is_passing),
                wait=_seconds_to_wait,
                stop=tenacity.stop_after_attempt(_MOST_ATTEMPTS),
                reraise=True,
            )
            attempt = partial(retrying, attempt)
        return _guarded(attempt, self._secrets)

    def open(self, path: str, **options: Any) -> io.BufferedIOBase:
        return _RemoteFile(self, self.call(self._open, path, **options))

    def _open(self, path: str, **options: Any) -> Any:
        try:
            file = self._filesystem.open(path, "rb", **options)
        except FileNotFoundError:
            # fsspec's caches take any fault of a web server for a missing file. This names it.
            self._filesystem.info(path)
            raise ConnectionError("the download failed") from None
        # They also keep a download that broke off, as if it were the whole file.
        is_download = self._is_web and isinstance(file, io.BufferedReader)
        if is_download and os.path.getsize(file.name) < self._filesystem.size(path):
            file.close()
            os.remove(file.name)
            raise ConnectionError("the download broke off")
        return file


class _RemoteFile(io.BufferedIOBase):
    """A read of fsspec's that fails leaves the position as it was, so it can be repeated."""

    def __init__(self, store: Store, file: Any) -> None:
        self._store, self._file = store, file

    def read(self, size: int | None = -1) -> bytes:
        return bytes(self._store.call(self._file.read, -1 if size is None else size))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._file.seek(offset, whence)
        return int(self._file.tell())

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()


def _guarded(function: Callable[[], T], secrets: tuple[str, ...]) -> T:
    try:
        return function()
    except MemoryError:
        raise
    except Exception as error:
        fault = _explained(_underlying(error), secrets)
    # Outside the handler, so that the original, with its address and headers, is not chained.
    raise fault


def _underlying(error: BaseException) -> Any:
    """fsspec reports whatever goes wrong in asking for a web page's size as a missing file."""
    cause = error.__cause__
    is_of_web = isinstance(error, FileNotFoundError) and is_web(str(error))
    return cause if cause is not None and is_of_web else error


def _is_passing(error: BaseException) -> bool:
    import aiohttp

    fault = _underlying(error)
    if isinstance(fault, aiohttp.ClientResponseError):
        return fault.status in _PASSING_STATUSES
    broken = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, ConnectionError)
    is_lasting = isinstance(fault, aiohttp.ClientSSLError)
    return isinstance(fault, (*broken, TimeoutError)) and not is_lasting


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    assert state.outcome is not None
    headers = getattr(_underlying(state.outcome.exception() or OSError()), "headers", None)
    asked = (headers or {}).get("Retry-After", "")
    return min(int(asked), _MOST_WAIT_SECONDS) if asked.isdecimal() else _BACK_OFF(state)


def _explained(error: Any, secrets: tuple[str, ...]) -> OSError:
    status = getattr(error, "status", None)
    if type(error).__name__ == "TooManyRedirects":
        reason = "the server redirects without end"
    elif status and isinstance(status, int):
        reason = f"the server answered {status} {responses.get(status, '')}".rstrip()
    else:
        reason = _without_secrets(str(error), r"\S*") or type(error).__name__
        for secret in (s for s in secrets if len(s) >= _SHORTEST_SECRET):
            reason = reason.replace(secret, "***").replace(unquote(secret), "***")
        reason = printable(" ".join(reason.split())[:300].rstrip("."))
    if status == 404 or isinstance(error, FileNotFoundError):
        return FileNotFoundError(reason)
    if status in (401, 403) or isinstance(error, PermissionError):
        return StoreError(
            f"access was refused ({reason}). Check the credentials, and that no signature or "
            "token has expired."
        )
    if "range requests" in reason:
        return StoreError("its server cannot send part of a file. Download it first.")
    if isinstance(error, ImportError):
        return StoreError(reason)
    return StoreError(f"{reason}. Check the address and the storage options, or try again later.")
