"""A folder of files that are read by byte range, and the local kind of it."""

import os
import re
import shutil
import sys
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext, suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal, UnavailableError, shorten
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path

TAIL_BYTES = 256
_TINY_READ_BYTES = 32 << 10


class Version(NamedTuple):
    """What tells a file from a later one of its name."""

    size: int
    mark: str | None
    """None where a server gives neither an ETag nor a date."""


class Folder(ABC):
    """Refuses a file that has changed since this object first read it.

    Printing a folder never shows credentials.
    """

    versions: dict[str, Version]
    """Of each file read so far."""

    piece_bytes = 4 << 20
    """How much one read takes: little enough for the CPU's cache, yet few hand-overs of the GIL."""

    @abstractmethod
    def workers(self, nbytes: int, pieces: int = 0) -> int:
        """How many reads should be under way at once, to get through `nbytes` in `pieces`."""

    @abstractmethod
    def __truediv__(self, name: str) -> "Folder": ...

    @property
    @abstractmethod
    def parent(self) -> "Folder": ...

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def size(self, file: str) -> int | None:
        """The size of a file, or None if there is no such file."""

    @abstractmethod
    def read(self, file: str, offset: int, length: int) -> np.ndarray:
        """Exactly `length` bytes, as uint8."""

    def read_bytes(self, file: str, offset: int, length: int) -> bytes:
        """For the many small reads. It may leave noticing a change to `require_unchanged`."""
        return self.read(file, offset, length).tobytes()

    def require_unchanged(self, file: str) -> None:
        """Needed only after `read_bytes`."""
        return None

    def probe(self, file: str, offset: int) -> None:
        """Refuse unless the file, as it is now, has that byte."""
        self.read(file, offset, 1)

    def read_ahead(self, file: str, offset: int, length: int) -> None:
        """Make a later read of these bytes quick, where that takes none of our own memory."""
        return None

    def read_once(self, beside: Path) -> AbstractContextManager[object]:
        """For the length of a block, keep on a local disk what is costly to read again."""
        return nullcontext()

    def has(self, file: str) -> bool:
        return self.size(file) is not None

    def read_whole(self, file: str, limit: int) -> bytes:
        size = self.size(file)
        if size is None:
            raise self.missing(file)
        if size > limit:
            raise too_large(f"{self}/{file}", limit)
        data = self.read_bytes(file, 0, size) if size else b""
        self.require_unchanged(file)
        return data

    def tail(self, file: str) -> bytes:
        """The last bytes of a file as it is now."""
        size = self.size(file) or 0
        length = min(size, TAIL_BYTES)
        return self.read(file, size - length, length).tobytes() if length else b""

    def check_unchanged(self) -> None:
        """Refuse if any file that has been read is no longer as it was."""
        for file in list(self.versions):
            if not self.tail(file) and self.versions[file].size:
                raise self.changed(file)

    def pin(self, file: str, version: Version) -> None:
        if self.versions.setdefault(file, version) != version:
            raise self.changed(file)

    def changed(self, file: str) -> Refusal:
        return UnavailableError(
            "source_changed",
            f"{self}/{file} changed while it was being read, so it is probably being saved again. "
            "Run again once the save is complete.",
        )

    def missing(self, file: str) -> Refusal:
        if file in self.versions:
            return self.changed(file)
        return Refusal(
            "not_found", f"{self}/{file} is missing. Check the path, or copy the folder again."
        )

    def truncated(self, file: str, needed: int) -> Refusal:
        return Refusal(
            "truncated_file",
            f"{self}/{file} is truncated: it should hold at least {needed:,} bytes. Copy it again.",
        )


class LocalFolder(Folder):
    def __init__(self, path: Location) -> None:
        self.path = Path(os.path.abspath(local_path(path)))
        self.versions, self._prefix = {}, os.path.join(self.path, "")

    def workers(self, nbytes: int, pieces: int = 0) -> int:
        # Threads would only hand the GIL back and forth.
        if nbytes < pieces * _TINY_READ_BYTES:
            return 1
        # What is too large for the page cache comes from the disk, and a spare thread for each
        # core computes while the other waits. On cached data the spares only get in the way.
        memory = (
            os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else 0
        )
        return cores() * (2 if nbytes > memory / 2 else 1)

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "LocalFolder":
        return LocalFolder(self.path / name)

    @property
    def parent(self) -> "LocalFolder":
        # Through a link such as `latest`, the neighbours are those of the real folder.
        return LocalFolder(self.path.resolve().parent)

    @property
    def name(self) -> str:
        return self.path.resolve().name

    def size(self, file: str) -> int | None:
        path = self.path / file
        try:
            return path.stat().st_size if path.is_file() else None
        except OSError as error:
            raise unreadable(path, error) from None

    def read(self, file: str, offset: int, length: int) -> np.ndarray:
        data = np.empty(length, np.uint8)
        try:
            # Opened for each read, so thousands of shards never meet the open-file limit.
            with FileIO(self._prefix + file) as stream:
                stream.seek(offset)
                count = 0
                while count < length and (more := stream.readinto(data.data[count:])):
                    count += more
                # Not the inode, which differs between machines that share a filesystem.
                stat = os.fstat(stream.fileno())
                self.pin(file, Version(stat.st_size, f"{stat.st_mtime_ns}-{stat.st_ctime_ns}"))
        except FileNotFoundError:
            raise self.missing(file) from None
        except OSError as error:
            raise unreadable(self.path / file, error) from None
        if count != length:
            raise self.truncated(file, offset + length)
        return data

    def read_bytes(self, file: str, offset: int, length: int) -> bytes:
        if file in self.versions and hasattr(os, "pread"):
            try:
                descriptor = os.open(self._prefix + file, os.O_RDONLY)
                try:
                    if len(data := os.pread(descriptor, length, offset)) == length:
                        return data
                finally:
                    os.close(descriptor)
            except OSError:
                pass  # `read` puts it in words.
        return super().read_bytes(file, offset, length)

    def require_unchanged(self, file: str) -> None:
        self.read(file, 0, 0)

    def read_ahead(self, file: str, offset: int, length: int) -> None:
        # This fills the page cache and copies nothing. The kernel cuts a mere hint short.
        if sys.platform == "linux":
            with (
                suppress(OSError),
                FileIO(self._prefix + file) as stream,
                FileIO(os.devnull, "w") as null,
            ):
                os.sendfile(null.fileno(), stream.fileno(), offset, length)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_bytes(path: Path) -> int:
    """On the disk where a path is, or would be."""
    return shutil.disk_usage(next(filter(os.path.exists, (path, *path.parents)))).free


def unreadable(path: Location, error: OSError) -> Refusal:
    code = "not_found" if isinstance(error, FileNotFoundError) else "unreadable_file"
    return UnavailableError(
        code,
        f"Cannot read {ParsedLocation(path)}: {error.strerror}. Check the path and its permissions.",
    )


def too_large(name: str, limit: int) -> Refusal:
    return Refusal(
        "too_large",
        f"{name} is over the limit of {limit >> 20} MiB. Check that it is the right file.",
    )


def check_relative(file: str, where: str) -> None:
    """Refuse a file name that would lead out of the folder that lists it."""
    if {"", ".", ".."} & set(file.split("/")) or re.search(r"[\\:\x00-\x1f]", file):
        raise Refusal(
            "unsafe_path",
            f"{where} points to '{shorten(file)}', which is outside the checkpoint. "
            "Get the checkpoint from a source that you trust.",
        )
