"""Folders whose files are read by byte range: the interface, and the local implementation."""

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
    """Identifies the contents of a file, so that we notice when the file is replaced."""

    size: int
    tag: str | None
    """The ETag or the modification time. It is None if a server gives neither."""


class Folder(ABC):
    """A local or remote folder. Printing it never shows credentials.

    Reading a file raises an error if the file has changed since this object first read it.
    """

    versions: dict[str, Version]
    """The version of each file that has been read."""

    piece_bytes = 4 << 20
    """The size of one read. It fits in the CPU's cache, and threads rarely wait for the GIL."""

    @abstractmethod
    def workers(self, nbytes: int, pieces: int = 0) -> int:
        """Return the number of threads to use for reading `nbytes` stored in `pieces` pieces."""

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
        """Return the size of a file, or None if the file does not exist."""

    @abstractmethod
    def read(self, file: str, offset: int, length: int) -> np.ndarray:
        """Return exactly `length` bytes of a file as a uint8 array."""

    def read_bytes(self, file: str, offset: int, length: int) -> bytes:
        """Return bytes like `read`, but faster for small reads.

        This may not notice that the file has changed, so call `require_unchanged` afterwards.
        """
        return self.read(file, offset, length).tobytes()

    def require_unchanged(self, file: str) -> None:
        """Raise an error if a file that `read_bytes` has read has changed."""
        return None

    def probe(self, file: str, offset: int) -> None:
        """Raise an error unless the file now has a byte at `offset`. No cache is used."""
        self.read(file, offset, 1)

    def read_ahead(self, file: str, offset: int, length: int) -> None:
        """Prefetch bytes into the operating system's cache, if the folder supports that."""
        return None

    def read_once(self, beside: Path) -> AbstractContextManager[object]:
        """Return a context that caches remote reads on the disk that holds `beside`."""
        return nullcontext()

    def has(self, file: str) -> bool:
        """Return whether a file exists."""
        return self.size(file) is not None

    def read_whole(self, file: str, limit: int) -> bytes:
        """Return all bytes of a file. Raise an error if it has more than `limit`."""
        size = self.size(file)
        if size is None:
            raise self.missing(file)
        if size > limit:
            raise too_large(f"{self}/{file}", limit)
        data = self.read_bytes(file, 0, size) if size else b""
        self.require_unchanged(file)
        return data

    def tail(self, file: str) -> bytes:
        """Return the current last bytes of a file."""
        size = self.size(file) or 0
        length = min(size, TAIL_BYTES)
        return self.read(file, size - length, length).tobytes() if length else b""

    def check_unchanged(self) -> None:
        """Raise an error if any file has changed since it was first read."""
        for file in list(self.versions):
            if not self.tail(file) and self.versions[file].size:
                raise self.changed(file)

    def record_version(self, file: str, version: Version) -> None:
        """Remember a file's version. Raise an error if an earlier read saw another one."""
        if self.versions.setdefault(file, version) != version:
            raise self.changed(file)

    def changed(self, file: str) -> Refusal:
        """Return the error for a file that changed between two reads."""
        return UnavailableError(
            "source_changed",
            f"{self}/{file} changed while it was being read, so it is probably being saved again.",
            "Run the command again when the save is complete.",
        )

    def missing(self, file: str) -> Refusal:
        """Return the error for a file that does not exist."""
        if file in self.versions:
            return self.changed(file)
        return Refusal(
            "not_found", f"{self}/{file} is missing.", "Check the path, or copy the folder again."
        )

    def truncated(self, file: str, needed: int) -> Refusal:
        """Return the error for a file that has fewer than `needed` bytes."""
        return Refusal(
            "truncated_file",
            f"{self}/{file} is truncated: it should have at least {needed:,} bytes.",
            "Copy it again.",
        )


class LocalFolder(Folder):
    """A folder on this machine."""

    def __init__(self, path: Location) -> None:
        self.path = Path(os.path.abspath(local_path(path)))
        self.versions = {}
        # Joining strings is much faster than joining paths, which matters for small reads.
        self._prefix = os.path.join(self.path, "")

    def workers(self, nbytes: int, pieces: int = 0) -> int:
        # With tiny reads, more threads would only wait for the GIL.
        if nbytes < pieces * _TINY_READ_BYTES:
            return 1
        memory = 0
        if os.name == "posix":
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        # Data that does not fit in the page cache comes from the disk. With two threads for each
        # core, one computes while the other waits. On cached data the second one only slows it.
        return 2 * cores() if nbytes > memory / 2 else cores()

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "LocalFolder":
        return LocalFolder(self.path / name)

    @property
    def parent(self) -> "LocalFolder":
        # For a symbolic link such as `latest`, use the parent of the real folder.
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
            # Open the file for each read, so that many shards cannot exceed the open-file limit.
            with FileIO(self._prefix + file) as stream:
                stream.seek(offset)
                count = 0
                while count < length:
                    received = stream.readinto(data.data[count:])
                    if not received:
                        break
                    count += received
                # The inode is not used, because it differs between machines on one filesystem.
                stat = os.fstat(stream.fileno())
                self.record_version(
                    file, Version(stat.st_size, f"{stat.st_mtime_ns}-{stat.st_ctime_ns}")
                )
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
                    data = os.pread(descriptor, length, offset)
                    if len(data) == length:
                        return data
                finally:
                    os.close(descriptor)
            except OSError:
                pass  # The call below fails too, and raises a clear error.
        return super().read_bytes(file, offset, length)

    def require_unchanged(self, file: str) -> None:
        self.read(file, 0, 0)

    def read_ahead(self, file: str, offset: int, length: int) -> None:
        # Sending to /dev/null fills the page cache without a copy. `posix_fadvise` would not
        # work, because the kernel limits how much it reads ahead.
        if sys.platform == "linux":
            with (
                suppress(OSError),
                FileIO(self._prefix + file) as stream,
                FileIO(os.devnull, "w") as null,
            ):
                os.sendfile(null.fileno(), stream.fileno(), offset, length)


def cores() -> int:
    """Return the number of CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def free_bytes(path: Path) -> int:
    """Return the free space on the disk of a path. The path does not have to exist."""
    existing = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
    return shutil.disk_usage(existing).free


def unreadable(path: Location, error: OSError) -> Refusal:
    """Return the error for a file that the operating system could not read."""
    return UnavailableError(
        "not_found" if isinstance(error, FileNotFoundError) else "unreadable_file",
        f"Cannot read {ParsedLocation(path)}: {error.strerror}.",
        "Check the path and its permissions.",
    )


def too_large(name: str, limit: int) -> Refusal:
    """Return the error for a file that has more than `limit` bytes."""
    return Refusal(
        "too_large",
        f"{name} is over the limit of {limit >> 20} MiB.",
        "Check that it is the right file.",
    )


def check_relative(file: str, where: str) -> None:
    """Raise an error if a file name leads out of its folder. `where` is the file that lists it."""
    has_special_part = any(part in ("", ".", "..") for part in file.split("/"))
    if has_special_part or re.search(r"[\\:\x00-\x1f]", file):
        raise Refusal(
            "unsafe_path",
            f"{where} points to '{shorten(file)}', which is outside the checkpoint.",
            "Get the checkpoint from a source that you trust.",
        )
