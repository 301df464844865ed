"""Reduce weight gradients to small sketches, so that two models' can be compared in little memory.

A sketch is the gradient times a fixed random matrix with a few columns. Every value of the
gradient counts in it, and it keeps the size of a difference to within a small factor.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.convert.weights.transforms import Chain, Shift
from olmo_hybrid.parity.runners.base import Weights
from olmo_hybrid.parity.runners.weights import transformed

_NUM_COLUMNS = 16


class Sketches:
    """The sketches of one model's weight gradients in one stage. `add` is a `GradientSink`."""

    def __init__(self, mappings: Iterable[WeightMapping]) -> None:
        """`mappings` lead from this model's weights to the original's."""
        self.by_position: dict[int, Tensor] = {}
        """By the position of its mapping, in the order in which the backward pass came to them."""
        self._mappings: dict[str, list[tuple[int, WeightMapping]]] = defaultdict(list)
        # If they were made on demand, the sketches would split up the memory that each gradient
        # frees, and the process would grow by the size of all the experts' gradients.
        self._sketches: list[Tensor] = []
        for position, mapping in enumerate(mappings):
            self._mappings[mapping.source.name].append((position, mapping))
            num_columns = min(mapping.target.values_per_row, _NUM_COLUMNS)
            self._sketches.append(torch.zeros(mapping.target.rows, num_columns, device="cpu"))

    def add(self, name: str, gradient: Tensor, first_row: int) -> None:
        """Add the gradient of some rows of the weight `name`."""
        gradient = torch.atleast_1d(gradient.detach())
        first_value = first_row * math.prod(gradient.shape[1:])
        for position, mapping in self._mappings.get(name, ()):
            piece = mapping.source
            # A mapping may view the tensor in another shape, and so count its rows differently.
            offset = first_value // piece.row_size
            start = max(piece.start, offset)
            stop = min(piece.stop, offset + gradient.numel() // piece.row_size)
            if start >= stop:
                continue
            rows = gradient.reshape(-1, *piece.shape[1:])[start - offset : stop - offset]
            self._add_rows(position, mapping, piece.select_columns(rows), start - piece.start)

    def _add_rows(self, position: int, mapping: WeightMapping, rows: Tensor, start: int) -> None:
        target = mapping.target
        # Adding a constant to a weight does not change its gradient.
        steps = tuple(step for step in mapping.transform.steps if not isinstance(step, Shift))
        if steps:
            assert len(rows) == mapping.source.rows, "a rearranged gradient must come whole"
            transposes = mapping.transform.transposes
            rows = rows.reshape(target.sizes[::-1] if transposes else target.sizes)
            rows = transformed(Chain(steps), rows)
        start = start * mapping.source.values_per_row // target.values_per_row
        rows = rows.reshape(-1, target.values_per_row)
        if rows.shape[1] > _NUM_COLUMNS:
            rows = rows @ _projection(rows.shape[1]).to(rows)
        sketch = self.by_position.setdefault(position, self._sketches[position])
        sketch[start : start + len(rows)] += rows.cpu()


@lru_cache(maxsize=16)
def _projection(num_rows: int) -> Tensor:
    generator = torch.Generator().manual_seed(num_rows)
    return torch.randn(num_rows, _NUM_COLUMNS, generator=generator) / math.sqrt(_NUM_COLUMNS)


@dataclass
class GradientDifference:
    """Sums over the values of one gradient in both models."""

    squared_error: float = 0.0
    squared_expected: float = 0.0
    squared_actual: float = 0.0
    product: float = 0.0
    num_values: int = 0

    def add(self, expected: Tensor | None, actual: Tensor | None, num_values: int) -> None:
        """Add a part of the gradient. None stands for a gradient that autograd never made."""
        zero = torch.zeros((), dtype=torch.float64)
        first = zero if expected is None else expected.cpu().double().flatten()
        second = zero if actual is None else actual.cpu().double().flatten()
        self.squared_error += float((second - first).square().sum())
        self.squared_expected += float(first.square().sum())
        self.squared_actual += float(second.square().sum())
        self.product += float((first * second).sum())
        self.num_values += num_values

    @property
    def error(self) -> float:
        """The norm of the difference."""
        return math.sqrt(self.squared_error)

    @property
    def relative(self) -> float:
        """The norm of the difference, divided by the norm of the original's gradient."""
        if self.squared_error == 0:
            return 0.0
        if self.squared_expected == 0:
            # All of the other gradient is error.
            return self.squared_error / self.squared_actual
        return math.sqrt(self.squared_error / self.squared_expected)

    def scale(self, rtol: float) -> float | None:
        """Return the factor between the gradients, if that is all that they differ by."""
        if not (self.squared_expected > 0 and self.squared_actual > 0):
            return None
        factor = self.product / self.squared_expected
        unexplained = self.squared_actual - factor * self.product
        is_scaled = unexplained <= min(rtol**2 * self.squared_actual, self.squared_error / 100)
        return factor if is_scaled else None


def pair_equal_weights(
    mappings: Sequence[WeightMapping],
    source: Weights,
    expected: dict[int, Tensor],
    actual: dict[int, Tensor],
    rtol: float,
) -> dict[int, Tensor]:
    """Return `actual`, with the sketches of equal vectors reordered if they then all agree.

    A port's weights are matched by value. That cannot tell apart two norms that are still all ones,
    but their gradients can.
    """
    groups = defaultdict(list)
    for position, mapping in enumerate(mappings):
        piece = mapping.source
        weight = source.get(piece.name)
        if isinstance(weight, Tensor) and len(piece.shape) == 1:
            groups[tuple(weight.flatten()[piece.start : piece.stop].tolist())].append(position)

    def agree(first: int, second: int) -> bool:
        difference = GradientDifference()
        difference.add(expected.get(first), actual.get(second), num_values=0)
        return difference.relative < rtol

    partners = {}
    for group in groups.values():
        found: dict[int, int] = {}
        for position in group:
            free = (other for other in group if other not in found and agree(position, other))
            partner = next(free, None)
            if partner is not None:
                found[partner] = position
        if len(found) == len(group):
            partners.update(found)
    return {partners.get(position, position): sketch for position, sketch in actual.items()}
