"""Check a model with the user's own code, as a folder or as a model object."""

from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from olmo_hybrid.checkpoint.formats.safetensors_files import read_model_files
from olmo_hybrid.convert.architecture import Architecture
from olmo_hybrid.convert.families.family import EMBEDDINGS, HEAD, Family
from olmo_hybrid.convert.hf.model import HfModel
from olmo_hybrid.convert.parts import Attention
from olmo_hybrid.convert.source import HfSource
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.parity.candidates.base import CandidateWeights, Checker
from olmo_hybrid.parity.checks.base import Check, Comparison
from olmo_hybrid.parity.checks.files import check_files, check_precision
from olmo_hybrid.parity.checks.port_folder import (
    check_port_config,
    checking_port_files,
    describe_port_code,
)
from olmo_hybrid.parity.checks.port_use import check_port_use
from olmo_hybrid.parity.checks.port_vocabulary import check_added_padding
from olmo_hybrid.parity.checks.tokenizer import check_tokenizer
from olmo_hybrid.parity.checks.usage import check_usage
from olmo_hybrid.parity.diagnosis.inside import SubmoduleCheck
from olmo_hybrid.parity.failures import errors_blame_model
from olmo_hybrid.parity.matching.port import PortWeights, WeightMatcher, stored_weights
from olmo_hybrid.parity.models import ModelAndInput, ModelObject, Port
from olmo_hybrid.parity.opening import open_source, require_sizes, require_vocab, source_rounding
from olmo_hybrid.parity.options import ParityOptions
from olmo_hybrid.parity.results import CheckResult, RunResults
from olmo_hybrid.parity.runners.base import Batch, ModelRunner, run_layers
from olmo_hybrid.parity.runners.olmo_core import OlmoCoreRunner
from olmo_hybrid.parity.runners.port.buffers import float32_buffers
from olmo_hybrid.parity.runners.port.loading import load_port
from olmo_hybrid.parity.runners.port.modules import find_modules
from olmo_hybrid.parity.runners.port.runner import PortRunner
from olmo_hybrid.parity.runners.routing import Routing
from olmo_hybrid.parity.runners.weights import LazyWeights, Precision
from olmo_hybrid_ref import model as native


@dataclass(frozen=True)
class _OwnCodeChecker(Checker):
    """The steps that are the same for a folder and for a model object."""

    original: ModelAndInput

    def _match_weights(
        self, module: Any, precision: Precision, run: RunResults
    ) -> CandidateWeights:
        mappings = self.original.mappings(self.family)
        port = _match_port(module, precision, self.original, mappings, self.options)
        if self.options.check_weights:
            run.results.append(port.result)
        rounding = source_rounding(self.original, precision, mappings) | port.rounding
        dtype = precision.usual.name
        return CandidateWeights(dtype, port.mappings, rounding, module=module, port=port)

    def open_candidate(
        self,
        weights: CandidateWeights,
        original_runner: ModelRunner,
        batch: Batch,
        run: RunResults,
        cleanup: ExitStack,
    ) -> PortRunner:
        run.results.append(cleanup.enter_context(float32_buffers(weights.module)))
        return _open_port(weights, self.original, original_runner, batch, self.options, cleanup)

    def diagnosis_checks(self, runner: ModelRunner) -> list[Check]:
        return [SubmoduleCheck()]

    def check_coverage(
        self, comparison: Comparison, weights: CandidateWeights
    ) -> list[CheckResult]:
        port = comparison.candidate
        assert isinstance(port, PortRunner)
        results = []
        if not comparison.has_failed("function"):
            results.append(check_added_padding(port.logits, comparison.original.vocab_size))
        use = check_port_use(comparison, port, self.original)
        length = max(len(self.original.input_ids), use.context_length)
        limits = _describe_limits(
            self.original.architecture, comparison.original, length, found_layers=bool(port.calls)
        )
        return [*results, use, limits]


@dataclass(frozen=True)
class ObjectChecker(_OwnCodeChecker):
    """Checks a torch module in the caller's memory."""

    candidate: ModelObject

    label = "the model"

    def read_weights(self, run: RunResults) -> CandidateWeights:
        module = self.candidate.module
        run.code = {"class": f"{type(module).__module__}.{type(module).__qualname__}", "files": []}
        return self._match_weights(module, Precision.of_module(module), run)


@dataclass(frozen=True)
class PortChecker(_OwnCodeChecker):
    """Checks a folder with modeling code of the user's own."""

    candidate: Port

    label = "the port"

    @property
    def family(self) -> Family | None:
        folder = self.candidate.model
        return folder.family if isinstance(folder, HfModel) else self.original.family

    def check_before_loading(self) -> list[CheckResult]:
        if self.original.expected is None:
            return []
        folder = self.candidate.model
        return [check_files(folder, trusted=True), check_usage(folder, self.original.expected)]

    def watch_files(self, run: RunResults) -> AbstractContextManager[None]:
        return checking_port_files(self.candidate.model, run)

    def read_weights(self, run: RunResults) -> CandidateWeights:
        folder = self.candidate.model
        with errors_blame_model("its weights cannot be read"):
            tensors = read_model_files(folder.folder)
        run.results.append(check_precision(folder, tensors))
        module, loading = load_port(folder, tensors, self.options.device)
        run.results.append(loading)
        run.code = describe_port_code(folder, module)
        return self._match_weights(module, Precision.of_files(tensors), run)

    def open_candidate(
        self,
        weights: CandidateWeights,
        original_runner: ModelRunner,
        batch: Batch,
        run: RunResults,
        cleanup: ExitStack,
    ) -> PortRunner:
        port = super().open_candidate(weights, original_runner, batch, run, cleanup)
        folder = self.candidate.model
        run.results.append(check_port_config(folder, self.original, original_runner, port))
        return port

    def check_after_running(self, run: RunResults) -> list[CheckResult]:
        if self.original.expected is None:
            return []
        return [check_tokenizer(self.candidate.model, self.original.expected, trusted=True)]


def _match_port(
    module: torch.nn.Module,
    precision: Precision,
    original: ModelAndInput,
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


def _open_port(
    weights: CandidateWeights,
    original: ModelAndInput,
    original_runner: ModelRunner,
    batch: Batch,
    options: ParityOptions,
    cleanup: ExitStack,
) -> PortRunner:
    """Run a model's own forward pass once. `cleanup` restores its training mode."""
    model = weights.module
    modules = find_modules(model, options.module_names)
    if modules.layers:
        require_sizes(original_runner, len(modules.layers), original_runner.hidden_size)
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
    require_vocab(original_runner, port.vocab_size, original.used_vocab_size, may_add_padding=True)
    return port


def _describe_limits(
    source: Architecture | None, runner: ModelRunner, length: int, *, found_layers: bool
) -> CheckResult:
    """Say what a run of a port on `length` tokens cannot show."""
    result = CheckResult("coverage")
    if not found_layers:
        result.unchecked.append("No layers were found, so only the logits were compared.")
    if isinstance(runner, OlmoCoreRunner):
        # This needs no architecture.
        windows = runner.sliding_windows
    else:
        windows = [part.sliding_window or 0 for part in source.parts(Attention)] if source else []
    window = max(windows, default=0)
    if window >= length:
        result.unchecked.append(
            f"The source has a window of {window:,} tokens, which this input does not fill. "
            f"Run again with --length {window + 64}."
        )
    result.notes.append(
        "Its settings cannot be read, so a fault that shows only in longer input is missed."
    )
    return result
