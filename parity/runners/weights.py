"""Work out what an export's weights should be, and compare them with what was loaded."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from olmo_hybrid.checkpoint.formats.dtypes import DTYPES
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, main_dtype
from olmo_hybrid.checkpoint.parallel import Task, run_tasks
from olmo_hybrid.checkpoint.storage.folders import cores
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.convert.weights.transforms import Chain, Transform
from olmo_hybrid.parity.runners.base import Weights
from olmo_hybrid_ref.reference import Rounding


@dataclass(eq=False)
class LazyWeights(Mapping[str, Tensor]):
    """Weights that are made on request, so that a layer's experts are never all in memory."""

    names: Collection[str]
    make: Callable[[str], Tensor]

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.names:
            raise KeyError(name)
        return self.make(name)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True)
class Precision:
    """The dtypes that a model's weights were rounded to."""

    usual: np.dtype
    by_name: Mapping[str, np.dtype]
    """A tensor that is not listed has the usual dtype."""

    @classmethod
    def of_files(cls, tensors: dict[str, StoredTensor]) -> "Precision":
        """Return the precision of stored tensors."""
        usual = DTYPES[main_dtype(tensors)]
        return cls(usual, {name: _true_dtype(tensor, usual) for name, tensor in tensors.items()})

    @classmethod
    def of_module(cls, model: torch.nn.Module) -> "Precision":
        """Return the precision of a model in memory. It may have been upcast, so values decide."""
        weights = dict(model.named_parameters())
        matrices = [weight for weight in weights.values() if weight.ndim > 1]
        usual = "float32"
        for dtype in DTYPES:
            if all(_fits_in(dtype, matrix) for matrix in matrices):
                usual = dtype
                break
        by_name = {
            name: DTYPES["float32"]
            for name, weight in weights.items()
            if weight.ndim == 1 and not _fits_in(usual, weight)
        }
        return cls(DTYPES[usual], by_name)

    def dtype(self, name: str) -> np.dtype:
        return self.by_name.get(name, self.usual)

    def rounding(self, mappings: Iterable[WeightMapping]) -> dict[str, Rounding]:
        """Return how to round each source tensor, so that it equals the tensor that it maps to."""
        return {
            mapping.source.name: Rounding(self.dtype(mapping.target.name), mapping.transform.shift)
            for mapping in mappings
        }


def _true_dtype(tensor: StoredTensor, usual: np.dtype) -> np.dtype:
    # transformers upcasts `A_log` when it loads a bfloat16 model, and then saves it as float32.
    if tensor.dtype != usual and len(tensor.shape) == 1 and tensor.nbytes:
        values = tensor.read_all().astype(np.float32)
        with np.errstate(over="ignore"):
            if np.array_equal(values.astype(usual).astype(np.float32), values):
                return min(usual, tensor.dtype, key=lambda dtype: dtype.itemsize)
    return tensor.dtype


def _fits_in(dtype_name: str, weight: Tensor) -> bool:
    dtype = getattr(torch, dtype_name)
    return weight.dtype == dtype or torch.equal(weight.to(dtype).to(weight.dtype), weight)


def transformed(transform: Transform, values: Tensor) -> Tensor:
    """Apply one of the converter's numpy transforms to a torch tensor."""
    if transform == Chain():
        return values
    return torch.from_numpy(transform.apply(values.cpu().numpy())).to(values.device)


def identical(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors of one shape have exactly the same values."""
    if first.is_cuda:
        return torch.equal(first, second)
    # numpy compares with vector instructions, several times faster than torch.equal.
    return all(
        np.array_equal(first_rows.numpy(), second_rows.numpy())
        for first_rows, second_rows in zip(first.split(256), second.split(256), strict=True)
    )


def differing_weights(
    mappings: Sequence[WeightMapping], source: Weights, loaded: Weights
) -> list[str]:
    """Return the names of the loaded tensors that are absent, misshapen or not the source's."""
    wrong: set[str] = set()

    def compare(mapping: WeightMapping) -> None:
        if not _matches(mapping, source, loaded):
            wrong.add(mapping.target.name)

    run_tasks((Task(partial(compare, mapping)) for mapping in mappings), cores())
    names = dict.fromkeys(mapping.target.name for mapping in mappings)
    return [name for name in names if name in wrong]


def _matches(mapping: WeightMapping, source: Weights, loaded: Weights) -> bool:
    weight = loaded.get(mapping.target.name)
    target = mapping.target
    if weight is None or weight.shape != (target.stored or target.shape):
        return False
    _, sizes = mapping.source.box
    rows = target.select_columns(weight.reshape(target.shape)[target.start : target.stop])
    rows = rows.reshape(sizes[::-1] if mapping.transform.transposes else sizes)
    # Undo the transform on the loaded values. Applying a shift to the source's would round them.
    restored = transformed(mapping.transform.inverse(), rows)
    return identical(_source_values(mapping, source), restored)


def expected_weight(mappings: Iterable[WeightMapping], name: str, source: Weights) -> Tensor:
    """Return what the export's tensor `name` should be."""
    relevant = [mapping for mapping in mappings if mapping.target.name == name]
    pieces = [
        transformed(mapping.transform, _source_values(mapping, source)) for mapping in relevant
    ]
    return torch.cat(pieces).reshape(relevant[0].target.shape)


def _source_values(mapping: WeightMapping, source: Weights) -> Tensor:
    piece = mapping.source
    return piece.select_columns(source[piece.name].view(piece.shape)[piece.start : piece.stop])
