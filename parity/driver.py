"""One parity run, for any original and any candidate: open both, compare them, make the report."""

from contextlib import ExitStack
from functools import partial

import torch

from olmo_hybrid.convert.families.family import weight_mappings
from olmo_hybrid.convert.source import NativeSource
from olmo_hybrid.parity.arithmetic import device_name, exact_arithmetic
from olmo_hybrid.parity.checks import by_kind
from olmo_hybrid.parity.checks.base import Check, Comparison
from olmo_hybrid.parity.checks.costs import CapacityCheck, RoundingCheck
from olmo_hybrid.parity.checks.generation import GenerationCheck
from olmo_hybrid.parity.checks.gradients import GradientsCheck
from olmo_hybrid.parity.checks.log_probabilities import check_log_probabilities
from olmo_hybrid.parity.checks.loss import LossCheck
from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.checks.overflow import OverflowCheck
from olmo_hybrid.parity.checks.packed import packed_check
from olmo_hybrid.parity.checks.port_folder import checking_port_files
from olmo_hybrid.parity.checks.port_use import check_port_use
from olmo_hybrid.parity.checks.port_vocabulary import check_added_padding
from olmo_hybrid.parity.checks.settings import SettingsCheck
from olmo_hybrid.parity.checks.weights import WeightsCheck, check_all_mapped
from olmo_hybrid.parity.compare import compare
from olmo_hybrid.parity.diagnosis.diagnoser import Diagnoser
from olmo_hybrid.parity.diagnosis.inside import SubmoduleCheck
from olmo_hybrid.parity.diagnosis.load_failure import explain_error
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_machine
from olmo_hybrid.parity.float64 import run_and_settle
from olmo_hybrid.parity.inputs import check_generation_length
from olmo_hybrid.parity.models import (
    Candidate,
    Export,
    Original,
    Port,
    Source,
    TraceFile,
    family_of,
)
from olmo_hybrid.parity.opening import (
    CandidateWeights,
    open_candidate,
    open_original,
    open_source,
    read_weights,
)
from olmo_hybrid.parity.options import RUNTIMES, ParityOptions
from olmo_hybrid.parity.report.report import Report, add_native_names, build_report
from olmo_hybrid.parity.results import CheckResult, RunResults
from olmo_hybrid.parity.runners.base import Batch, ModelRunner
from olmo_hybrid.parity.runners.port.runner import PortRunner
from olmo_hybrid.parity.runners.recording import record_pass
from olmo_hybrid.parity.runners.runtime import run_vllm
from olmo_hybrid.parity.runners.trace import Trace
from olmo_hybrid.parity.runners.transformers.runner import TransformersRunner


def check_model(original: Original, candidate: Candidate, options: ParityOptions) -> Report:
    """Run every check that applies to these two models, and return the report."""
    run = RunResults()
    if isinstance(original, Source):
        run.results.append(CheckResult("source", notes=list(original.model.notes)))
    with errors_blame_machine(), exact_arithmetic(options.device):
        run.results += by_kind.checks_before_loading(original, candidate)
        try:
            run_models = partial(_run_models, original, candidate, options)
            with checking_port_files(candidate, run):
                run_and_settle(run_models, run, Tolerances(**options.tolerances))
        except ModelRunError as error:
            run.results.append(explain_error(error, original, candidate, run))
        run.results += by_kind.checks_after_running(original, candidate, options, run)
        device = device_name(options.device)

    # If either model was saved again during the run, refuse instead of giving a verdict.
    for model in (original, candidate):
        if isinstance(model, Source):
            model.model.check_unchanged()
        elif isinstance(model, Export | Port):
            model.model.folder.check_unchanged()

    kernels = "recorded" if isinstance(original, TraceFile) else options.kernels
    report = build_report(run, original.name, candidate.name, options.tolerances, device, kernels)
    # The findings about a port's weights already name the source's.
    needs_native_names = report.findings and not report.weight_mapping
    if needs_native_names and isinstance(original, Source) and original.architecture:
        architecture = original.architecture
        family = family_of(candidate, original)
        assert family
        mappings = weight_mappings(family, architecture, architecture.vocab_size)
        report.findings = add_native_names(report.findings, mappings)
    return report


