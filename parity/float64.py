"""Settle a narrow failure by running the whole check again, with the recurrences in float64.

A chunked kernel for linear attention sums the log-decays, and then takes differences of the sums.
If a head forgets quickly, the sums are large, and float32 loses the digits of their differences.
The second run has the same code and the same tolerances, so a real fault fails it too.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.failures import ModelRunError
from olmo_hybrid.parity.results import (
    UNKNOWN,
    CheckResult,
    Diagnosis,
    GenerationResult,
    GradientComparison,
    GradientsResult,
    OutputComparison,
    OutputsResult,
    PackedResult,
    RunResults,
    SettledOutput,
    SettledResult,
    UseResult,
)

NARROW_MULTIPLE = 100
"""A failure is narrow if its relative error is under this many times the tolerance."""
# If one of these checks fails in a layer, arithmetic is not what is wrong there.
_EXPLAINING_CHECKS = ("load", "weights", "settings")
_CHECKS_WITHOUT_OUTPUTS = (*_EXPLAINING_CHECKS, "tokenizer", "files", "precision", "config")
_IN_PLACE_PRODUCTS = ("addmm_", "baddbmm_")


class Float64Recurrences(TorchFunctionMode):
    """Computes cumulative sums in float64, and all that follows from them up to a linear layer.

    This needs no knowledge of a kernel, so it also works for one in a user's own code.
    """

    def __init__(self) -> None:
        super().__init__()
        self.was_used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "cumsum" and args and args[0].dtype == torch.float32:
            self.was_used = True
            args = _upcast(args)
        elif name == "linear" and len(args) > 1 and _has_float64(args[0]):
            args = (args[0].to(args[1].dtype), *args[1:])
        elif name in _IN_PLACE_PRODUCTS:
            # The result's dtype is fixed, so the factors take that one.
            args = tuple(tensor.to(args[0].dtype) for tensor in args)
        elif _needs_one_dtype(name) and _has_float64(args):
            args = _upcast(args)
        return func(*args, **kwargs)


def _needs_one_dtype(name: str) -> bool:
    """Casts and in-place functions keep their dtypes, and operators other than `@` mix them."""
    if name in ("to", "type_as"):
        return False
    return not name.endswith("_") or name.endswith("matmul__")


def _has_float64(value: Any) -> bool:
    if type(value) in (tuple, list):
        return any(_has_float64(item) for item in value)
    return isinstance(value, Tensor) and value.dtype == torch.float64 and value.ndim > 0


def _upcast(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_upcast(item) for item in value)
    if isinstance(value, Tensor) and value.dtype == torch.float32:
        return value.double()
    return value


def run_and_settle(
    run_models: Callable[[RunResults], None], run: RunResults, tolerances: Tolerances
) -> None:
    """Call `run_models` with `run`. If float64 then settles a failure, `run` gets those results."""
    second = replace(run, results=list(run.results))
    run_models(run)
    # Another runtime computes in its own process, with its own arithmetic.
    if run.runtime or not _arithmetic_may_explain(run, tolerances):
        return
    try:
        with Float64Recurrences() as mode:
            run_models(second)
    except ModelRunError:
        # This model's code cannot compute in float64, so the first verdict stands.
        return
    if not mode.was_used or not _failures(run) - _failures(second):
        return

    if not all(math.isfinite(stage.largest_error) for stage in _gradients(run).values()):
        # A gradient that overflows in float32 would ruin a user's training.
        return

    in_float32 = _outputs(run)
    if not in_float32.keys() <= _outputs(second).keys():
        # A use of a port that raises an error in float64 has not been settled.
        return
    settled = []
    for name, output in _outputs(second).items():
        before = in_float32.get(name)
        if before is None:
            continue
        if not before.own.passed and output.own.passed:
            if not _is_narrow(before, tolerances):
                # Users compute in float32 at best, and would meet this large error.
                _blame_float32(run, second)
                return
            is_isolated = before.isolated is not None
            settled.append(SettledOutput.of(name, before.own, output.own, isolated=is_isolated))
        elif name == "logits":
            settled.append(SettledOutput.of(name, before, output, isolated=False))
    settled += _settled_gradients(run, second)
    run.results = [*second.results, SettledResult("float64", outputs=settled)]


def _settled_gradients(first: RunResults, second: RunResults) -> list[SettledOutput]:
    """Return both figures for each stage whose gradients agree only in the second run.

    Their failure need not be narrow. The gradient of a fast decay is almost zero, so the same lost
    digits are a large part of it.
    """
    in_float32 = _gradients(first)
    settled = []
    for name, stage in _gradients(second).items():
        before = in_float32.get(name)
        if before and not before.passed and stage.passed:
            settled.append(
                SettledOutput(
                    f"{name} gradients",
                    isolated=False,
                    float32_max_abs=None,
                    float32_relative=before.largest_error,
                    float64_max_abs=None,
                    float64_relative=stage.largest_error,
                )
            )
    return settled


def _gradients(run: RunResults) -> dict[str, GradientComparison]:
    results = [result for result in run.results if isinstance(result, GradientsResult)]
    return {stage.name: stage for result in results for stage in result.stages}


def _blame_float32(run: RunResults, second: RunResults) -> None:
    """Name float32 as the cause in each layer that fails in `run`, and no longer in `second`."""
    layers = {finding.layer for finding in run.findings if finding.layer is not None}
    layers -= {finding.layer for finding in second.findings}
    for result in run.results:
        result.diagnoses = [
            diagnosis
            for diagnosis in result.diagnoses
            if diagnosis.cause != UNKNOWN or diagnosis.layer not in layers
        ]
    detail = "the layer agrees in float64, but in float32 its chunked kernel loses too many digits"
    fix = "Some head forgets extremely fast. Check the source's A_log, dt_bias and decay weights."
    diagnoses = [Diagnosis(layer, "float32 precision", detail, fix) for layer in sorted(layers)]
    run.results.append(CheckResult("diagnosis", diagnoses=diagnoses))


def _arithmetic_may_explain(run: RunResults, tolerances: Tolerances) -> bool:
    """Return whether some layer fails although no weight or setting of it is known to be wrong."""
    failing = {layer for check, layer, _ in _failures(run) if check not in _CHECKS_WITHOUT_OUTPUTS}
    explained = {layer for check, layer, _ in _failures(run) if check in _EXPLAINING_CHECKS}
    checked = {result.check for result in run.results if result.ran}
    wrong_outputs = {layer for check, layer, _ in _failures(run) if check == "function"}
    if checked.issuperset(_EXPLAINING_CHECKS) and wrong_outputs - explained:
        # With all else ruled out, a second run may name the cause even of a large error.
        return True
    far_off = {
        output.layer for output in _outputs(run).values() if not _is_narrow(output, tolerances)
    }
    return bool(failing - explained - far_off)


def _is_narrow(output: OutputComparison, tolerances: Tolerances) -> bool:
    tolerance = tolerances.isolated_rtol if output.is_layer else tolerances.rtol
    return output.own.relative < NARROW_MULTIPLE * tolerance


def _failures(run: RunResults) -> set[tuple[str, int | None, str]]:
    return {(finding.check, finding.layer, finding.name) for finding in run.findings}


def _outputs(run: RunResults) -> dict[str, OutputComparison]:
    outputs = {}
    for result in run.results:
        if isinstance(result, OutputsResult | GenerationResult | UseResult):
            outputs.update({output.name: output for output in result.outputs})
        elif isinstance(result, PackedResult):
            for call in result.packing.calls:
                for output in call.outputs:
                    outputs[f"{output.name} on a packed row ({call.name})"] = output
    return outputs
