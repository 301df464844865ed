"""The source as a side, with its weights rounded as the other model stores them."""

import numpy as np
import torch

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.convert.hf.fusion import Fusion
from olmo_hybrid.convert.weights.mapping import WeightMapping, target_shapes
from olmo_hybrid.parity.checks.weights import roundings
from olmo_hybrid.parity.failures import ModelRunError
from olmo_hybrid.parity.findings import Finding
from olmo_hybrid.parity.options import ParityOptions
from olmo_hybrid.parity.runners.base import ModelRunner
from olmo_hybrid.parity.runners.olmo_core import OlmoCoreRunner
from olmo_hybrid.parity.runners.transformers.loading import load_export
from olmo_hybrid.parity.source import ExportSource, NativeSource, Source
from olmo_hybrid_ref import Reference


def source_side(
    source: Source,
    mappings: list[WeightMapping],
    dtypes: dict[str, np.dtype],
    otherwise: np.dtype,
    options: ParityOptions,
) -> ModelRunner:
    """`dtypes` goes by the targets of `mappings`. Without links, nothing is rounded."""
    rounding = roundings(mappings, dtypes, otherwise)
    if isinstance(source, NativeSource):
        choices = {"device": options.device, "kernels": options.kernels}
        reference = Reference(source.checkpoint, rounding, **choices)
        return OlmoCoreRunner(reference, torch.tensor([source.input_ids]))
    assert isinstance(source, ExportSource)
    shapes = target_shapes(source.mappings(source.family))
    fusion = Fusion.of(source.family, shapes, len(source.architecture.layers))
    try:
        side, outcomes = load_export(
            source.model, fusion.recut(source.tensors), fusion, options.device
        )
        faults = [outcome.message for outcome in outcomes if isinstance(outcome, Finding)]
    except ModelRunError as failure:
        faults = [str(failure)]
    if faults:
        raise Refusal(
            f"{source.name} cannot serve as the original: {faults[0]}. Mend or replace it."
        )
    side.rounding = {name: own.dtype.name for name, own in rounding.items()}
    return side


def require_same_sizes(original: ModelRunner, depth: object, width: object) -> None:
    if depth != original.num_layers:
        first_odd = min(depth, original.num_layers) if type(depth) is int and depth >= 0 else None
        raise ModelRunError(
            f"it has {depth} layers where the source has {original.num_layers}", first_odd
        )
    if width != original.hidden_size:
        raise ModelRunError(f"its width is {width} where the source's is {original.hidden_size}")


def require_vocab(original: ModelRunner, vocab: int, used: int, *, may_pad: bool) -> None:
    """Either side may have dropped the padding, unless the source is all that vouches for it."""
    if vocab < used or (vocab > original.vocab_size and not may_pad):
        raise ModelRunError(
            f"it has {vocab:,} embeddings where the source has {original.vocab_size:,} and uses {used:,}"
        )
