"""Bytes of remote files, kept in one nameless local file, so that no kill leaves them behind."""

import os
import threading
from bisect import bisect_right, insort
from collections import defaultdict
from contextlib import suppress
from typing import IO

import numpy as np


class Spool:
    def __init__(self, stream: IO[bytes]) -> None:
        self._descriptor, self._end, self._lock = stream.fileno(), 0, threading.Lock()
        self._runs: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
        """For each file: the start and stop of each run that is held, and where it is here."""

    def keep(self, file: str, offset: int, data: np.ndarray) -> None:
        with self._lock:
            place, self._end = self._end, self._end + data.size
        # On a full disk, the bytes are only fetched again.
        with suppress(OSError):
            if os.pwrite(self._descriptor, data.data, place) == data.size:
                with self._lock:
                    insort(self._runs[file], (offset, offset + data.size, place))

    def read(self, file: str, offset: int, length: int) -> np.ndarray | None:
        """None unless all of it is held."""
        pieces, at, end = [], offset, offset + length
        with self._lock:
            runs = self._runs[file]
            while at < end:
                # Only an archive's edges overlap other runs, so one that has the byte is near.
                index = bisect_right(runs, at, key=lambda run: run[0])
                start, stop, place = max(
                    runs[max(0, index - 4) : index], key=lambda run: run[1], default=(0, 0, 0)
                )
                if stop <= at:
                    return None
                pieces.append((at - offset, min(stop, end) - offset, place + at - start))
                at = stop
        data = np.empty(length, np.uint8)
        for start, stop, place in pieces:
            if os.preadv(self._descriptor, [data.data[start:stop]], place) != stop - start:
                return None
        return data