def _run_models(
    original: Original, candidate: Candidate, options: ParityOptions, run: RunResults
) -> None:
    """Open both models and compare them. Results go into `run` at once, so an error loses none."""
    weights = read_weights(candidate, original, options, run)
    original_runner = open_original(original, weights, options)
    if isinstance(original, Source):
        batch = Batch.from_ids(torch.tensor([original.input_ids]))
    else:
        # A trace has its own input, and may have the source's config.
        assert isinstance(original_runner, Trace) and isinstance(candidate, Export)
        batch = Batch.from_ids(original_runner.input_ids)
        run.results += by_kind.checks_with_trace(candidate.model, original_runner.model_config)
        check_generation_length(options, batch.num_tokens)
    run.length = batch.num_tokens
    run.dtype = weights.dtype

    runtime = candidate.runtime if isinstance(candidate, Export) else None
    if runtime == "vllm":
        assert isinstance(original, Source) and isinstance(candidate, Export)
        _compare_with_vllm(original, original_runner, candidate, batch, options, run)
        return
    if runtime == "mlx":
        # mlx-lm runs in another process, which needs all of the original's activations first.
        label = "Running the original"
        original_runner = record_pass(original_runner, batch, options.progress, label)

    with ExitStack() as cleanup:
        candidate_runner = open_candidate(
            candidate, weights, original, original_runner, batch, options, run, cleanup
        )
        comparison = compare(
            original_runner,
            candidate_runner,
            batch,
            _choose_checks(original, candidate, candidate_runner, weights.dtype, options),
            tolerances=Tolerances(**options.tolerances),
            mappings=weights.mappings,
            load_findings=[finding for finding in run.findings if finding.check == "load"],
            progress=options.progress,
        )
        run.results += comparison.results
        if comparison.error:
            raise comparison.error
        if isinstance(original, Source):
            run.results += _check_coverage(original, comparison, weights, options)


def _choose_checks(
    original: Original,
    candidate: Candidate,
    runner: ModelRunner,
    dtype: str,
    options: ParityOptions,
) -> list[Check]:
    """Return the checks that `compare` runs besides comparing the outputs."""
    in_other_runtime = isinstance(candidate, Export) and candidate.runtime is not None
    checks: list[Check] = [SettingsCheck(), CapacityCheck()]
    if options.check_weights and isinstance(original, Source) and not in_other_runtime:
        checks.append(WeightsCheck())
    if options.generation or in_other_runtime:
        checks.append(GenerationCheck())
    if options.packed:
        checks.append(packed_check(runner))
    if options.gradients:
        checks.append(GradientsCheck())
    if options.rounding and isinstance(original, Source):
        checks.append(RoundingCheck(lambda: open_source(original, {}, options)))
    if dtype == "float16" and isinstance(runner, TransformersRunner | PortRunner):
        checks.append(OverflowCheck())
    if options.prompt is not None:
        checks.append(LossCheck())
    # The diagnosis comes last, because it explains what the other checks found.
    if isinstance(runner, TransformersRunner) and isinstance(candidate, Export):
        checks.append(Diagnoser(runner, candidate.model.config, Tolerances(**options.tolerances)))
    elif isinstance(runner, PortRunner):
        checks.append(SubmoduleCheck())
    return checks


def _compare_with_vllm(
    original: Source,
    original_runner: ModelRunner,
    export: Export,
    batch: Batch,
    options: ParityOptions,
    run: RunResults,
) -> None:
    """vLLM shows no layers, so only its log-probabilities are compared."""
    assert original.architecture
    actual = run_vllm(export.model, original.architecture, batch, options)
    run.runtime = {"name": RUNTIMES["vllm"], "version": actual.version, "dtype": actual.dtype}
    run.results.append(CheckResult("load"))
    tolerances = Tolerances(**options.tolerances)
    run.results += check_log_probabilities(
        original_runner,
        actual,
        batch.num_tokens,
        tolerances,
        options.progress,
        with_loss=options.prompt is not None,
    )


def _check_coverage(
    original: Source,
    comparison: Comparison,
    weights: CandidateWeights,
    options: ParityOptions,
) -> list[CheckResult]:
    """Check or report the weights and the behavior that a finished comparison did not reach."""
    runner = comparison.candidate
    results: list[CheckResult] = []
    if isinstance(runner, PortRunner):
        if not comparison.has_failed("function"):
            results.append(check_added_padding(runner.logits, comparison.original.vocab_size))
        use = check_port_use(comparison, runner, original)
        results.append(use)
        results.append(
            by_kind.check_port_coverage(
                original.architecture,
                comparison.original,
                max(len(original.input_ids), use.context_length),
                found_layers=bool(runner.calls),
            )
        )
    is_conversion = isinstance(runner, TransformersRunner) and isinstance(
        original.model, NativeSource
    )
    if is_conversion and options.check_weights and weights.mappings:
        results.append(check_all_mapped(weights.mappings, original.tensors))
    return results
