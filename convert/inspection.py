"""The `inspect` command: what a native checkpoint is, and whether it converts."""

import math
import re
from dataclasses import dataclass, field, replace
from functools import partial

from olmo_hybrid.checkpoint.errors import UnsupportedModelError
from olmo_hybrid.checkpoint.native.saved import SavedWeights
from olmo_hybrid.checkpoint.parallel import Task, run_tasks
from olmo_hybrid.checkpoint.storage.folders import LocalFolder
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.convert.families.runtime_status import RuntimeStatus, runtime_statuses
from olmo_hybrid.convert.native.base_model import NATIVE_EMBEDDINGS, NATIVE_HEAD
from olmo_hybrid.convert.source import open_model


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`. Its field names are JSON keys, so they cannot change."""

    source: str
    form: str
    """How the weights are stored."""
    model_type: str
    verdict: str
    """'converts', 'needs --custom-code' or 'refused'."""
    reasons: list[str]
    """Why the stock transformers class cannot express the model."""
    notes: list[str]
    width: int
    """The hidden size."""
    vocab: int
    tied: bool
    layers: dict[str, str]
    """Groups of equal layers, such as 'layers 0-2', each with its description."""
    tensors: int
    chunks: int
    parameters: int
    active_parameters: int
    """The parameters that one token uses: all but the experts that it is not routed to."""
    nbytes: int
    dtypes: list[str]
    runtimes: list[RuntimeStatus] = field(default_factory=list)
    """What each runtime would do with the export. It is empty if the model is refused."""


def inspect(source: Location, *, config: Location | None = None) -> Inspection:
    """Describe a native checkpoint from its metadata. A damaged one raises `Refusal`.

    Args:
        source: A step folder, its `model_and_optim` or an unsharded model, as a path or a URL.
        config: An experiment config, or a Hugging Face config or Hub id, to use in place of the
            checkpoint's own.
    """
    try:
        model = open_model(source, only="native", config=config)
        support = model.support
    except UnsupportedModelError as unsupported:
        return _inspect_tensors(SavedWeights.find(source), unsupported.reasons)

    result = _inspect_tensors(model.checkpoint.saved, support.reasons)
    notes = list(model.checkpoint.notes)
    if not support.reasons or support.custom_code_helps:
        family = support.family(custom_code=True)
        model.check_shapes(model.mappings(family))
        notes += support.notes(family)
        result = replace(
            result,
            verdict="needs --custom-code" if support.reasons else "converts",
            runtimes=runtime_statuses(family.write(support.architecture)),
        )

    architecture = model.architecture
    parameters = result.parameters
    if architecture.tie_word_embeddings and NATIVE_HEAD in model.tensors:
        parameters -= math.prod(model.tensors[NATIVE_HEAD].shape)
    idle_parameters = sum(
        part.inactive_parameters(architecture.hidden_size) for part in architecture.every_part
    )
    return replace(
        result,
        model_type=support.stock.model_type,
        notes=notes,
        width=architecture.hidden_size,
        vocab=architecture.vocab_size,
        tied=architecture.tie_word_embeddings,
        layers=architecture.describe_layers(),
        parameters=parameters,
        active_parameters=parameters - idle_parameters,
    )


def _inspect_tensors(saved: SavedWeights, reasons: list[str]) -> Inspection:
    """Return what the tensors show without a config, with the verdict 'refused'."""
    # For a remote step, this would be one request for each of thousands of shards.
    if isinstance(saved.weights, LocalFolder):
        saved.check_files()
    tensors = saved.index.tensors

    # Opening one chunk of each kind of weight shows whether their format can be read.
    examples = {
        re.sub(r"\d+", "", name): tensor for name, tensor in tensors.items() if tensor.chunks
    }
    tasks = [Task(partial(tensor.locate, tensor.chunks[0])) for tensor in examples.values()]
    run_tasks(tasks, saved.weights.workers(0))

    vocab_size = hidden_size = 0
    embeddings = tensors.get(NATIVE_EMBEDDINGS)
    if embeddings and len(embeddings.shape) == 2:
        vocab_size, hidden_size = embeddings.shape
    parameters = sum(math.prod(tensor.shape) for tensor in tensors.values())
    return Inspection(
        source=str(saved.step),
        form=saved.form,
        model_type="unknown",
        verdict="refused",
        reasons=reasons,
        notes=[],
        width=hidden_size,
        vocab=vocab_size,
        tied=False,
        layers={},
        tensors=len(tensors),
        chunks=sum(len(tensor.chunks) for tensor in tensors.values()),
        parameters=parameters,
        active_parameters=parameters,
        nbytes=sum(tensor.nbytes for tensor in tensors.values()),
        dtypes=sorted({tensor.dtype.name for tensor in tensors.values()}),
    )
