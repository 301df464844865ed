"""Paths and URLs as users give them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from olmo_hybrid.checkpoint.redaction import redacted, without_login

Location = str | os.PathLike[str]
"""A local path or a URL."""

_FILE_URL = re.compile(r"file://(?:localhost(?=/))?(.*)", re.IGNORECASE)


@dataclass(frozen=True, init=False, repr=False)
class ParsedLocation(os.PathLike[str]):
    """A location that is safe to print: `str` leaves out its login, query and fragment.

    Only `os.fspath` returns the full text.
    """

    _text: str

    def __init__(self, location: Location) -> None:
        object.__setattr__(self, "_text", os.fspath(location))

    def __fspath__(self) -> str:
        return self._text

    def __str__(self) -> str:
        if not self.is_url:
            return redacted(self._text)
        scheme, address = self._text.split("://", 1)
        host_and_path = re.split("[?#]", without_login(address))[0]
        return f"{scheme}://{host_and_path}".rstrip("/")

    def __repr__(self) -> str:
        return f"ParsedLocation({str(self)!r})"

    @property
    def is_url(self) -> bool:
        """Whether the location is remote. A `file://` URL counts as a local path."""
        return "://" in self._text and not _FILE_URL.match(self._text)


def local_path(location: Location) -> Path:
    """Return a path or a `file://` URL as a `Path`, with `~` expanded."""
    text = os.fspath(location)
    if file_url := _FILE_URL.match(text):
        text = unquote(file_url[1])
    return Path(os.path.expanduser(text))
