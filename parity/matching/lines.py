"""Cut a tensor into rows or columns, and hash each of them.

A *line* is a row or a column, or a part of one. Transposing, splitting, concatenating, stacking and
permuting all move whole lines, so two layouts of one weight have the same lines at some length.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from olmo_hybrid.checkpoint.formats.tensors import Shape
from olmo_hybrid_ref.reference import Rounding

_CHUNK_VALUES = 1 << 22


@dataclass(frozen=True)
class Lines:
    """The vectors along the middle axis of `tensor.view(blocks, length, stride)`.

    With a stride of 1 they are rows. Otherwise they are the columns of one or more matrices.
    """

    name: str
    shape: Shape
    """The tensor's own shape."""
    length: int
    stride: int = 1
    order: tuple[int, ...] = ()
    """If given, the values within each line are taken in this order."""

    @property
    def count(self) -> int:
        return math.prod(self.shape) // self.length

    @property
    def blocks(self) -> int:
        return self.count // self.stride

    def offsets(self, indices: np.ndarray) -> np.ndarray:
        """Return where these lines start in the flattened tensor."""
        block, column = np.divmod(indices, self.stride)
        return block * self.length * self.stride + column


@dataclass(frozen=True)
class Encoding:
    """How a port stores a value of the source."""

    rounding: Rounding
    shift: float = 0.0
    """Is added to the value. Unless `rounding` has it too, it is added after the rounding."""


@dataclass(frozen=True, eq=False)
class Match:
    """Some lines of a port's tensor, and the lines of a source's tensor that they equal."""

    source: Lines
    port: Lines
    source_indices: np.ndarray
    port_indices: np.ndarray
    """In increasing order."""
    encoding: Encoding


def ways_to_cut(name: str, shape: Shape, length: int) -> list[Lines]:
    """Return every way to cut a tensor into lines of this length, with rows first."""
    ways = []
    if math.prod(shape) % length == 0:
        ways.append(Lines(name, shape, length))
    for axis, size in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        fits = size % length == 0 or math.prod(shape[: axis + 1]) == length
        if fits and stride > 1 and length > 1:
            ways.append(Lines(name, shape, length, stride))
    return list(dict.fromkeys(ways))


def hash_lines(weight: Any, lines: Lines, rounding: Rounding | None, shift: float) -> np.ndarray:
    """Return a 64-bit hash of each line. The weight is read in chunks.

    Args:
        weight: A contiguous tensor, or `StoredRows`.
        lines: How to cut it.
        rounding: How to round the values first, if at all.
        shift: Is then subtracted from them.
    """
    # The hash is a weighted sum of the values' bits. With odd factors, one changed value always
    # changes it.
    factors = np.random.default_rng(0).integers(2**64, size=lines.length, dtype=np.uint64) | 1
    if lines.order:
        factors = factors[np.argsort(lines.order)]

    hashes = np.zeros((lines.blocks, lines.stride), np.uint64)
    if lines.stride == 1:
        rows = weight.view((lines.count, lines.length))
        step = max(1, _CHUNK_VALUES // lines.length)
        for start in range(0, lines.count, step):
            stop = min(start + step, lines.count)
            bits = _bits(rows[start:stop], rounding, shift)
            hashes[start:stop, 0] = np.einsum("rl,l->r", bits, factors)
        return hashes.ravel()

    rows = weight.view((lines.blocks * lines.length, lines.stride))
    step = max(1, _CHUNK_VALUES // lines.stride)
    for block in range(lines.blocks):
        first_row = block * lines.length
        for start in range(0, lines.length, step):
            stop = min(start + step, lines.length)
            bits = _bits(rows[first_row + start : first_row + stop], rounding, shift)
            hashes[block] += np.einsum("lc,l->c", bits, factors[start:stop])
    return hashes.ravel()


def rounded(values: torch.Tensor, rounding: Rounding) -> torch.Tensor:
    """Return float32 values as they come back from being stored with this rounding."""
    dtype = getattr(torch, rounding.dtype.name)
    if not rounding.shift:
        return values.to(dtype).float()
    return (values + rounding.shift).to(dtype).float() - rounding.shift


def _bits(values: torch.Tensor, rounding: Rounding | None, shift: float) -> np.ndarray:
    values = values.to("cpu", torch.float32)
    if rounding:
        values = rounded(values, rounding)
    # The addition also turns -0.0 into 0.0, whose bits differ.
    return (values + (0.0 - shift)).numpy().view(np.uint32)
