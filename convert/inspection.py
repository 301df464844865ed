"""`inspect`: what a native checkpoint is, and whether it converts."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial

from olmo_hybrid.checkpoint.errors import UnsupportedModelError
from olmo_hybrid.checkpoint.native.saved import SavedWeights
from olmo_hybrid.checkpoint.parallel import Task, run_tasks
from olmo_hybrid.checkpoint.storage.folders import LocalFolder
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.convert.export import checked_links
from olmo_hybrid.convert.families.support import assess_support
from olmo_hybrid.convert.native.opening import with_config


@dataclass(frozen=True)
class Inspection:
    source: str
    form: str
    model_type: str
    verdict: str
    """'converts', 'needs --custom-code' or 'refused'."""
    reasons: list[str]
    notes: list[str]
    width: int
    vocab: int
    tied: bool
    layers: dict[str, str]
    """Groups of like layers, such as 'layers 0-2', each with its description."""
    tensors: int
    chunks: int
    parameters: int
    active_parameters: int
    """Those that one token uses: all but the experts that it is not routed to."""
    nbytes: int
    dtypes: list[str]


def inspect(source: Location, *, config: Location | None = None) -> Inspection:
    """Describe a checkpoint from its metadata. A damaged one raises `Refusal`."""
    saved = SavedWeights.find(source)
    try:
        checkpoint = with_config(saved, config)
        support = assess_support(checkpoint.model)
    except UnsupportedModelError as unsupported:
        return _sized(saved, unsupported.reasons)
    arch, found = support.architecture, _sized(saved, support.reasons)
    if not support.reasons or support.custom_code_helps:
        family = support.family(custom_code=True)
        checked_links(checkpoint, family, arch)
        verdict = "needs --custom-code" if support.reasons else "converts"
        found = replace(found, verdict=verdict, notes=support.notes(family))
    head = checkpoint.tensors.get("lm_head.w_out.weight")
    parameters = found.parameters - (
        math.prod(head.shape) if head and arch.tie_word_embeddings else 0
    )
    return replace(
        found,
        model_type=support.stock.model_type,
        notes=[*checkpoint.notes, *found.notes],
        width=arch.hidden_size,
        vocab=arch.vocab_size,
        tied=arch.tie_word_embeddings,
        layers=arch.describe_layers(),
        parameters=parameters,
        active_parameters=parameters
        - sum(p.idle_parameters(arch.hidden_size) for p in arch.every_part),
    )


def _sized(saved: SavedWeights, reasons: list[str]) -> Inspection:
    """All that the tensors say by themselves, as the inspection of a model that is refused."""
    # For a remote step this would be a request for each of thousands of shards.
    if isinstance(saved.weights, LocalFolder):
        saved.check_files()
    tensors = saved.index.tensors
    # One chunk of each kind of weight shows whether they are stored in a way that can be read.
    kinds = {re.sub(r"\d+", "", name): t for name, t in tensors.items() if t.chunks}.values()
    run_tasks((Task(partial(t.locate, t.chunks[0])) for t in kinds), saved.weights.workers(0))
    parameters = sum(math.prod(tensor.shape) for tensor in tensors.values())
    table = tensors.get("embeddings.weight")
    vocab, width = table.shape if table and len(table.shape) == 2 else (0, 0)
    return Inspection(
        source=str(saved.step),
        form=saved.form,
        model_type="unknown",
        verdict="refused",
        reasons=reasons,
        notes=[],
        width=width,
        vocab=vocab,
        tied=False,
        layers={},
        tensors=len(tensors),
        chunks=sum(len(tensor.chunks) for tensor in tensors.values()),
        parameters=parameters,
        active_parameters=parameters,
        nbytes=sum(tensor.nbytes for tensor in tensors.values()),
        dtypes=sorted({tensor.dtype.name for tensor in tensors.values()}),
    )
