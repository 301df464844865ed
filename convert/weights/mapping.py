"""A weight mapping says which rows of one tensor become which rows of another, and how."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from olmo_hybrid.checkpoint.formats.tensors import Shape, covers_exactly
from olmo_hybrid.convert.weights.transforms import Chain


@dataclass(frozen=True, slots=True)
class TensorSlice:
    """`tensor.view(shape)[start:stop]`, and perhaps only some of its columns."""

    name: str
    shape: Shape
    start: int
    stop: int
    columns: tuple[int, int] | None = None
    """The start and stop of the columns, if the slice does not have them all."""
    stored: Shape | None = None
    """The shape in which the tensor is stored, if that is not `shape`."""

    @classmethod
    def whole(cls, name: str, *shape: int) -> "TensorSlice":
        """Return the slice that is all of a tensor."""
        return cls(name, shape, 0, shape[0])

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def row_size(self) -> int:
        """The number of values in a full row of the tensor."""
        return math.prod(self.shape[1:])

    @property
    def values_per_row(self) -> int:
        """The number of values in a row of the slice."""
        if self.columns:
            return self.columns[1] - self.columns[0]
        return self.row_size

    @property
    def size(self) -> int:
        """The number of values in the slice."""
        return self.rows * self.values_per_row

    @property
    def offsets(self) -> Shape:
        """Where the slice starts, along each axis."""
        if self.columns:
            return (self.start, self.columns[0])
        return (self.start, *(0 for _ in self.shape[1:]))

    @property
    def sizes(self) -> Shape:
        """The shape of the slice itself."""
        if self.columns:
            return (self.rows, self.values_per_row)
        return (self.rows, *self.shape[1:])

    @property
    def box(self) -> tuple[Shape, Shape]:
        """Its offsets and sizes."""
        return self.offsets, self.sizes

    def part(self, start: int, rows: int) -> "TensorSlice":
        """Return some rows of the slice. `start` counts from the slice's first row."""
        start += self.start
        return TensorSlice(self.name, self.shape, start, start + rows, self.columns, self.stored)

    def select_columns(self, rows: Any) -> Any:
        """Return the slice's columns of full rows, which may be a numpy array or a torch tensor."""
        if self.columns:
            return rows[:, self.columns[0] : self.columns[1]]
        return rows


@dataclass(frozen=True, slots=True)
class WeightMapping:
    """`target = transform(source)`. Several mappings together split or concatenate a tensor."""

    source: TensorSlice
    target: TensorSlice
    transform: Chain
    layer: int | None
    role: str = ""
    """The weight's name within its mixer or MLP, such as `w_q.weight`."""

    def reversed(self) -> "WeightMapping":
        """Return the mapping for the other direction."""
        return WeightMapping(
            self.target, self.source, self.transform.inverse(), self.layer, self.role
        )


def check_coverage(mappings: list[WeightMapping], padding: list[TensorSlice]) -> None:
    """Raise unless the mappings and the padding fill every value of each target exactly once."""
    # These are sets, since a tied weight that is stored twice has two mappings to one slice.
    slices_by_tensor = defaultdict(set)
    for mapping in mappings:
        if mapping.source.size != mapping.target.size:
            raise AssertionError(f"{mapping.source} and {mapping.target} differ in size")
        slices_by_tensor[mapping.target.name].add(mapping.target)
    for padded in padding:
        slices_by_tensor[padded.name].add(padded)

    for name, slices in slices_by_tensor.items():
        shapes = {tensor_slice.shape for tensor_slice in slices}
        boxes = [tensor_slice.box for tensor_slice in slices if tensor_slice.rows]
        if len(shapes) > 1 or not covers_exactly(shapes.pop(), boxes):
            raise AssertionError(f"the mappings leave gaps in {name}, or overlap")


def source_shapes(mappings: list[WeightMapping]) -> dict[str, Shape]:
    """Return the name and stored shape of each tensor that the mappings read."""
    return {
        mapping.source.name: mapping.source.stored or mapping.source.shape for mapping in mappings
    }


def target_shapes(mappings: list[WeightMapping]) -> dict[str, Shape]:
    """Return the name and stored shape of each tensor that the mappings write."""
    return {
        mapping.target.name: mapping.target.stored or mapping.target.shape for mapping in mappings
    }
