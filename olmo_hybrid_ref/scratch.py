"""One stretch of float32 memory that each layer's weights take over from the last."""

import math
from collections.abc import Sequence

import numpy as np


class Scratch:
    """Fresh pages for every layer would cost more than filling them does."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.float32)

    def arrays(self, shapes: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Arrays that are valid until the next call."""
        sizes = [math.prod(shape) for shape in shapes]
        if self._memory.size < sum(sizes):
            self._memory = np.empty(sum(sizes), np.float32)
        pieces = np.split(self._memory, np.cumsum(sizes))
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=False)]
