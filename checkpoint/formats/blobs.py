"""Ranges of stored bytes whose CRC-32 is checked as they are read, and strided views of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import as_strided
from zlib_ng.zlib_ng import crc32, crc32_combine

from olmo_hybrid.checkpoint.errors import Refusal

Read = Callable[[int, int], np.ndarray]
"""A function that takes an offset and a length, and returns those bytes."""

_MAX_READ = 4 << 20


def joined_crc(pieces: dict[int, tuple[int, int]], size: int, read_gap: Read) -> int:
    """Return the CRC-32 of `size` bytes by combining the CRCs of pieces of them.

    Args:
        pieces: The length and the CRC of each known piece, by its offset.
        size: The total number of bytes.
        read_gap: Reads the bytes that no piece covers.
    """
    position = 0
    crc = 0
    empty_last_piece = (size, (0, 0))
    for offset, (length, piece_crc) in [*sorted(pieces.items()), empty_last_piece]:
        while position < offset:
            gap = read_gap(position, min(offset - position, _MAX_READ))
            crc = crc32(gap.data, crc)
            position += gap.size
        if position == offset and length:
            crc = crc32_combine(crc, piece_crc, length)
            position += length
    return crc


@dataclass(eq=False, slots=True)
class Blob:
    """The bytes of one torch storage or safetensors tensor, within a file.

    Pieces may be read in any order and on any thread. `verify` combines their checksums.
    """

    source: Read
    start: int
    size: int
    crc: int
    """The expected CRC-32. It is zero if the format has none, or the saver turned it off."""
    where: str
    """Its name in messages."""
    _pieces: dict[int, tuple[int, int]] = field(default_factory=dict)

    def read(self, offset: int, length: int) -> np.ndarray:
        """Return some of the bytes, and remember their CRC for `verify`."""
        data = self.source(self.start + offset, length)
        if self.crc:
            self._pieces[offset] = (length, crc32(data.data))
        return data

    def verify(self) -> None:
        """Check the CRC-32 of all the bytes. Only those that have not been read yet are read."""
        if not self.crc:
            return

        def read_gap(offset: int, length: int) -> np.ndarray:
            return self.source(self.start + offset, length)

        crc = joined_crc(self._pieces, self.size, read_gap)
        self._pieces.clear()
        if crc != self.crc:
            raise Refusal(
                "checksum_mismatch",
                f"{self.where} is corrupt: it fails its CRC-32 check.",
                "Copy the file again.",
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
        """Whether the whole array lies within the blob."""
        end = self.offset + _extent(self.shape, self.strides)
        return end * self.dtype.itemsize <= self.blob.size

    @property
    def is_row_major(self) -> bool:
        """Whether each row is stored in one region, and not spread over the whole blob."""
        return self.shape[0] == 1 or _extent(self.shape[1:], self.strides[1:]) <= self.strides[0]

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Read the rows from `start` up to `stop`."""
        first = self.offset + start * self.strides[0]
        return self._read_block(first, (stop - start, *self.shape[1:]))

    def _read_block(self, first: int, shape: tuple[int, ...]) -> np.ndarray:
        """Read the block of this shape that starts at the blob's element number `first`."""
        itemsize = self.dtype.itemsize
        stored_bytes = _extent(shape, self.strides) * itemsize
        if stored_bytes <= max(_MAX_READ, math.prod(shape) * itemsize):
            data = self.blob.read(first * itemsize, stored_bytes)
            if self.strides == dense_strides(shape):
                return data.view(self.dtype).reshape(shape)
            byte_strides = [stride * itemsize for stride in self.strides]
            return as_strided(data.view(f"u{itemsize}"), shape, byte_strides).view(self.dtype)

        # The values are spread over many bytes. To limit memory, split the most spread-out axis.
        axis = max(range(len(shape)), key=lambda axis: (shape[axis] - 1) * self.strides[axis])
        step = max(1, _MAX_READ // (self.strides[axis] * itemsize))
        step = min(step, (shape[axis] + 1) // 2)
        block = np.empty(shape, self.dtype)
        earlier_axes = (slice(None),) * axis
        for start in range(0, shape[axis], step):
            part = block[(*earlier_axes, slice(start, start + step))]
            part[...] = self._read_block(first + start * self.strides[axis], part.shape)
        return block


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides of a contiguous array of this shape."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Return the number of stored elements from an array's first element to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
