"""Decide about outputs that fail only through the error that earlier layers passed on.

In a deep model, float32 rounding alone can build up past a tolerance. So the original is run again
with tiny noise, to measure how far it drifts from itself.
"""

import torch
from torch import Tensor

from olmo_hybrid.parity.checks.base import Comparison
from olmo_hybrid.parity.checks.outputs import Tolerances, output_finding
from olmo_hybrid.parity.difference import Difference
from olmo_hybrid.parity.results import (
    CheckResult,
    Finding,
    GenerationResult,
    Measure,
    NoiseResult,
    OutputsResult,
    PackedResult,
)
from olmo_hybrid.parity.runners.base import NORMED, ModelRunner, first_input
from olmo_hybrid.parity.runners.routing import replay_routing

NOISE_MULTIPLE = 8
"""An error that is past a tolerance passes if it is at most this many times the drift."""
_NUM_NOISY_RUNS = 4
_NOISE_SCALE = torch.finfo(torch.float32).eps


def check_accumulated_error(comparison: Comparison) -> CheckResult | None:
    """Fail the outputs that are past a tolerance, unless float32 noise explains all of them."""
    if comparison.has_failed("function"):
        # Some stage is wrong by itself, which explains the later outputs.
        return None
    suspects = _past_tolerance(comparison.results)
    if not suspects:
        return None
    # A trace cannot be run again. The candidate can, and each of its layers agrees with the trace.
    runner = comparison.original.live or comparison.full_pass.live
    # A leak between packed documents says nothing about the error in a plain row.
    is_wrong = any(finding.check != "packed" for finding in comparison.findings)
    if runner and not is_wrong:
        drift = _measure_drift(runner, comparison)
        unexplained = [
            (finding, error)
            for finding, error in suspects
            if not _is_noise(error, drift[finding.name], comparison.tolerances)
        ]
        if not unexplained:
            last, error = suspects[-1]
            _mark_as_passed(comparison.results)
            noise = {
                "name": last.name,
                "error": error.max_abs,
                "drift": drift[last.name].max_abs,
                "multiple": NOISE_MULTIPLE,
            }
            return NoiseResult("noise", noise=noise)
        suspects = unexplained

    # Later outputs inherit the error, so each check reports only its first.
    result = CheckResult("noise")
    for check in ("function", "generation", "packed"):
        findings = [finding for finding, _ in suspects if finding.check == check]
        result.findings += findings[:1]
    return result


def _past_tolerance(results: list[CheckResult]) -> list[tuple[Finding, Measure]]:
    """Return each output that is past a tolerance, as the finding that it would be."""
    in_other_passes = []
    in_full_pass: list[tuple[Finding, Measure]] = []
    for result in results:
        if isinstance(result, GenerationResult | PackedResult):
            in_other_passes += result.past_tolerance
        elif isinstance(result, OutputsResult):
            for output in result.outputs:
                if not output.passed:
                    in_full_pass.append((output_finding(output, output), output))
    return in_other_passes + in_full_pass


def _mark_as_passed(results: list[CheckResult]) -> None:
    for result in results:
        if isinstance(result, OutputsResult | GenerationResult | PackedResult):
            for output in result.outputs:
                output.passed = True


def _is_noise(error: Measure, drift: Measure, tolerances: Tolerances) -> bool:
    allowed_absolute = max(tolerances.atol, NOISE_MULTIPLE * drift.smallest_atol)
    allowed_relative = max(tolerances.rtol, NOISE_MULTIPLE * drift.relative)
    return error.smallest_atol <= allowed_absolute and error.relative <= allowed_relative


def _measure_drift(runner: ModelRunner, comparison: Comparison) -> dict[str, Measure]:
    """Return, for each output, how far several noisy runs of a model are from a plain run.

    Changing each layer's input by about its last bit changes every rounding within the layer.
    """
    generator = torch.Generator().manual_seed(0)
    drift = {}
    # The first is the plain run's.
    states = [first_input(runner, comparison.batch)] * (1 + _NUM_NOISY_RUNS)
    for index in range(runner.num_layers):
        with runner.layer(index) as layer:
            runs = [layer.run(states[0])]
            # Sending a token to another expert would be a jump, not noise.
            same_experts = replay_routing(runs[0].routing)
            for hidden in states[1:]:
                noise = torch.randn(hidden.shape, generator=generator).to(hidden.device)
                runs.append(layer.run(hidden + hidden * noise * _NOISE_SCALE, same_experts))
        states = [run.hidden for run in runs]
        for role, name in comparison.output_names[index].items():
            values = torch.cat([run.by_role()[role] for run in runs])
            drift[name] = Difference.of(*_plain_and_noisy(values))
        if comparison.progress:
            comparison.progress("Measuring float32 noise", index + 1, runner.num_layers)

    normed = runner.final_norm(torch.cat(states))
    drift[NORMED] = Difference.of(*_plain_and_noisy(normed))
    num_tokens = comparison.batch.num_tokens
    drift["logits"] = Difference(_NUM_NOISY_RUNS * num_tokens)
    for tokens in runner.row_chunks(len(states) * num_tokens):
        drift["logits"].add(*_plain_and_noisy(runner.head(tokens).logits(normed)))
    return {name: comparison.tolerances.measure(name, found) for name, found in drift.items()}


def _plain_and_noisy(stacked: Tensor) -> tuple[Tensor, Tensor]:
    """Split stacked runs into the plain one, repeated, and the noisy ones."""
    runs = stacked.unflatten(0, (1 + _NUM_NOISY_RUNS, -1))
    return runs[:1].expand_as(runs[1:]), runs[1:]
