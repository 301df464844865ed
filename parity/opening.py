"""Open each kind of model as a `ModelRunner`.

The original's weights are rounded as the candidate stores its own, so that a correct candidate has
exactly the same weights. That is why `read_weights` of the candidate comes first.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.dtypes import DTYPES
from olmo_hybrid.checkpoint.formats.safetensors_files import read_model_files
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, main_dtype
from olmo_hybrid.convert.families.family import EMBEDDINGS, HEAD
from olmo_hybrid.convert.hf.fusion import Fusion
from olmo_hybrid.convert.hf.model import HfModel
from olmo_hybrid.convert.source import HfSource, NativeSource
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.parity.checks.by_kind import check_tensor_layout
from olmo_hybrid.parity.checks.files import check_precision
from olmo_hybrid.parity.checks.port_folder import check_port_config, describe_port_code
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_model
from olmo_hybrid.parity.matching.port import PortWeights, WeightMatcher, stored_weights
from olmo_hybrid.parity.models import (
    Candidate,
    Export,
    ModelObject,
    ObjectSource,
    Original,
    Port,
    Source,
    export_layout,
    family_of,
    shared_mappings,
    smaller_dtype,
)
from olmo_hybrid.parity.options import RUNTIMES, ParityOptions, RunOptions
from olmo_hybrid.parity.results import CheckResult, RunResults
from olmo_hybrid.parity.runners.base import Batch, ModelRunner, run_layers
from olmo_hybrid.parity.runners.olmo_core import OlmoCoreRunner, SecondCheckpointRunner
from olmo_hybrid.parity.runners.port.buffers import float32_buffers
from olmo_hybrid.parity.runners.port.loading import load_port
from olmo_hybrid.parity.runners.port.modules import find_modules
from olmo_hybrid.parity.runners.port.runner import PortRunner
from olmo_hybrid.parity.runners.recording import Recording
from olmo_hybrid.parity.runners.routing import Routing
from olmo_hybrid.parity.runners.runtime import run_mlx
from olmo_hybrid.parity.runners.trace import Trace
from olmo_hybrid.parity.runners.transformers.loading import load_export
from olmo_hybrid.parity.runners.weights import LazyWeights, Precision
from olmo_hybrid_ref import Reference
from olmo_hybrid_ref import model as native
from olmo_hybrid_ref.reference import Rounding


@dataclass(frozen=True)
class CandidateWeights:
    """How the candidate stores its weights."""

    dtype: str
    mappings: list[WeightMapping]
    """From the original's tensors to the candidate's. Empty if the architecture is not known."""
    rounding: dict[str, Rounding] = field(default_factory=dict)
    """How to round each of the original's tensors."""
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    """An export's tensors, in the released layout."""
    fusion: Fusion = field(default_factory=lambda: Fusion({}, {}))
    module: Any = None
    """The torch module of a port or of a model object."""
    port: PortWeights = field(default_factory=PortWeights)
    """Where that module holds the original's weights."""


def read_weights(
    candidate: Candidate, original: Original, options: ParityOptions, run: RunResults
) -> CandidateWeights:
    """Return how the candidate stores its weights, and add the checks of that to `run`."""
    if isinstance(candidate, Export) and not candidate.runtime:
        return _read_export(candidate.model, original, run)

    assert isinstance(original, Source), "a trace can only be compared with an export"
    mappings = original.mappings(family_of(candidate, original))
    module = None
    match candidate:
        case Export():
            precision = Precision.of_files(candidate.model.tensors())
        case Port():
            with errors_blame_model("its weights cannot be read"):
                tensors = read_model_files(candidate.model.folder)
            run.results.append(check_precision(candidate.model, tensors))
            module, loading = load_port(candidate.model, tensors, options.device)
            run.results.append(loading)
            run.code = describe_port_code(candidate.model, module)
            precision = Precision.of_files(tensors)
        case ModelObject():
            module = candidate.module
            class_name = f"{type(module).__module__}.{type(module).__qualname__}"
            run.code = {"class": class_name, "files": []}
            precision = Precision.of_module(module)
        case Source():
            dtype = smaller_dtype(original, candidate)
            mappings = shared_mappings(original, candidate)[0]
            rounding = _rounding_of_checkpoint(original, dtype, mappings)
            return CandidateWeights(dtype.name, mappings, rounding)
    rounding = source_rounding(original, precision, mappings)
    if module is None:
        return CandidateWeights(precision.usual.name, mappings, rounding)

    port = _match_port(module, precision, original, mappings, options)
    if options.check_weights:
        run.results.append(port.result)
    rounding |= port.rounding
    return CandidateWeights(precision.usual.name, port.mappings, rounding, module=module, port=port)


