"""Links: reversible statements that rows of one tensor are rows of another, rearranged."""

import math
from dataclasses import dataclass, replace

import numpy as np

from olmo_hybrid.checkpoint.tensors import Shape


@dataclass(frozen=True)
class Span:
    """Rows `start` to `stop` of a tensor."""

    name: str
    shape: Shape
    start: int
    stop: int

    @classmethod
    def whole(cls, name: str, *shape: int) -> "Span":
        return cls(name, shape, 0, shape[0])

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[1:])

    def part(self, start: int, rows: int) -> "Span":
        return replace(self, start=self.start + start, stop=self.start + start + rows)


@dataclass(frozen=True)
class Change:
    """What happens to values on their way. The default leaves them alone."""

    order: tuple[int, ...] = ()
    """A permutation applied within each group of that many rows."""
    shift: float = 0.0
    transpose: bool = False

    def inverse(self) -> "Change":
        return Change(tuple(np.argsort(self.order).tolist()), -self.shift, self.transpose)

    def apply(self, rows: np.ndarray) -> np.ndarray:
        if self.order:
            groups = rows.reshape(-1, len(self.order), *rows.shape[1:])
            rows = groups.take(self.order, axis=1).reshape(rows.shape)
        if self.shift:
            rows = rows.astype(np.float32) + np.float32(self.shift)
        return rows.T if self.transpose else rows


@dataclass(frozen=True)
class Link:
    """The spans hold equally many values. Several links on one tensor split or concatenate it."""

    source: Span
    target: Span
    change: Change
    layer: int | None

    def reversed(self) -> "Link":
        return Link(self.target, self.source, self.change.inverse(), self.layer)


def source_shapes(links: list[Link]) -> dict[str, Shape]:
    return {link.source.name: link.source.shape for link in links}


def target_shapes(links: list[Link]) -> dict[str, Shape]:
    return {link.target.name: link.target.shape for link in links}
