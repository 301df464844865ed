"""The reversible transforms that a weight mapping can apply. To add one, subclass `Transform`."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np


class Transform(ABC):
    """A transform is applied to row chunks, and must give the same result as on a whole tensor."""

    swaps_axes: ClassVar[bool] = False

    @property
    def row_group(self) -> int:
        """A row chunk must have a multiple of this many rows."""
        return 1

    @abstractmethod
    def apply(self, rows: np.ndarray) -> np.ndarray:
        """Return the transformed rows, without changing the input."""

    @abstractmethod
    def inverse(self) -> "Transform":
        """Return the transform that undoes this one."""


@dataclass(frozen=True)
class Permute(Transform):
    """Reorder the rows within each group of `len(order)`."""

    order: tuple[int, ...]

    @classmethod
    def pairs_to_halves(cls, rotary_dim: int, head_dim: int) -> "Permute":
        """Return the permutation from interleaved RoPE to transformers' `rotate_half` layout."""
        even_channels = range(0, rotary_dim, 2)
        odd_channels = range(1, rotary_dim, 2)
        unrotated_channels = range(rotary_dim, head_dim)
        return cls((*even_channels, *odd_channels, *unrotated_channels))

    @property
    def row_group(self) -> int:
        return len(self.order)

    def apply(self, rows: np.ndarray) -> np.ndarray:
        groups = rows.reshape(-1, len(self.order), *rows.shape[1:])
        return groups.take(self.order, axis=1).reshape(rows.shape)

    def inverse(self) -> "Permute":
        return Permute(tuple(np.argsort(self.order).tolist()))


@dataclass(frozen=True)
class Shift(Transform):
    """Add a constant, in float32."""

    amount: float

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return rows.astype(np.float32) + np.float32(self.amount)

    def inverse(self) -> "Shift":
        return Shift(-self.amount)


@dataclass(frozen=True)
class Transpose(Transform):
    """Transpose a matrix."""

    swaps_axes = True

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return rows.T

    def inverse(self) -> "Transpose":
        return self


@dataclass(frozen=True)
class Chain(Transform):
    """Apply several transforms in order. The empty chain is the identity."""

    steps: tuple[Transform, ...] = ()

    @property
    def transposes(self) -> bool:
        return sum(step.swaps_axes for step in self.steps) % 2 == 1

    @property
    def row_group(self) -> int:
        group = 1
        is_transposed = False
        for step in self.steps:
            # After a transpose, a step works on the columns, and a row chunk has all of those.
            if not is_transposed:
                group = math.lcm(group, step.row_group)
            if step.swaps_axes:
                is_transposed = not is_transposed
        return group

    @property
    def shift(self) -> float:
        """The sum of the constants that the chain adds."""
        return sum(step.amount for step in self.steps if isinstance(step, Shift))

    def then(self, step: Transform) -> "Chain":
        """Return this chain with one more step at its end."""
        return Chain((*self.steps, step))

    def apply(self, rows: np.ndarray) -> np.ndarray:
        for step in self.steps:
            rows = step.apply(rows)
        return rows

    def inverse(self) -> "Chain":
        return Chain(tuple(step.inverse() for step in reversed(self.steps)))