def _match_port(
    module: torch.nn.Module,
    precision: Precision,
    original: Source,
    family_mappings: list[WeightMapping],
    options: ParityOptions,
) -> PortWeights:
    """Find the original's weights in a port by their values."""
    source = open_source(original, {}, options)
    vocabulary_names = (native.EMBEDDINGS, native.LM_HEAD)
    if isinstance(original.model, HfSource):
        vocabulary_names = (EMBEDDINGS, EMBEDDINGS if source.is_tied else HEAD)
        # An export's layers can be opened only during a forward pass.
        source.embed(Batch.from_ids(torch.tensor([original.input_ids])))
    matcher = WeightMatcher(
        source, vocabulary_names, original.used_vocab_size, precision, family_mappings
    )
    layers = find_modules(module, options.module_names).layers
    return matcher.match(module, [path for path, _ in layers], options.progress)


def source_rounding(
    source: Source, precision: Precision, mappings: list[WeightMapping]
) -> dict[str, Rounding]:
    """Return how to round each of a source's tensors, including those that have no mapping."""
    unmapped = {name: Rounding(precision.dtype(name)) for name in source.tensors}
    return unmapped | precision.rounding(mappings)


def open_original(
    original: Original, weights: CandidateWeights, options: RunOptions
) -> ModelRunner:
    """Return a runner of a trace, a checkpoint or an export, rounded like the candidate."""
    if isinstance(original, Source):
        return open_source(original, weights.rounding, options)
    return Trace(original.location, weights.dtype, options.device)


def open_source(source: Source, rounding: dict[str, Rounding], options: RunOptions) -> ModelRunner:
    """Return a runner of a checkpoint or an export, with the tensors in `rounding` rounded."""
    if not isinstance(source.model, HfSource):
        reference = _reference(source.model, rounding, options)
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


def open_candidate(
    candidate: Candidate,
    weights: CandidateWeights,
    original: Original,
    original_runner: ModelRunner,
    batch: Batch,
    options: ParityOptions,
    run: RunResults,
    cleanup: ExitStack,
) -> ModelRunner:
    """Return a runner of the candidate. Raise `ModelRunError` if it cannot be compared at all."""
    if isinstance(candidate, Export) and not candidate.runtime:
        config = candidate.model.family.defaults | candidate.model.config
        _require_sizes(original_runner, config.get("num_hidden_layers"), config.get("hidden_size"))
        export, loading = load_export(
            candidate.model, weights.tensors, weights.fusion, options.device
        )
        run.results.append(loading)
        used_vocab_size = int(batch.input_ids.max()) + 1
        both_are_exports = False
        if isinstance(original, Source):
            used_vocab_size = original.used_vocab_size
            both_are_exports = isinstance(original.model, HfSource)
            if both_are_exports:
                # Whichever of the two has more bits is rounded to the other's dtype.
                precision = Precision.of_files(original.tensors)
                for mapping in weights.mappings:
                    export.rounding[mapping.target.name] = precision.dtype(mapping.source.name).name
        _require_vocab(
            original_runner, export.vocab_size, used_vocab_size, may_add_padding=both_are_exports
        )
        return export

    assert isinstance(original, Source), "a trace can only be compared with an export"
    match candidate:
        case Export():
            assert isinstance(original_runner, Recording)
            assert original.architecture
            mlx = run_mlx(candidate.model, original.architecture, original_runner, batch, options)
            run.runtime = {"name": RUNTIMES["mlx"], "version": mlx.version, "dtype": "float32"}
            run.results.append(CheckResult("load"))
            return mlx
        case Source():
            return _open_second_checkpoint(candidate, original, original_runner, batch, options)
        case Port() | ModelObject():
            run.results.append(cleanup.enter_context(float32_buffers(weights.module)))
            port = _open_port(weights, original, original_runner, batch, options, cleanup)
            if isinstance(candidate, Port):
                run.results.append(
                    check_port_config(candidate.model, original, original_runner, port)
                )
            return port


