"""Tell from a small sample of their weights whether two checkpoints share a training history."""

import hashlib
import math

import numpy as np

from olmo_hybrid.checkpoint.formats.tensors import StoredTensor

MIN_CORRELATION = 0.1
"""Independent runs correlate by about 0.01, and a fine-tuned model and its base by 0.99."""

_MATRICES = 8
_VALUES_PER_MATRIX = 1 << 14


class RelatednessCheck:
    """Compares each step of an average with those before it."""

    def __init__(self) -> None:
        self._first: tuple[str, np.ndarray] | None = None
        self._names: dict[tuple[str, bytes], str] = {}

    def warnings(self, name: str, identity: str, tensors: dict[str, StoredTensor]) -> list[str]:
        """Return a warning if the step was seen before, or looks unrelated to the first."""
        sample = sample_weights(tensors)
        key = (identity, hashlib.sha256(sample.tobytes()).digest())
        if key in self._names:
            return [
                f"The same step was given twice, as {self._names[key]} and as {name}, so it "
                "counts twice. If that is a mistake, run again with the step that you meant."
            ]
        self._names[key] = name
        if self._first is None:
            self._first = (name, sample)
        first_name, first_sample = self._first
        found = correlation(first_sample, sample)
        if found >= MIN_CORRELATION:
            return []
        return [
            f"{first_name} and {name} look unrelated: their weights correlate by only {found:.2f}. "
            "The mean of models that were trained from different seeds is not a working model."
        ]


def sample_weights(tensors: dict[str, StoredTensor]) -> np.ndarray:
    """Return the first values of a few large matrices, each with mean 0 and variance 1.

    Vectors are left out, since norm weights start at one whatever the seed.
    """
    sizes = {
        name: math.prod(tensor.shape)
        for name, tensor in tensors.items()
        if name.startswith("blocks.") and len(tensor.shape) >= 2 and tensor.nbytes
    }
    largest = max(sizes.values(), default=0)
    names = sorted(name for name, size in sizes.items() if 4 * size >= largest)
    samples = [np.zeros(0)]
    for name in names[:: max(1, math.ceil(len(names) / _MATRICES))]:
        tensor = tensors[name]
        rows = math.ceil(_VALUES_PER_MATRIX / math.prod(tensor.shape[1:]))
        values = tensor.read(0, min(rows, tensor.shape[0])).reshape(-1)[:_VALUES_PER_MATRIX]
        values = values.astype(np.float64)
        samples.append((values - values.mean()) / (values.std() or 1.0))
    return np.concatenate(samples)


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the correlation of two samples, or 1 if either is constant and so tells nothing."""
    norms = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / norms) if norms else 1.0
