"""Paths and URLs as users give them, in a type that never prints their secrets."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from olmo_hybrid.checkpoint.redaction import _LOGIN, redacted

Location = str | os.PathLike[str]

_FILE_URL = re.compile(r"file://(?:localhost(?=/))?(.*)", re.IGNORECASE)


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
