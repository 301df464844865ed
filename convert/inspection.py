"""`inspect`: what a native checkpoint is, and whether it converts."""

import math
from dataclasses import dataclass

from olmo_hybrid.checkpoint.native.step import open_checkpoint
from olmo_hybrid.checkpoint.storage.places import Location

from .exporting import checked_links
from .support import assess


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
    checkpoint = open_checkpoint(source, config)
    # For a remote step this would be a request for each of thousands of shards.
    if checkpoint.local_paths:
        checkpoint.check_files()
    support = assess(checkpoint.model)
    arch, verdict, notes = support.architecture, "refused", []
    if not support.reasons or support.custom_code_helps:
        family = support.family(custom_code=True)
        checked_links(checkpoint, family, arch)
        verdict, notes = (
            "needs --custom-code" if support.reasons else "converts",
            support.notes(family),
        )
    tensors = checkpoint.tensors.values()
    counted = [t for t in tensors if not (arch.tied and t.name == "lm_head.w_out.weight")]
    parameters = sum(math.prod(tensor.shape) for tensor in counted)
    return Inspection(
        source=str(checkpoint.step),
        form=checkpoint.form,
        model_type=support.stock.model_type,
        verdict=verdict,
        reasons=support.reasons,
        notes=notes,
        width=arch.width,
        vocab=arch.vocab,
        tied=arch.tied,
        layers=arch.describe_layers(),
        tensors=len(tensors),
        chunks=sum(len(tensor.chunks) for tensor in tensors),
        parameters=parameters,
        active_parameters=parameters - sum(p.idle_parameters(arch.width) for p in arch.every_part),
        nbytes=sum(tensor.nbytes for tensor in tensors),
        dtypes=sorted({tensor.dtype.name for tensor in tensors}),
    )
