"""How far the values of two models are apart, read a band at a time."""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from olmo_hybrid.checkpoint.formats.tensors import (
    StoredTensor,
    locate_large_chunks,
    reshaped,
    verify_all,
    workers_for,
)
from olmo_hybrid.checkpoint.parallel import Progress, Task, run_tasks
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.convert.weights.transforms import Chain

# Sums of this many float32 values keep their digits, and the operands stay in the CPU's cache.
_BLOCK = 1 << 16


class ParamSlice(NamedTuple):
    """One model's share of some weights: where it stores them, and how they are laid out."""

    mapping: WeightMapping
    tensor: StoredTensor

    def values(self, start: int, stop: int) -> np.ndarray:
        """Rows of the span."""
        span = self.mapping.source
        rows = reshaped(self.tensor, span.shape).read(span.start + start, span.start + stop)
        return self.mapping.transform.apply(span.across(rows)).reshape(-1)


@dataclass
class Change:
    squared_change: float = 0.0
    squared_size: float = 0.0
    max_abs: float = 0.0
    is_rounding: bool = True
    """The narrower side holds just what its dtype makes of the wider."""
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def relative(self) -> float:
        if not self.squared_change:
            return 0.0
        return math.sqrt(self.squared_change / self.squared_size) if self.squared_size else math.inf

    def include(self, other: "Change") -> None:
        with self._lock:
            self.squared_change += other.squared_change
            self.squared_size += other.squared_size
            self.max_abs = max(self.max_abs, other.max_abs)
            self.is_rounding &= other.is_rounding


def measure_changes(
    pairs: dict[str, list[tuple[ParamSlice, ParamSlice]]], progress: Progress | None
) -> dict[str, Change]:
    changes = {name: Change() for name in pairs}
    pairs = {name: [_simplified(*pair) for pair in group] for name, group in pairs.items()}
    halves = [pair for group in pairs.values() for pair in group]
    sides = [
        list(dict.fromkeys(half.tensor for half in side)) for side in zip(*halves, strict=True)
    ]
    for tensors in sides:
        locate_large_chunks(tensors)

    def compare(name: str, a: ParamSlice, b: ParamSlice, rows_a: tuple, rows_b: tuple) -> None:
        changes[name].include(_change(a.values(*rows_a), b.values(*rows_b)))

    tasks = [
        Task(partial(compare, name, a, b, *rows), 8 * size)
        for name, group in pairs.items()
        for a, b in group
        for *rows, size in _bands(a, b)
    ]
    total, workers = sum(task.nbytes for task in tasks), max(map(workers_for, sides))
    run_tasks(tasks, workers, progress and (lambda done: progress("Comparing", done, total)))
    verify_all((tensor for tensors in sides for tensor in tensors), workers)
    return changes


def _simplified(a: ParamSlice, b: ParamSlice) -> tuple[ParamSlice, ParamSlice]:
    """What both store alike needs no rearranging."""
    if (a.mapping.source.box[1], a.mapping.transform) != (
        b.mapping.source.box[1],
        b.mapping.transform,
    ):
        return a, b
    first, second = (
        ParamSlice(replace(half.mapping, transform=Chain()), half.tensor) for half in (a, b)
    )
    return first, second


def _bands(a: ParamSlice, b: ParamSlice) -> Iterator[tuple[tuple[int, int], tuple[int, int], int]]:
    """Rows of each that hold the same weights, and how many those are."""
    ours, theirs = a.mapping.source, b.mapping.source
    if ours.rows != theirs.rows or a.mapping.transform.transposes != b.mapping.transform.transposes:
        yield (0, ours.rows), (0, theirs.rows), ours.size
        return
    group = math.lcm(a.mapping.transform.row_group, b.mapping.transform.row_group)
    # The side with more chunks has more to gain from bands that end where those do.
    lead = max(a, b, key=lambda half: len(half.tensor.chunks))
    span = lead.mapping.source
    for start, stop in reshaped(lead.tensor, span.shape).row_chunks(span.start, span.stop, group):
        rows = (start - span.start, stop - span.start)
        yield rows, rows, (stop - start) * (span.size // span.rows)


def _change(a: np.ndarray, b: np.ndarray) -> Change:
    change = Change()
    narrow, wide = sorted((a, b), key=lambda values: values.itemsize)
    with np.errstate(all="ignore"):
        for at in range(0, a.size, _BLOCK):
            block = slice(at, at + _BLOCK)
            ours, theirs = (v[block].astype(np.float32, copy=False) for v in (a, b))
            size, gap = float(np.einsum("i,i", ours, ours)), theirs - ours
            largest = float(max(gap.max(), -gap.min()))
            if not math.isfinite(size + largest):
                # An A_log of minus infinity is sound, and no change where both have it.
                same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
                gap = np.where(
                    same, 0, np.nan_to_num(gap, nan=np.inf, posinf=np.inf, neginf=np.inf)
                )
                size = float(np.square(ours[np.isfinite(ours)], dtype=np.float64).sum())
                largest = float(np.abs(gap).max())
            change.squared_size += size
            if largest:
                change.squared_change += float(np.einsum("i,i", gap, gap))
                change.max_abs = max(change.max_abs, largest)
                change.is_rounding = change.is_rounding and (
                    a.dtype != b.dtype
                    and wide[block].astype(narrow.dtype).tobytes() == narrow[block].tobytes()
                )
    return change
