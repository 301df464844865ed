"""Links: reversible statements that rows of one tensor are rows of another, rearranged."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from olmo_hybrid.checkpoint.formats.tensors import Shape, tiles

from .transforms import Chain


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

    @property
    def size(self) -> int:
        return self.rows * self.row_size

    @property
    def box(self) -> tuple[Shape, Shape]:
        """Its offsets and sizes."""
        return (self.start, *(0 for _ in self.shape[1:])), (self.rows, *self.shape[1:])

    def part(self, start: int, rows: int) -> "Span":
        return replace(self, start=self.start + start, stop=self.start + start + rows)


@dataclass(frozen=True)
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
        if others or not tiles(shape, [span.box for span in parts if span.size]):
            raise AssertionError(f"the links leave gaps in {name}, or overlap")


def source_shapes(links: list[Link]) -> dict[str, Shape]:
    return {link.source.name: link.source.shape for link in links}


def target_shapes(links: list[Link]) -> dict[str, Shape]:
    return {link.target.name: link.target.shape for link in links}
