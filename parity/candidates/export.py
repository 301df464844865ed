"""Check an export in transformers, against a model or against a trace."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, main_dtype
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.convert.architecture import Mismatch
from olmo_hybrid.convert.architecture.reader import read_native
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.source import HfSource, NativeSource
from olmo_hybrid.parity.candidates.base import CandidateWeights, Checker
from olmo_hybrid.parity.checks.base import Check, Comparison
from olmo_hybrid.parity.checks.config import check_config
from olmo_hybrid.parity.checks.files import check_files, check_precision
from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.checks.tokenizer import check_tokenizer
from olmo_hybrid.parity.checks.usage import check_usage
from olmo_hybrid.parity.checks.weights import check_all_mapped
from olmo_hybrid.parity.diagnosis.diagnoser import Diagnoser
from olmo_hybrid.parity.diagnosis.load_failure import explain_export_error
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_model
from olmo_hybrid.parity.inputs import check_generation_length
from olmo_hybrid.parity.models import Export, ModelAndInput, export_layout
from olmo_hybrid.parity.opening import require_sizes, require_vocab, source_rounding
from olmo_hybrid.parity.results import CheckResult, RunResults
from olmo_hybrid.parity.runners.base import Batch, ModelRunner
from olmo_hybrid.parity.runners.trace import Trace
from olmo_hybrid.parity.runners.transformers.loading import load_export
from olmo_hybrid.parity.runners.transformers.runner import TransformersRunner
from olmo_hybrid.parity.runners.weights import Precision


@dataclass(frozen=True)
class _TransformersChecker(Checker):
    """The steps that are the same for either kind of original."""

    candidate: Export

    @property
    def family(self) -> Family:
        return self.candidate.model.family

    def read_weights(self, run: RunResults) -> CandidateWeights:
        export = self.candidate.model
        mappings, fusion = export_layout(export, self.original)
        with errors_blame_model("its weights cannot be read"):
            stored = export.tensors()
        tensors = fusion.to_released_layout(stored)
        run.results += [check_precision(export, stored), _check_tensor_layout(stored, tensors)]
        return CandidateWeights(main_dtype(stored), mappings, tensors=tensors, fusion=fusion)

    def _load(
        self, weights: CandidateWeights, original_runner: ModelRunner, run: RunResults
    ) -> TransformersRunner:
        export = self.candidate.model
        config = export.family.defaults | export.config
        require_sizes(original_runner, config.get("num_hidden_layers"), config.get("hidden_size"))
        runner, loading = load_export(export, weights.tensors, weights.fusion, self.options.device)
        run.results.append(loading)
        return runner

    def diagnosis_checks(self, runner: ModelRunner) -> list[Check]:
        assert isinstance(runner, TransformersRunner)
        tolerances = Tolerances(**self.options.tolerances)
        return [Diagnoser(runner, self.candidate.model.config, tolerances)]

    def explain_error(self, error: ModelRunError, run: RunResults) -> CheckResult:
        return explain_export_error(error, self.candidate.model, self.original)


@dataclass(frozen=True)
class ExportChecker(_TransformersChecker):
    """Checks an export against a checkpoint, a model object or another export."""

    original: ModelAndInput

    def check_before_loading(self) -> list[CheckResult]:
        if self.original.expected is None:
            return []
        export = self.candidate.model
        return [
            _check_source_settings(self.original.unsupported_settings),
            check_files(export),
            check_config(export, self.original.architecture),
            _check_architecture_known(self.original),
            check_usage(export, self.original.expected),
        ]

    def read_weights(self, run: RunResults) -> CandidateWeights:
        weights = super().read_weights(run)
        mappings = self.original.mappings(self.family)
        rounding = source_rounding(self.original, Precision.of_files(weights.tensors), mappings)
        return replace(weights, mappings=mappings, rounding=rounding)

    def open_candidate(
        self,
        weights: CandidateWeights,
        original_runner: ModelRunner,
        batch: Batch,
        run: RunResults,
        cleanup: ExitStack,
    ) -> ModelRunner:
        runner = self._load(weights, original_runner, run)
        both_are_exports = isinstance(self.original.model, HfSource)
        if both_are_exports:
            # Whichever of the two has more bits is rounded to the other's dtype.
            precision = Precision.of_files(self.original.tensors)
            for mapping in weights.mappings:
                runner.rounding[mapping.target.name] = precision.dtype(mapping.source.name).name
        used_vocab_size = self.original.used_vocab_size
        require_vocab(
            original_runner, runner.vocab_size, used_vocab_size, may_add_padding=both_are_exports
        )
        return runner

    def check_coverage(
        self, comparison: Comparison, weights: CandidateWeights
    ) -> list[CheckResult]:
        is_conversion = isinstance(self.original.model, NativeSource)
        if is_conversion and self.options.check_weights and weights.mappings:
            return [check_all_mapped(weights.mappings, self.original.tensors)]
        return []

    def check_after_running(self, run: RunResults) -> list[CheckResult]:
        if self.original.expected is None:
            return []
        return [check_tokenizer(self.candidate.model, self.original.expected, trusted=False)]


@dataclass(frozen=True)
class TraceChecker(_TransformersChecker):
    """Checks an export against a trace."""

    compares_weights = False

    @property
    def kernels(self) -> str:
        return "recorded"

    def open_original(
        self, weights: CandidateWeights, run: RunResults
    ) -> tuple[ModelRunner, Batch]:
        """Open the trace, and check the export's files. A trace may have the source's config."""
        trace, batch = super().open_original(weights, run)
        assert isinstance(trace, Trace)
        architecture = None
        unsupported_settings: list[Mismatch] = []
        if trace.model_config:
            with suppress(Refusal):
                model_config = current_model_config(trace.model_config)
                architecture, unsupported_settings = read_native(model_config)
        run.results += [
            _check_source_settings(unsupported_settings),
            check_files(self.candidate.model),
            check_config(self.candidate.model, architecture),
        ]
        check_generation_length(self.options, batch.num_tokens)
        return trace, batch

    def open_candidate(
        self,
        weights: CandidateWeights,
        original_runner: ModelRunner,
        batch: Batch,
        run: RunResults,
        cleanup: ExitStack,
    ) -> ModelRunner:
        runner = self._load(weights, original_runner, run)
        used_vocab_size = int(batch.input_ids.max()) + 1
        require_vocab(original_runner, runner.vocab_size, used_vocab_size, may_add_padding=False)
        return runner

    def check_after_running(self, run: RunResults) -> list[CheckResult]:
        note = "A trace holds no weights or tokenizer, so those were not checked."
        return [CheckResult("tokenizer", ran=False, notes=[note])]


def _check_architecture_known(original: ModelAndInput) -> CheckResult:
    """Say what cannot be checked in an export if the converter does not know its source."""
    result = CheckResult("coverage", ran=False)
    if original.architecture is None:
        result.unchecked.append(
            "convert does not know the source's architecture, so the export's config and weights "
            "were not compared with the source's."
        )
    return result


def _check_source_settings(unsupported_settings: list[Mismatch]) -> CheckResult:
    """Fail each setting of the source that no export can have."""
    # The settings count as checked only once the loaded layers have been compared.
    result = CheckResult("settings", ran=False)
    for text, layer in unsupported_settings:
        result.fail(CONFIG, f"in the source, {text}", layer)
    return result


def _check_tensor_layout(
    stored: dict[str, StoredTensor], released: dict[str, StoredTensor]
) -> CheckResult:
    """Note where an export stores tensors in a way that only transformers can load.

    Args:
        stored: The tensors as they are stored in the files.
        released: The same tensors, split as in the released models.
    """
    result = CheckResult("layout")
    if any(name == f"model.{tensor.name}" for name, tensor in stored.items()):
        result.notes.append(
            'The tensor names lack the prefix "model.". transformers adds it as it loads '
            "them, but other runtimes may not."
        )
    if any("conv1d" in name and stored.get(name) is not released[name] for name in released):
        result.notes.append(
            "The convolutions are fused or cut in equal thirds, a known bug of "
            "save_pretrained. This transformers loads them, but vLLM, mlx-lm and releases "
            "before 5.15 do not."
        )
    return result
