"""One parity run, for any original and any candidate: open both, compare them, make the report.

What depends on the kind of the candidate is in its `Checker`, in `candidates/`.
"""

from contextlib import ExitStack
from functools import partial

from olmo_hybrid.convert.families.family import weight_mappings
from olmo_hybrid.parity.arithmetic import device_name, exact_arithmetic
from olmo_hybrid.parity.candidates.base import Checker
from olmo_hybrid.parity.candidates.checkpoint import CheckpointChecker
from olmo_hybrid.parity.candidates.export import ExportChecker, TraceChecker
from olmo_hybrid.parity.candidates.port import ObjectChecker, PortChecker
from olmo_hybrid.parity.candidates.runtime import MlxChecker, VllmChecker
from olmo_hybrid.parity.checks.base import Check
from olmo_hybrid.parity.checks.costs import CapacityCheck, RoundingCheck
from olmo_hybrid.parity.checks.generation import GenerationCheck
from olmo_hybrid.parity.checks.gradients import GradientsCheck
from olmo_hybrid.parity.checks.loss import LossCheck
from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.checks.overflow import OverflowCheck
from olmo_hybrid.parity.checks.packed import packed_check
from olmo_hybrid.parity.checks.settings import SettingsCheck
from olmo_hybrid.parity.checks.weights import WeightsCheck
from olmo_hybrid.parity.compare import compare
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_machine
from olmo_hybrid.parity.float64 import run_and_settle
from olmo_hybrid.parity.models import (
    Candidate,
    Export,
    ModelAndInput,
    ModelObject,
    Original,
    Port,
    SecondCheckpoint,
    TraceFile,
)
from olmo_hybrid.parity.opening import open_source
from olmo_hybrid.parity.options import ParityOptions
from olmo_hybrid.parity.report.report import Report, add_native_names, build_report
from olmo_hybrid.parity.results import CheckResult, RunResults
from olmo_hybrid.parity.runners.base import ModelRunner


def check_model(original: Original, candidate: Candidate, options: ParityOptions) -> Report:
    """Run every check that applies to these two models, and return the report."""
    checker = _choose_checker(original, candidate, options)
    run = RunResults()
    run.results.append(CheckResult("source", notes=list(original.notes)))
    with errors_blame_machine(), exact_arithmetic(options.device):
        run.results += checker.check_before_loading()
        try:
            with checker.watch_files(run):
                run_and_settle(partial(_run_models, checker), run, Tolerances(**options.tolerances))
        except ModelRunError as error:
            run.results.append(checker.explain_error(error, run))
        run.results += checker.check_after_running(run)
        device = device_name(options.device)

    # If either model was saved again during the run, refuse instead of giving a verdict.
    original.check_unchanged()
    candidate.check_unchanged()

    report = build_report(
        run, original.name, candidate.name, options.tolerances, device, checker.kernels
    )
    # The findings about a port's weights already name the source's.
    architecture = original.architecture
    if report.findings and not report.weight_mapping and architecture:
        assert checker.family
        mappings = weight_mappings(checker.family, architecture, architecture.vocab_size)
        report.findings = add_native_names(report.findings, mappings)
    return report


def _choose_checker(original: Original, candidate: Candidate, options: ParityOptions) -> Checker:
    if isinstance(original, TraceFile):
        assert isinstance(candidate, Export), "a trace can only be compared with an export"
        return TraceChecker(original, candidate, options)
    match candidate:
        case Export(runtime="mlx"):
            return MlxChecker(original, candidate, options)
        case Export(runtime="vllm"):
            return VllmChecker(original, candidate, options)
        case Export():
            return ExportChecker(original, candidate, options)
        case Port():
            return PortChecker(original, candidate, options)
        case ModelObject():
            return ObjectChecker(original, candidate, options)
        case SecondCheckpoint():
            return CheckpointChecker(original, candidate, options)


def _run_models(checker: Checker, run: RunResults) -> None:
    """Open both models and compare them. Results go into `run` at once, so an error loses none."""
    weights = checker.read_weights(run)
    original_runner, batch = checker.open_original(weights, run)
    run.length = batch.num_tokens
    run.dtype = weights.dtype
    if isinstance(checker, VllmChecker):
        checker.compare_log_probabilities(original_runner, batch, run)
        return

    with ExitStack() as cleanup:
        candidate_runner = checker.open_candidate(weights, original_runner, batch, run, cleanup)
        comparison = compare(
            original_runner,
            candidate_runner,
            batch,
            _choose_checks(checker, candidate_runner, weights.dtype),
            tolerances=Tolerances(**checker.options.tolerances),
            mappings=weights.mappings,
            load_findings=[finding for finding in run.findings if finding.check == "load"],
            progress=checker.options.progress,
        )
        run.results += comparison.results
        if comparison.error:
            raise comparison.error
        run.results += checker.check_coverage(comparison, weights)


def _choose_checks(checker: Checker, runner: ModelRunner, dtype: str) -> list[Check]:
    """Return the checks that `compare` runs besides comparing the outputs."""
    options = checker.options
    checks: list[Check] = [SettingsCheck(), CapacityCheck()]
    if options.check_weights and checker.compares_weights:
        checks.append(WeightsCheck())
    if options.generation or checker.always_generates:
        checks.append(GenerationCheck())
    if options.packed:
        checks.append(packed_check(runner))
    if options.gradients:
        checks.append(GradientsCheck())
    if options.rounding:
        original = checker.original
        assert isinstance(original, ModelAndInput), "--rounding is refused with a trace"
        checks.append(RoundingCheck(lambda: open_source(original, {}, options)))
    if dtype == "float16" and checker.may_overflow:
        checks.append(OverflowCheck())
    if options.prompt is not None:
        checks.append(LossCheck())
    # The diagnosis comes last, because it explains what the other checks found.
    return checks + checker.diagnosis_checks(runner)
