"""Links: reversible statements that rows of one tensor are rows of another, rearranged."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from olmo_hybrid.checkpoint.formats.tensors import Shape, tiles
from olmo_hybrid.convert.weights.transforms import Chain


@dataclass(frozen=True, slots=True)
class TensorSlice:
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
    def whole(cls, name: str, *shape: int) -> "TensorSlice":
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

    def part(self, start: int, rows: int) -> "TensorSlice":
        start += self.start
        return TensorSlice(self.name, self.shape, start, start + rows, self.columns, self.stored)

    def across(self, rows: Any) -> Any:
        """Its columns of some rows of the tensor, in an array of any library."""
        return rows[:, slice(*self.columns)] if self.columns else rows


@dataclass(frozen=True, slots=True)
class WeightMapping:
    """The spans hold equally many values. Several links on one tensor split or concatenate it."""

    source: TensorSlice
    target: TensorSlice
    transform: Chain
    layer: int | None
    role: str = ""
    """The weight's plain name within its part, such as `w_q.weight`."""

    def reversed(self) -> "WeightMapping":
        return WeightMapping(
            self.target, self.source, self.transform.inverse(), self.layer, self.role
        )


def check_coverage(mappings: list[WeightMapping], padding: list[TensorSlice]) -> None:
    """Raise unless the links and the padding fill every value of each target exactly once."""
    spans = defaultdict(set)
    for mapping in mappings:
        if mapping.source.size != mapping.target.size:
            raise AssertionError(f"{mapping.source} and {mapping.target} differ in size")
    # Two links to one span are a tied weight that is stored twice.
    for span in (*(mapping.target for mapping in mappings), *padding):
        spans[span.name].add(span)
    for name, parts in spans.items():
        shape, *others = {span.shape for span in parts}
        boxes = [span.box for span in parts if span.rows]
        if others or not (boxes == [((0,) * len(shape), shape)] or tiles(shape, boxes)):
            raise AssertionError(f"the links leave gaps in {name}, or overlap")


def source_shapes(mappings: list[WeightMapping]) -> dict[str, Shape]:
    return {
        mapping.source.name: mapping.source.stored or mapping.source.shape for mapping in mappings
    }


def target_shapes(mappings: list[WeightMapping]) -> dict[str, Shape]:
    return {
        mapping.target.name: mapping.target.stored or mapping.target.shape for mapping in mappings
    }
