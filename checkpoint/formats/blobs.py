"""Runs of stored bytes, and strided views of them, whose CRC-32 is checked as they are read."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import as_strided
from zlib_ng.zlib_ng import crc32, crc32_combine

from olmo_hybrid.checkpoint.errors import Refusal

Read = Callable[[int, int], np.ndarray]
"""Takes an offset and a length, and gives those bytes."""

_MAX_READ = 4 << 20


def joined_crc(pieces: dict[int, tuple[int, int]], size: int, read_gap: Read) -> int:
    """The CRC-32 of `size` bytes, from the length and CRC of the pieces at some offsets."""
    position = crc = 0
    for offset, (length, piece_crc) in [*sorted(pieces.items()), (size, (0, 0))]:
        while position < offset:
            gap = read_gap(position, min(offset - position, _MAX_READ))
            crc, position = crc32(gap.data, crc), position + gap.size
        if position == offset and length:
            crc, position = crc32_combine(crc, piece_crc, length), position + length
    return crc


@dataclass(eq=False, slots=True)
class Blob:
    """Pieces may be read in any order and on any thread; `verify` joins their checksums."""

    source: Read
    start: int
    size: int
    crc: int
    """Zero where the format has none, or the saver turned it off."""
    where: str
    _pieces: dict[int, tuple[int, int]] = field(default_factory=dict)

    def read(self, offset: int, length: int) -> np.ndarray:
        data = self.source(self.start + offset, length)
        if self.crc:
            self._pieces[offset] = (length, crc32(data.data))
        return data

    def verify(self) -> None:
        """Check the whole run, reading only what has not been read."""
        if not self.crc:
            return
        crc = joined_crc(self._pieces, self.size, lambda at, n: self.source(self.start + at, n))
        self._pieces.clear()
        if crc != self.crc:
            raise Refusal(
                "checksum_mismatch",
                f"{self.where} is corrupt: it fails its CRC-32. Copy the file again.",
            )


@dataclass(frozen=True, slots=True)
class View:
    """An array within a blob. The offset and strides count elements, as torch's do."""

    blob: Blob
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]

    @property
    def fits(self) -> bool:
        end = self.offset + _reach(self.shape, self.strides)
        return end * self.dtype.itemsize <= self.blob.size

    @property
    def by_rows(self) -> bool:
        """Whether a band of rows lies together, and not spread over the whole blob."""
        return self.shape[0] == 1 or _reach(self.shape[1:], self.strides[1:]) <= self.strides[0]

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self._box(self.offset + start * self.strides[0], (stop - start, *self.shape[1:]))

    def _box(self, first: int, shape: tuple[int, ...]) -> np.ndarray:
        size, reach = self.dtype.itemsize, _reach(shape, self.strides)
        if reach * size <= max(_MAX_READ, math.prod(shape) * size):
            data = self.blob.read(first * size, reach * size)
            if self.strides == dense_strides(shape):
                return data.view(self.dtype).reshape(shape)
            steps = [stride * size for stride in self.strides]
            return as_strided(data.view(f"u{size}"), shape, steps).view(self.dtype)
        # The values are spread thinly: take them a bounded stretch at a time.
        axis = max(range(len(shape)), key=lambda axis: (shape[axis] - 1) * self.strides[axis])
        step = min(max(1, _MAX_READ // (self.strides[axis] * size)), (shape[axis] + 1) // 2)
        box = np.empty(shape, self.dtype)
        for start in range(0, shape[axis], step):
            part = box[(slice(None),) * axis + (slice(start, start + step),)]
            part[...] = self._box(first + start * self.strides[axis], part.shape)
        return box


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements lie from an array's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
