"""What can happen to values on their way from one tensor to another. A new kind is a new class."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np


class Transform(ABC):
    """It must give the same result on bands of rows as on the whole."""

    swaps_axes: ClassVar[bool] = False

    @property
    def row_group(self) -> int:
        """A band must be a multiple of this many rows."""
        return 1

    @abstractmethod
    def apply(self, rows: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def inverse(self) -> "Transform": ...


@dataclass(frozen=True)
class Permute(Transform):
    """Reorder the rows within each group of `len(order)`."""

    order: tuple[int, ...]

    @classmethod
    def pairs_to_halves(cls, turned: int, head_dim: int) -> "Permute":
        """From RoPE that pairs neighbouring channels to RoPE that pairs the two halves."""
        return cls((*range(0, turned, 2), *range(1, turned, 2), *range(turned, head_dim)))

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
    amount: float

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return rows.astype(np.float32) + np.float32(self.amount)

    def inverse(self) -> "Shift":
        return Shift(-self.amount)


@dataclass(frozen=True)
class Transpose(Transform):
    swaps_axes = True

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return rows.T

    def inverse(self) -> "Transpose":
        return self


@dataclass(frozen=True)
class Chain(Transform):
    """Transforms in order. The empty chain leaves values alone."""

    steps: tuple[Transform, ...] = ()

    @property
    def transposes(self) -> bool:
        return sum(step.swaps_axes for step in self.steps) % 2 == 1

    @property
    def row_group(self) -> int:
        group, swapped = 1, False
        for step in self.steps:
            # While the axes are swapped, a band holds all of what a step takes for rows.
            group = group if swapped else math.lcm(group, step.row_group)
            swapped ^= step.swaps_axes
        return group

    @property
    def shift(self) -> float:
        return sum(step.amount for step in self.steps if isinstance(step, Shift))

    def then(self, step: Transform) -> "Chain":
        return Chain((*self.steps, step))

    def apply(self, rows: np.ndarray) -> np.ndarray:
        for step in self.steps:
            rows = step.apply(rows)
        return rows

    def inverse(self) -> "Chain":
        return Chain(tuple(step.inverse() for step in reversed(self.steps)))
