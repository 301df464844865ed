"""Hash a model's files, and notice when they change."""

import hashlib
import math
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Condition

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.parallel import interruptible
from olmo_hybrid.checkpoint.storage.folders import LocalFolder, cores, unreadable
from olmo_hybrid.convert.hf.files import model_files

_BLOCK_BYTES = 4 << 20
# How far hashing may read ahead of the work that it runs beside.
_LEAD_BYTES = 4 << 30

FileStates = dict[str, tuple[int, ...]]
"""The inode, size and modification time of each file, by its name."""


def file_states(folder: Path) -> FileStates:
    """Return the state of each model file, which changes whenever the file is written."""
    states: FileStates = {}
    for name in model_files(LocalFolder(folder)):
        stat = os.stat(folder / name)
        states[name] = (stat.st_ino, stat.st_size, stat.st_mtime_ns)
    return states


def require_states(folder: Path, states: FileStates) -> None:
    """Raise a `Refusal` if a model file has changed since `file_states` returned `states`."""
    if file_states(folder) != states:
        raise Refusal(
            "source_changed",
            f"{folder} changed while it was being read.",
            "Run again when nothing is writing to it.",
        )


def sha256(path: Path, should_continue: Callable[[int], bool] | None = None) -> str:
    """Return the SHA-256 of a file.

    Args:
        path: The file.
        should_continue: Called with the size of each block that is read. It may wait. If it
            returns false, hashing stops and the result must not be used.
    """
    digest = hashlib.sha256()
    block = memoryview(bytearray(_BLOCK_BYTES))
    try:
        with open(path, "rb", buffering=0) as stream:
            while num_bytes := stream.readinto(block):
                if should_continue and not should_continue(num_bytes):
                    break
                digest.update(block[:num_bytes])
    except OSError as error:
        raise unreadable(path, error) from None
    return digest.hexdigest()


class BackgroundHasher:
    """Hashes a folder's model files in the background, for the length of a `with` block.

    Parity reads the same files meanwhile. Hashing stays only a little ahead of it, so that a model
    that is larger than the page cache is still read from the disk only once.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._states = file_states(folder)
        self._pool = ThreadPoolExecutor(cores())
        self._digests: dict[str, Future[str]] = {}
        self._limit_changed = Condition()
        self._bytes_read = 0
        self._bytes_allowed = float(_LEAD_BYTES)
        self._is_cancelled = False

    def __enter__(self) -> "BackgroundHasher":
        for name in self._states:
            path = self._folder / name
            self._digests[name] = self._pool.submit(sha256, path, self._wait_for_turn)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_cancelled = True
        self.keep_pace(1)
        self._pool.shutdown(cancel_futures=True)

    def keep_pace(self, fraction: float) -> None:
        """Let hashing go on, now that this fraction of the other work is done."""
        total_bytes = sum(size for _, size, _ in self._states.values())
        allowed = _LEAD_BYTES + fraction * total_bytes if fraction < 1 else math.inf
        with self._limit_changed:
            self._bytes_allowed = max(self._bytes_allowed, allowed)
            self._limit_changed.notify_all()

    def result(self) -> dict[str, str]:
        """Wait for hashing to finish, and return the SHA-256 of each file."""
        self.keep_pace(1)
        digests = {name: interruptible(future.result) for name, future in self._digests.items()}
        require_states(self._folder, self._states)
        return digests

    def _wait_for_turn(self, num_bytes: int) -> bool:
        with self._limit_changed:
            self._limit_changed.wait_for(lambda: self._bytes_read < self._bytes_allowed)
            self._bytes_read += num_bytes
        return not self._is_cancelled
