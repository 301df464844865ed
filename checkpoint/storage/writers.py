"""Output whose layout is known in advance, so that threads can fill it in any order."""

import os
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np


class TensorWriter(ABC):
    files: list[str]
    nbytes: int
    dtypes: dict[str, np.dtype]
    """The dtype that each tensor is stored in."""

    @abstractmethod
    def create(self, folder: Path) -> None: ...

    @abstractmethod
    def write(self, name: str, offset: int, data: memoryview) -> None:
        """Store bytes of a tensor. Those that are never written stay zero."""

    @abstractmethod
    def finish(self) -> None: ...


def create_file(path: Path, size: int) -> None:
    with open(path, "wb") as stream:
        if hasattr(os, "posix_fallocate"):
            # Reserved blocks are quicker to fill, and a full disk shows before the long work.
            os.posix_fallocate(stream.fileno(), 0, size)
        else:
            stream.truncate(size)


def write_at(path: Path, offset: int, data: bytes | memoryview) -> None:
    with open(path, "r+b") as stream:
        stream.seek(offset)
        stream.write(data)
