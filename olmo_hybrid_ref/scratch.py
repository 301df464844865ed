"""A float32 buffer that is reused for the weights of each layer."""

import math
from collections.abc import Sequence

import numpy as np


class Scratch:
    """Hands out arrays in reused memory. Allocating new pages is slower than filling them."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.float32)

    def arrays(self, shapes: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Return an array for each shape. The next call overwrites them."""
        sizes = [math.prod(shape) for shape in shapes]
        if self._memory.size < sum(sizes):
            self._memory = np.empty(sum(sizes), np.float32)
        pieces = np.split(self._memory, np.cumsum(sizes))
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=False)]
