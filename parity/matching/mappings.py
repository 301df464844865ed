"""Turn matched lines into the weight mappings that the rest of parity uses."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from olmo_hybrid.convert.weights.mapping import TensorSlice, WeightMapping
from olmo_hybrid.convert.weights.transforms import Chain, Permute, Shift, Transpose
from olmo_hybrid.parity.matching.lines import Lines, Match

_STRAY_FRACTION = 0.05


class Run(NamedTuple):
    """Consecutive lines of the port that equal consecutive lines of the source."""

    source_start: int
    port_start: int
    num_lines: int
    order: tuple[int, ...]
    """How the source's lines are reordered within each group of this many, if they are."""


def split_runs(match: Match, num_experts: int = 1) -> Iterator[Run]:
    """Yield the runs of a match. None goes beyond one expert, so each is small enough to read."""
    source = match.source_indices
    port = match.port_indices
    ends_run = np.diff(port) != 1
    for lines, indices in ((match.source, source), (match.port, port)):
        if lines.stride > 1:
            ends_run |= np.diff(indices // lines.stride) != 0
    if match.source.blocks % num_experts == 0:
        ends_run |= np.diff(source // (match.source.count // num_experts)) != 0
    # Lines that are pieces of a vector are not rows, so `Permute` cannot reorder them.
    if _is_vector(match):
        ends_run |= np.diff(source) != 1

    boundaries = [0, *(np.flatnonzero(ends_run) + 1).tolist(), len(port)]
    for start, stop in pairwise(boundaries):
        while start < stop:
            indices = _longest_range(source[start:stop])
            first = int(indices.min())
            yield Run(first, int(port[start]), len(indices), _repeating_order(indices - first))
            start += len(indices)


def to_mappings(match: Match, layer: int | None, num_experts: int) -> Iterator[WeightMapping]:
    """Yield a mapping for each run of a match."""
    is_vector = _is_vector(match)
    for run in split_runs(match, num_experts):
        order = run.order or match.source.order
        transform = Chain()
        # A permutation reorders rows, so columns are transposed before it and back after it.
        if order or match.source.stride == 1 or match.port.stride == 1:
            if match.source.stride > 1:
                transform = transform.then(Transpose())
            if order:
                transform = transform.then(Permute(order))
            if match.port.stride > 1:
                transform = transform.then(Transpose())
        if match.encoding.shift:
            transform = transform.then(Shift(match.encoding.shift))
        source = _slice(match.source, run.source_start, run.num_lines, as_vector=is_vector)
        target = _slice(match.port, run.port_start, run.num_lines, as_vector=is_vector)
        yield WeightMapping(source, target, transform, layer)


def has_stray_lines(match: Match) -> bool:
    """Return whether a few lines have changed places, which no layout explains.

    The outputs would miss that in a table of which the input reads only some rows.
    """
    for run in split_runs(match):
        num_moved = np.count_nonzero(np.array(run.order) != np.arange(len(run.order)))
        if len(run.order) == run.num_lines and 0 < num_moved < _STRAY_FRACTION * run.num_lines:
            return True
    return False


def describe_transform(transform: Chain) -> str:
    """Return what a transform does in a few words. That is no text if it does nothing."""
    words = []
    if transform.transposes:
        words.append("transposed")
    for step in transform.steps:
        if isinstance(step, Permute):
            words.append(f"permuted in groups of {len(step.order)}")
    if transform.shift:
        words.append(f"{'plus' if transform.shift > 0 else 'minus'} {abs(transform.shift):g}")
    return ", ".join(words)


def _is_vector(match: Match) -> bool:
    if match.source.order:
        return True
    return len(match.source.shape) == 1 and len(match.port.shape) == 1


def _longest_range(indices: np.ndarray) -> np.ndarray:
    """Return the longest start of `indices` that has each number of some range exactly once."""
    _, firsts = np.unique(indices, return_index=True)
    is_first = np.zeros(len(indices), bool)
    is_first[firsts] = True
    spans = np.maximum.accumulate(indices) - np.minimum.accumulate(indices)
    is_range = np.logical_and.accumulate(is_first) & (spans == np.arange(len(indices)))
    return indices[: np.flatnonzero(is_range)[-1] + 1]


def _repeating_order(order: np.ndarray) -> tuple[int, ...]:
    """Return the shortest permutation that gives `order` when it is applied to each group."""
    moves = order - np.arange(len(order))
    if not moves.any():
        return ()
    for size in range(2, len(order)):
        if len(order) % size == 0 and (moves.reshape(-1, size) == moves[:size]).all():
            return tuple(order[:size].tolist())
    return tuple(order.tolist())


def _slice(lines: Lines, start: int, count: int, *, as_vector: bool) -> TensorSlice:
    """Return the slice that holds `count` lines from `start`."""
    columns = None
    shape: tuple[int, ...]
    if as_vector:
        shape = (math.prod(lines.shape),)
        rows = (start * lines.length, (start + count) * lines.length)
    elif lines.stride == 1:
        shape = (lines.count, lines.length)
        rows = (start, start + count)
    else:
        block, column = divmod(start, lines.stride)
        shape = (lines.blocks * lines.length, lines.stride)
        rows = (block * lines.length, (block + 1) * lines.length)
        columns = (column, column + count)
    stored = None if shape == lines.shape else lines.shape
    return TensorSlice(lines.name, shape, *rows, columns, stored)
