"""Open the original as a `ModelRunner`, and require that a candidate has its sizes."""

import torch

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.convert.source import HfSource, NativeSource
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.parity.failures import ModelRunError
from olmo_hybrid.parity.models import (
    ModelAndInput,
    ObjectSource,
    Original,
    TraceFile,
    export_layout,
)
from olmo_hybrid.parity.options import RunOptions
from olmo_hybrid.parity.runners.base import Batch, ModelRunner
from olmo_hybrid.parity.runners.olmo_core import OlmoCoreRunner
from olmo_hybrid.parity.runners.trace import Trace
from olmo_hybrid.parity.runners.transformers.loading import load_export
from olmo_hybrid.parity.runners.weights import Precision
from olmo_hybrid_ref import Reference
from olmo_hybrid_ref.reference import Rounding


def open_original(
    original: Original, rounding: dict[str, Rounding], dtype: str, options: RunOptions
) -> tuple[ModelRunner, Batch]:
    """Return a runner of the original, rounded like the candidate, and the input to run."""
    if isinstance(original, TraceFile):
        trace = Trace(original.location, dtype, options.device)
        return trace, Batch.from_ids(trace.input_ids)
    batch = Batch.from_ids(torch.tensor([original.input_ids]))
    return open_source(original, rounding, options), batch


def open_source(
    source: ModelAndInput, rounding: dict[str, Rounding], options: RunOptions
) -> ModelRunner:
    """Return a runner of a checkpoint or an export, with the tensors in `rounding` rounded."""
    if not isinstance(source.model, HfSource):
        reference = open_reference(source.model, rounding, options)
        return OlmoCoreRunner(reference, torch.tensor([source.input_ids]))

    model = source.model
    _, fusion = export_layout(model.model, None)
    try:
        runner, loading = load_export(
            model.model, fusion.to_released_layout(source.tensors), fusion, options.device
        )
        problems = [finding.message for finding in loading.findings]
    except ModelRunError as error:
        problems = [str(error)]
    if problems:
        raise Refusal(
            "invalid_original",
            f"{source.name} cannot serve as the original: {problems[0]}.",
            "Fix or replace it.",
        )
    runner.rounding = {
        name: tensor_rounding.dtype.name for name, tensor_rounding in rounding.items()
    }
    return runner


def open_reference(
    source: NativeSource | ObjectSource, rounding: dict[str, Rounding], options: RunOptions
) -> Reference:
    """Return OLMo-core's own model of a checkpoint or of a model object."""
    return Reference(
        source.checkpoint if isinstance(source, NativeSource) else source.module,
        rounding,
        device=options.device,
        kernels=options.kernels,
        import_modules=options.import_modules,
    )


def source_rounding(
    source: ModelAndInput, precision: Precision, mappings: list[WeightMapping]
) -> dict[str, Rounding]:
    """Return how to round each of a source's tensors, including those that have no mapping."""
    unmapped = {name: Rounding(precision.dtype(name)) for name in source.tensors}
    return unmapped | precision.rounding(mappings)


def require_sizes(original: ModelRunner, num_layers: object, hidden_size: object) -> None:
    """Raise if the sizes differ. The candidate's come from its config, and may have any type."""
    if num_layers != original.num_layers:
        first_unpaired = None
        if type(num_layers) is int and num_layers >= 0:
            first_unpaired = min(num_layers, original.num_layers)
        message = f"it has {num_layers} layers where the source has {original.num_layers}"
        raise ModelRunError(message, first_unpaired)
    if hidden_size != original.hidden_size:
        raise ModelRunError(
            f"its hidden size is {hidden_size} where the source's is {original.hidden_size}"
        )


def require_vocab(
    original: ModelRunner, vocab_size: int, used_vocab_size: int, *, may_add_padding: bool
) -> None:
    """Raise if the candidate lacks used rows, or has extra rows that cannot be verified."""
    too_many = vocab_size > original.vocab_size and not may_add_padding
    if vocab_size < used_vocab_size or too_many:
        raise ModelRunError(
            f"it has {vocab_size:,} embeddings where the source has {original.vocab_size:,} "
            f"and uses {used_vocab_size:,}"
        )
