"""Links: reversible statements that rows of one tensor are rows of another, rearranged."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from olmo_hybrid.checkpoint.formats.tensors import Shape, tiles

from .transforms import Chain


@dataclass(frozen=True, slots=True)
class Span:
    """Rows `start` to `stop` of a tensor that is seen in `shape`."""

    name: str
    shape: Shape
    start: int
    stop: int
    columns: tuple[int, int] | None = None
    """The first and the end, where it is only some columns of a matrix."""
    stored: Shape | None = None
    """The tensor's own shape, where that is another."""

    @classmethod
    def whole(cls, name: str, *shape: int) -> "Span":
        return cls(name, shape, 0, shape[0])

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def row_size(self) -> int:
        """Of the tensor, whatever the span's columns."""
        return math.prod(self.shape[1:])

    @property
    def size(self) -> int:
        return math.prod(self.box[1])

    @property
    def box(self) -> tuple[Shape, Shape]:
        """Its offsets and sizes."""
        if self.columns:
            return (self.start, self.columns[0]), (self.rows, self.columns[1] - self.columns[0])
        return (self.start,) + (0,) * len(self.shape[1:]), (self.rows, *self.shape[1:])

    def part(self, start: int, rows: int) -> "Span":
        start += self.start
        return Span(self.name, self.shape, start, start + rows, self.columns, self.stored)

    def across(self, rows: Any) -> Any:
        """Its columns of some rows of the tensor, in an array of any library."""
        return rows[:, slice(*self.columns)] if self.columns else rows


@dataclass(frozen=True, slots=True)
class Link:
    """The spans hold equally many values. Several links on one tensor split or concatenate it."""

    source: Span
    target: Span
    transform: Chain
    layer: int | None
    role: str = ""
    """The weight's plain name within its part, such as `w_q.weight`."""

    def reversed(self) -> "Link":
        return Link(self.target, self.source, self.transform.inverse(), self.layer, self.role)


def check_coverage(links: list[Link], padding: list[Span]) -> None:
    """Raise unless the links and the padding fill every value of each target exactly once."""
    spans = defaultdict(set)
    for link in links:
        if link.source.size != link.target.size:
            raise AssertionError(f"{link.source} and {link.target} differ in size")
    # Two links to one span are a tied weight that is stored twice.
    for span in (*(link.target for link in links), *padding):
        spans[span.name].add(span)
    for name, parts in spans.items():
        shape, *others = {span.shape for span in parts}
        boxes = [span.box for span in parts if span.rows]
        if others or not (boxes == [((0,) * len(shape), shape)] or tiles(shape, boxes)):
            raise AssertionError(f"the links leave gaps in {name}, or overlap")


def source_shapes(links: list[Link]) -> dict[str, Shape]:
    return {link.source.name: link.source.stored or link.source.shape for link in links}


def target_shapes(links: list[Link]) -> dict[str, Shape]:
    return {link.target.name: link.target.stored or link.target.shape for link in links}
