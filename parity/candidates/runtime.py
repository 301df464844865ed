"""Check an export in mlx-lm or in vLLM, which run in a process of their own."""

from contextlib import ExitStack
from dataclasses import dataclass

from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.runtime_status import find_limits, is_fixed
from olmo_hybrid.convert.hf.model import HfModel
from olmo_hybrid.parity.candidates.base import CandidateWeights, Checker
from olmo_hybrid.parity.checks.log_probabilities import check_log_probabilities
from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.diagnosis.load_failure import explain_export_error
from olmo_hybrid.parity.failures import ModelRunError
from olmo_hybrid.parity.models import Export, ModelAndInput
from olmo_hybrid.parity.opening import source_rounding
from olmo_hybrid.parity.options import RUNTIMES
from olmo_hybrid.parity.results import CheckResult, Diagnosis, RunResults
from olmo_hybrid.parity.runners.base import Batch, ModelRunner
from olmo_hybrid.parity.runners.recording import Recording, record_pass
from olmo_hybrid.parity.runners.runtime import run_mlx, run_vllm
from olmo_hybrid.parity.runners.weights import Precision
from olmo_hybrid.parity.runtimes.process import RuntimeFailure


@dataclass(frozen=True)
class _RuntimeChecker(Checker):
    """The steps that are the same for both runtimes."""

    original: ModelAndInput
    candidate: Export

    compares_weights = False
    always_generates = True
    may_overflow = False

    @property
    def family(self) -> Family:
        return self.candidate.model.family

    def read_weights(self, run: RunResults) -> CandidateWeights:
        mappings = self.original.mappings(self.family)
        precision = Precision.of_files(self.candidate.model.tensors())
        rounding = source_rounding(self.original, precision, mappings)
        return CandidateWeights(precision.usual.name, mappings, rounding)

    def explain_error(self, error: ModelRunError, run: RunResults) -> CheckResult:
        if not isinstance(error, RuntimeFailure):
            return explain_export_error(error, self.candidate.model, self.original)
        run.runtime = {"name": self.label, "version": error.version, "dtype": None}
        result = CheckResult("load")
        result.fail(self.label, str(error))
        return result

    def check_after_running(self, run: RunResults) -> list[CheckResult]:
        if not run.findings:
            return []
        return [_explain_by_runtime_limits(self.candidate.model, self.label, run)]


class MlxChecker(_RuntimeChecker):
    """Checks an export in mlx-lm, layer by layer."""

    label = RUNTIMES["mlx"]

    def open_original(
        self, weights: CandidateWeights, run: RunResults
    ) -> tuple[ModelRunner, Batch]:
        """Record the original, because the other process needs all of its activations first."""
        runner, batch = super().open_original(weights, run)
        return record_pass(runner, batch, self.options.progress, "Running the original"), batch

    def open_candidate(
        self,
        weights: CandidateWeights,
        original_runner: ModelRunner,
        batch: Batch,
        run: RunResults,
        cleanup: ExitStack,
    ) -> ModelRunner:
        architecture = self.original.architecture
        assert architecture and isinstance(original_runner, Recording)
        mlx = run_mlx(self.candidate.model, architecture, original_runner, batch, self.options)
        run.runtime = {"name": self.label, "version": mlx.version, "dtype": "float32"}
        run.results.append(CheckResult("load"))
        return mlx


class VllmChecker(_RuntimeChecker):
    """Checks an export in vLLM, which shows no layers and so has no runner."""

    label = RUNTIMES["vllm"]

    def compare_log_probabilities(
        self, original_runner: ModelRunner, batch: Batch, run: RunResults
    ) -> None:
        """Run the export in vLLM, and add the results to `run`."""
        assert self.original.architecture
        actual = run_vllm(self.candidate.model, self.original.architecture, batch, self.options)
        run.runtime = {"name": self.label, "version": actual.version, "dtype": actual.dtype}
        run.results.append(CheckResult("load"))
        run.results += check_log_probabilities(
            original_runner,
            actual,
            batch.num_tokens,
            Tolerances(**self.options.tolerances),
            self.options.progress,
            with_loss=self.options.prompt is not None,
        )


def _explain_by_runtime_limits(export: HfModel, runtime: str, run: RunResults) -> CheckResult:
    """Name the known limits of a runtime that may explain its first failure."""
    result = CheckResult("diagnosis")
    layer = run.findings[0].layer
    version = run.runtime["version"] if run.runtime else ""
    config = export.family.write(export.family.read(export.config))
    for limit in find_limits(config, runtime):
        if is_fixed(limit, version):
            continue
        release = f"{runtime} {limit.fixed_in} or later"
        if limit.fixed_in is None:
            release = f"another release of {runtime}"
        fix = f"Run it in transformers, or try {release}."
        result.diagnoses.append(Diagnosis(layer, "known limit", f"{runtime} {limit.reason}", fix))
    return result
