"""Paths and URLs as users give them, in a type that never prints their secrets."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

Location = str | os.PathLike[str]

# A colon that starts no port starts a password, which may hold an unescaped slash.
_LOGIN = re.compile(r"^(?:[^/?#\[:]*:(?![0-9]+(?:[/?#]|$))[^?]*@|[^/?#]*@)")
# One slash is what `pathlib` leaves of two.
_URL = re.compile(r"([a-zA-Z0-9]{2}:/+)(\S+)")
_PATH_QUERY = re.compile(r"""(?<= )(/\S*?)\?\S*""")
_QUERY = re.compile(r"""\?\S*?(?=['")\].,:;]{0,4}$)""")
_FILE_URL = re.compile(r"file://(?:localhost(?=/))?(.*)", re.IGNORECASE)
# These log the URL of a request that fails or is retried.
_LOGGERS = (
    "httpx",
    "huggingface_hub.utils._http",
    "huggingface_hub.file_download",
    "urllib3.connectionpool",
    "urllib3.connection",
    "urllib3.response",
)


@dataclass(frozen=True, init=False, repr=False)
class ParsedLocation(os.PathLike[str]):
    """Prints without user, password, query or fragment. Only `os.fspath` gives it whole."""

    _text: str

    def __init__(self, location: Location) -> None:
        object.__setattr__(self, "_text", os.fspath(location))

    def __fspath__(self) -> str:
        return self._text

    def __str__(self) -> str:
        if not self.is_url:
            return redacted(self._text)
        scheme, rest = self._text.split("://", 1)
        return f"{scheme}://{re.split('[?#]', _LOGIN.sub('', rest))[0]}".rstrip("/")

    def __repr__(self) -> str:
        return f"Place({str(self)!r})"

    @property
    def is_url(self) -> bool:
        return "://" in self._text and not _FILE_URL.match(self._text)


def local_path(location: Location) -> Path:
    text = os.fspath(location)
    return Path(os.path.expanduser(unquote(found[1]) if (found := _FILE_URL.match(text)) else text))


def redacted(text: str) -> str:
    """Text from anywhere, without the login or query of any URL in it."""
    return _URL.sub(lambda url: url[1] + _QUERY.sub("", _LOGIN.sub("", url[2])), text)


def redact_library_logs() -> None:
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_redact_record)


def _redact_record(record: logging.LogRecord) -> bool:
    # urllib3 logs a URL's path and query apart from its host.
    record.msg, record.args = _PATH_QUERY.sub(r"\1", redacted(record.getMessage())), None
    return True
