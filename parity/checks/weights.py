"""Are the loaded weights exactly the source's, as the export's dtype rounds them?"""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from olmo_hybrid.checkpoint.errors import join_names
from olmo_hybrid.checkpoint.formats.dtypes import DTYPES
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, main_dtype
from olmo_hybrid.checkpoint.parallel import Task, run_tasks
from olmo_hybrid.checkpoint.storage.folders import cores
from olmo_hybrid.convert.hf.model import layer_of
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.convert.weights.transforms import Chain, Transform
from olmo_hybrid.parity.findings import CONVERT_AGAIN, Diagnosis, Finding, Outcome
from olmo_hybrid.parity.runners.base import Weights
from olmo_hybrid_ref.reference import Rounding


def roundings(
    mappings: list[WeightMapping], dtypes: dict[str, np.dtype], otherwise: np.dtype
) -> dict[str, Rounding]:
    """How each native tensor is rounded on its way into the export."""
    return {
        mapping.source.name: Rounding(
            dtypes.get(mapping.target.name, otherwise), mapping.transform.shift
        )
        for mapping in mappings
    }


def precisions(tensors: dict[str, StoredTensor]) -> tuple[dict[str, np.dtype], np.dtype]:
    """The dtype that each tensor was rounded to, and the usual one."""
    usual = DTYPES[main_dtype(tensors)]
    return {name: _precision(tensor, usual) for name, tensor in tensors.items()}, usual


def _precision(tensor: StoredTensor, usual: np.dtype) -> np.dtype:
    # transformers widens `A_log` as it loads a bfloat16 model, and saves it wide but still rounded.
    if tensor.dtype != usual and len(tensor.shape) == 1 and tensor.nbytes:
        values = tensor.read_all().astype(np.float32)
        with np.errstate(over="ignore"):
            if np.array_equal(values.astype(usual).astype(np.float32), values):
                return min(usual, tensor.dtype, key=lambda dtype: dtype.itemsize)
    return tensor.dtype


def transformed(transform: Transform, values: Tensor) -> Tensor:
    if transform == Chain():
        return values
    return torch.from_numpy(transform.apply(values.cpu().numpy())).to(values.device)


def identical(ours: Tensor, theirs: Tensor) -> bool:
    if ours.is_cuda:
        return torch.equal(ours, theirs)
    # numpy compares with vector instructions, several times faster than torch.equal.
    return all(
        np.array_equal(a.numpy(), b.numpy())
        for a, b in zip(ours.split(256), theirs.split(256), strict=True)
    )


def differing_weights(
    mappings: Iterable[WeightMapping], source: Weights, loaded: Weights
) -> list[str]:
    """The export's tensors that are absent, misshapen or not the source's."""
    every, wrong = list(mappings), set()

    def compare(mapping: WeightMapping) -> None:
        theirs, sizes = loaded.get(mapping.target.name), mapping.source.box[1]
        if theirs is not None and theirs.shape == mapping.target.shape:
            rows = theirs[mapping.target.start : mapping.target.stop]
            rows = rows.reshape(sizes[::-1] if mapping.transform.transposes else sizes)
            # Compared as the model uses them: taking a shift off again would round.
            if identical(
                _source_values(mapping, source), transformed(mapping.transform.inverse(), rows)
            ):
                return
        wrong.add(mapping.target.name)

    run_tasks((Task(partial(compare, mapping)) for mapping in every), cores())
    return [
        name for name in dict.fromkeys(mapping.target.name for mapping in every) if name in wrong
    ]


def expected_weight(mappings: Iterable[WeightMapping], name: str, source: Weights) -> Tensor:
    """What the export's tensor of that name should be."""
    own = [mapping for mapping in mappings if mapping.target.name == name]
    pieces = [transformed(mapping.transform, _source_values(mapping, source)) for mapping in own]
    return torch.cat(pieces).reshape(own[0].target.shape)


def _source_values(mapping: WeightMapping, source: Weights) -> Tensor:
    span = mapping.source
    return span.across(source[span.name].view(span.shape)[span.start : span.stop])


def differing_rows(tokens: range, ours: Tensor | None, theirs: Tensor | None) -> list[int]:
    """In a band of the embeddings or the head, of which the export may have trimmed the padding."""
    if ours is None or theirs is None or identical(ours[: len(theirs)], theirs):
        return []
    unequal = (ours[: len(theirs)] != theirs).any(-1)
    return (tokens.start + unequal.nonzero().flatten()).tolist()


def table_faults(name: str, rows: list[int], *, wrongly_tied: bool = False) -> Iterator[Outcome]:
    if not rows:
        return
    message = (
        f"{name} differs from the source's in {len(rows):,} of its rows "
        f"({join_names(map(str, rows), 4)})"
    )
    yield Finding("weights", None, name, message)
    if wrongly_tied:
        fix = "Set tie_word_embeddings to false, and store the source's head."
        yield Diagnosis(None, "tied embeddings", "the head is the embeddings", fix)
    else:
        yield Diagnosis(None, "damaged tensor", message, CONVERT_AGAIN)


def weight_faults(names: Iterable[str]) -> Iterator[Outcome]:
    for name in names:
        yield Finding("weights", layer_of(name), name, f"{name} is not the source's")
        if layer_of(name) is None:
            yield Diagnosis(None, "damaged tensor", f"{name} is not the source's", CONVERT_AGAIN)


def check_all_placed(
    mappings: Iterable[WeightMapping], source_names: Iterable[str]
) -> Iterator[Outcome]:
    for name in sorted(set(source_names) - {mapping.source.name for mapping in mappings}):
        message = f"the source's {name} has no place in the export"
        yield Finding("weights", layer_of(name), name, message)
