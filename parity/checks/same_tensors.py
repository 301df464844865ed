"""Compare the tensors of two native checkpoints by name, where no weight mapping covers them."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, at_least_1d, reshaped
from olmo_hybrid.parity.results import CheckResult


def check_same_tensors(
    names: Iterable[str],
    original: Mapping[str, StoredTensor],
    other: Mapping[str, StoredTensor],
    dtype: np.dtype,
) -> CheckResult:
    """Check that both checkpoints have these tensors, with the same values in `dtype`."""
    result = CheckResult("weights")
    for name in sorted(names):
        layer = int(name.split(".")[1]) if name.startswith("blocks.") else None
        if name not in original or name not in other:
            result.fail(name, f"only one of the two has {name}", layer)
        elif not _are_equal(at_least_1d(original[name]), at_least_1d(other[name]), dtype):
            result.fail(name, f"{name} is not the source's", layer)
    return result


def _are_equal(first: StoredTensor, second: StoredTensor, dtype: np.dtype) -> bool:
    if first.is_flat:
        first, second = second, first
    if second.is_flat and math.prod(first.shape) == math.prod(second.shape):
        second = reshaped(second, first.shape)
    if first.shape != second.shape:
        return False
    # Only a float32 tensor is rounded, as it is when the two models run.
    dtypes = [dtype if tensor.dtype.itemsize == 4 else tensor.dtype for tensor in (first, second)]
    for start, stop in first.row_chunks(0, first.shape[0]):
        first_rows = first.read(start, stop).astype(dtypes[0]).astype(np.float32)
        second_rows = second.read(start, stop).astype(dtypes[1]).astype(np.float32)
        if not np.array_equal(first_rows, second_rows):
            return False
    first.verify()
    second.verify()
    return True
