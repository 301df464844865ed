"""Are the loaded weights exactly the source's, as the export's dtype rounds them?"""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from olmo_hybrid.checkpoint.errors import listed
from olmo_hybrid.checkpoint.formats.dtypes import DTYPES
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, main_dtype
from olmo_hybrid.checkpoint.parallel import Task, run_tasks
from olmo_hybrid.checkpoint.storage.folders import cores
from olmo_hybrid.convert.hf.model import layer_of
from olmo_hybrid.convert.weights.links import Link
from olmo_hybrid.convert.weights.transforms import Chain, Transform
from olmo_hybrid_ref.reference import Rounding

from ..findings import CONVERT_AGAIN, Diagnosis, Finding, Outcome
from ..sides.side import Weights


def roundings(
    links: list[Link], dtypes: dict[str, np.dtype], otherwise: np.dtype
) -> dict[str, Rounding]:
    """How each native tensor is rounded on its way into the export."""
    return {
        link.source.name: Rounding(dtypes.get(link.target.name, otherwise), link.transform.shift)
        for link in links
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


def differing_weights(links: Iterable[Link], source: Weights, loaded: Weights) -> list[str]:
    """The export's tensors that are absent, misshapen or not the source's."""
    every, wrong = list(links), set()

    def compare(link: Link) -> None:
        theirs, sizes = loaded.get(link.target.name), link.source.box[1]
        if theirs is not None and theirs.shape == link.target.shape:
            rows = theirs[link.target.start : link.target.stop]
            rows = rows.reshape(sizes[::-1] if link.transform.transposes else sizes)
            # Compared as the model uses them: taking a shift off again would round.
            if identical(_source_values(link, source), transformed(link.transform.inverse(), rows)):
                return
        wrong.add(link.target.name)

    run_tasks((Task(partial(compare, link)) for link in every), cores())
    return [name for name in dict.fromkeys(link.target.name for link in every) if name in wrong]


def expected_weight(links: Iterable[Link], name: str, source: Weights) -> Tensor:
    """What the export's tensor of that name should be."""
    own = [link for link in links if link.target.name == name]
    pieces = [transformed(link.transform, _source_values(link, source)) for link in own]
    return torch.cat(pieces).reshape(own[0].target.shape)


def _source_values(link: Link, source: Weights) -> Tensor:
    span = link.source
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
        f"({listed(map(str, rows), 4)})"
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


def check_all_placed(links: Iterable[Link], source_names: Iterable[str]) -> Iterator[Outcome]:
    for name in sorted(set(source_names) - {link.source.name for link in links}):
        message = f"the source's {name} has no place in the export"
        yield Finding("weights", layer_of(name), name, message)
