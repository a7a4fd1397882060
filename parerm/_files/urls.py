"""URLs without their secrets, for names, notes and errors."""

import re

_QUERY = re.compile(r"""(https?://[^\s?"']*)\?[^\s"']*""", re.IGNORECASE)
_PASSWORD = re.compile(r"(://)[^\s/:@]*:[^\s/]*@")


def is_web(path: str) -> bool:
    return path.lower().startswith(("http://", "https://"))


def unsigned(text: object) -> str:
    """The text with no query, which may be a signature, and no password in any of its URLs."""
    return _PASSWORD.sub(r"\1", _QUERY.sub(r"\1", str(text)))


def cause(error: BaseException, path: str) -> BaseException | None:
    """The error to chain to another, unless its traceback could show the path's secret."""
    return error if unsigned(path) == path else None