def _read_export(export: HfModel, original: Original, run: RunResults) -> CandidateWeights:
    mappings, fusion = export_layout(export, original)
    with errors_blame_model("its weights cannot be read"):
        stored = export.tensors()
    tensors = fusion.to_released_layout(stored)
    run.results += [check_precision(export, stored), check_tensor_layout(stored, tensors)]
    rounding = {}
    if isinstance(original, Source):
        mappings = original.mappings(export.family)
        rounding = source_rounding(original, Precision.of_files(tensors), mappings)
    return CandidateWeights(main_dtype(stored), mappings, rounding, tensors, fusion)


def _open_port(
    weights: CandidateWeights,
    original: Source,
    original_runner: ModelRunner,
    batch: Batch,
    options: ParityOptions,
    cleanup: ExitStack,
) -> PortRunner:
    """Run a model's own forward pass once. `cleanup` restores its training mode."""
    model = weights.module
    modules = find_modules(model, options.module_names)
    if modules.layers:
        _require_sizes(original_runner, len(modules.layers), original_runner.hidden_size)
    stored = stored_weights(model)

    def in_float32(name: str) -> torch.Tensor:
        return torch.atleast_1d(stored[name].detach()).to(options.device, torch.float32)

    port = PortRunner(model, modules, LazyWeights(stored, in_float32), options.device)
    port.embedding_matrix = weights.port.embeddings
    port.head_matrix = weights.port.head

    # The port's full pass replays the original's routing, so that has to be known first.
    routings: list[Routing | None] = [None] * original_runner.num_layers
    if any("router." in name or "mlp.gate." in name for name in original.tensors):
        routings = [output.routing for _, output in run_layers(original_runner, batch)]

    for module in model.modules():
        cleanup.callback(setattr, module, "training", module.training)
    model.eval()
    port.record(batch, routings)
    _require_vocab(original_runner, port.vocab_size, original.used_vocab_size, may_add_padding=True)
    return port


def _open_second_checkpoint(
    candidate: Source,
    original: Source,
    original_runner: ModelRunner,
    batch: Batch,
    options: RunOptions,
) -> ModelRunner:
    assert isinstance(candidate.model, NativeSource)
    checkpoint = candidate.model.checkpoint
    _require_sizes(original_runner, checkpoint.model["n_layers"], checkpoint.model.get("d_model"))
    _require_vocab(
        original_runner, checkpoint.vocab_size, original.used_vocab_size, may_add_padding=True
    )
    _, mappings = shared_mappings(original, candidate)
    rounding = _rounding_of_checkpoint(candidate, smaller_dtype(original, candidate), mappings)
    reference = _reference(candidate.model, rounding, options)
    return SecondCheckpointRunner(reference, batch.input_ids, mappings)


def _reference(
    source: NativeSource | ObjectSource, rounding: dict[str, Rounding], options: RunOptions
) -> Reference:
    return Reference(
        source.checkpoint if isinstance(source, NativeSource) else source.module,
        rounding,
        device=options.device,
        kernels=options.kernels,
        import_modules=options.import_modules,
    )


def _rounding_of_checkpoint(
    checkpoint: Source, smaller_dtype: np.dtype, mappings: list[WeightMapping]
) -> dict[str, Rounding]:
    """Of two checkpoints, one in float32 is rounded to the other's dtype."""
    stored = main_dtype(checkpoint.tensors)
    dtype = smaller_dtype if stored == "float32" else DTYPES[stored]
    return source_rounding(checkpoint, Precision(dtype, {}), mappings)


def _require_sizes(original: ModelRunner, num_layers: object, hidden_size: object) -> None:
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


def _require_vocab(
    original: ModelRunner, vocab_size: int, used_vocab_size: int, *, may_add_padding: bool
) -> None:
    """Raise if the candidate lacks used rows, or has extra rows that cannot be verified."""
    too_many = vocab_size > original.vocab_size and not may_add_padding
    if vocab_size < used_vocab_size or too_many:
        raise ModelRunError(
            f"it has {vocab_size:,} embeddings where the source has {original.vocab_size:,} "
            f"and uses {used_vocab_size:,}"
        )
