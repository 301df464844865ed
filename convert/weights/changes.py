"""Measure how far apart the weights of two models are, for `diff`."""

import math
import threading
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from olmo_hybrid.checkpoint.formats.streaming import RowJob, stream_models
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, reshaped
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.convert.weights.transforms import Chain

# A sum of this many float32 values keeps its digits, and the operands stay in the CPU's cache.
_BLOCK_SIZE = 1 << 16
# Each weight is held once for each model, in at most float32.
_BYTES_PER_VALUE = 8


class ParamSlice(NamedTuple):
    """Some weights of one model, with their mapping to the layout in which they are compared."""

    mapping: WeightMapping
    tensor: StoredTensor

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return rows of the slice, transformed and flattened. Row 0 is the slice's first."""
        source = self.mapping.source
        rows = reshaped(self.tensor, source.shape).read(source.start + start, source.start + stop)
        return self.mapping.transform.apply(source.select_columns(rows)).reshape(-1)

    def without_transform(self) -> "ParamSlice":
        return ParamSlice(replace(self.mapping, transform=Chain()), self.tensor)


ParamPairs = dict[str, list[tuple[ParamSlice, ParamSlice]]]
"""For each tensor's name, the slices of models A and B that hold the same weights."""


@dataclass
class Change:
    """The difference between some weights of A and B."""

    squared_difference: float = 0.0
    squared_norm: float = 0.0
    """Of A's values."""
    max_abs: float = 0.0
    is_rounding: bool = True
    """Whether one model holds exactly the other's values, downcast to a smaller dtype."""
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def relative(self) -> float:
        """The norm of the difference, divided by the norm of A's values."""
        if not self.squared_difference:
            return 0.0
        if not self.squared_norm:
            return math.inf
        return math.sqrt(self.squared_difference / self.squared_norm)

    def add(self, other: "Change") -> None:
        """Add the change of further weights. Several threads may call this at once."""
        with self._lock:
            self.squared_difference += other.squared_difference
            self.squared_norm += other.squared_norm
            self.max_abs = max(self.max_abs, other.max_abs)
            self.is_rounding &= other.is_rounding


def measure_changes(pairs: ParamPairs, progress: Progress | None) -> dict[str, Change]:
    """Read the weights of both models, and return the change of each tensor."""
    changes = {name: Change() for name in pairs}
    jobs = []
    tensors_a = []
    tensors_b = []
    for name, slices in pairs.items():
        for a, b in slices:
            jobs.append(_comparison_job(a, b, changes[name]))
            tensors_a.append(a.tensor)
            tensors_b.append(b.tensor)

    models = [list(dict.fromkeys(tensors_a)), list(dict.fromkeys(tensors_b))]
    stream_models(jobs, models, partial(progress, "Comparing") if progress else None)
    return changes


def _comparison_job(a: ParamSlice, b: ParamSlice, change: Change) -> RowJob:
    """Return the job that compares two slices and adds the result to `change`."""
    source_a = a.mapping.source
    source_b = b.mapping.source
    if source_a.sizes == source_b.sizes and a.mapping.transform == b.mapping.transform:
        # Weights that both models store in the same way need not be rearranged.
        a = a.without_transform()
        b = b.without_transform()
    rows_match = (
        source_a.rows == source_b.rows
        and a.mapping.transform.transposes == b.mapping.transform.transposes
    )
    # Reading is cheapest if the rows are cut where the smaller stored chunks end.
    leader = b if len(b.tensor.chunks) > len(a.tensor.chunks) else a
    source = leader.mapping.source

    def compare(start: int, stop: int) -> None:
        if rows_match:
            values_a = a.read(start - source.start, stop - source.start)
            values_b = b.read(start - source.start, stop - source.start)
        else:
            values_a = a.read(0, source_a.rows)
            values_b = b.read(0, source_b.rows)
        change.add(_measure(values_a, values_b))

    return RowJob(
        compare,
        reshaped(leader.tensor, source.shape),
        source.start,
        source.stop,
        bytes_per_row=_BYTES_PER_VALUE * source.values_per_row,
        row_multiple=math.lcm(a.mapping.transform.row_group, b.mapping.transform.row_group),
        in_one_piece=not rows_match,
    )


def _measure(a: np.ndarray, b: np.ndarray) -> Change:
    change = Change()
    with np.errstate(all="ignore"):
        for start in range(0, a.size, _BLOCK_SIZE):
            block = slice(start, start + _BLOCK_SIZE)
            values_a = a[block].astype(np.float32, copy=False)
            values_b = b[block].astype(np.float32, copy=False)
            difference = values_b - values_a
            squared_norm = float(np.einsum("i,i", values_a, values_a))
            max_abs = float(max(difference.max(), -difference.min()))
            if not math.isfinite(squared_norm + max_abs):
                difference = _non_finite_difference(values_a, values_b)
                finite_values = values_a[np.isfinite(values_a)]
                squared_norm = float(np.square(finite_values, dtype=np.float64).sum())
                max_abs = float(np.abs(difference).max())

            change.squared_norm += squared_norm
            if max_abs:
                change.squared_difference += float(np.einsum("i,i", difference, difference))
                change.max_abs = max(change.max_abs, max_abs)
                if change.is_rounding:
                    change.is_rounding = _is_downcast(a[block], b[block])
    return change


def _non_finite_difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `b - a`, but zero where both have the same non-finite value, and never NaN.

    A healthy model may have an `A_log` of minus infinity.
    """
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    difference = np.nan_to_num(b - a, nan=np.inf, posinf=np.inf, neginf=np.inf)
    return np.where(is_same, 0, difference)


def _is_downcast(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether one array is the other one, rounded to another dtype."""
    if a.dtype == b.dtype:
        return False
    smaller, larger = sorted((a, b), key=lambda values: values.itemsize)
    return larger.astype(smaller.dtype).tobytes() == smaller.tobytes()
