"""The interface of a tensor writer. It lays out its files first, so writes can be in any order."""

import os
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np


class TensorWriter(ABC):
    """Writes tensors in one format. Call `create`, then `write` from any thread, then `finish`."""

    files: list[str]
    """The names of the files that it writes."""
    nbytes: int
    """The disk space that it needs."""
    dtypes: dict[str, np.dtype]
    """The dtype that each tensor is stored in."""

    @abstractmethod
    def create(self, folder: Path) -> None:
        """Create the files in a folder, at their full size."""

    @abstractmethod
    def write(self, name: str, offset: int, data: memoryview) -> None:
        """Write bytes at a byte offset in a tensor. Bytes that are never written stay zero."""

    @abstractmethod
    def finish(self) -> None:
        """Write what depends on the data, such as checksums."""


def create_file(path: Path, size: int) -> None:
    """Create a file of `size` zero bytes."""
    with open(path, "wb") as stream:
        if hasattr(os, "posix_fallocate"):
            # Reserved blocks are faster to fill, and a full disk is found at the start.
            os.posix_fallocate(stream.fileno(), 0, size)
        else:
            stream.truncate(size)


def write_at(path: Path, offset: int, data: bytes | memoryview) -> None:
    """Overwrite bytes of an existing file."""
    with open(path, "r+b") as stream:
        stream.seek(offset)
        stream.write(data)
