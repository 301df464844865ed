"""Show a parity report on the terminal, in a form that is also readable without color."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from olmo_hybrid.cli.mapping_view import show_weight_mapping
from olmo_hybrid.cli.terminal import echo, show_notes, show_table, terminal_width

if TYPE_CHECKING:
    from olmo_hybrid.parity import Report
    from olmo_hybrid.parity.results import OutputComparison

_LINE_WIDTH = 80
_MAX_FINDINGS = 8
_MAX_DIAGNOSES = 12
# The character for tokens whose error is under this multiple of the tolerance. Above those: "#".
_ERROR_MARKS = {".": 1, "+": 10, "*": 1000}


def show_report(report: "Report", *, layerwise: bool) -> None:
    """Print a report. The verdict comes last, so that the end of a log has it.

    Args:
        report: What `parity` returned.
        layerwise: Whether to show every layer, and not only the worst ones.
    """
    # If the model has another checkpoint's weights, everything differs and details do not help.
    if not report.other_weights:
        show_weight_mapping(report.weight_mapping)
        _show_outputs(report, layerwise=layerwise)
        _show_uses(report)
        _show_gradients(report, layerwise=layerwise)
        _show_settled(report)
        _show_loss(report)
        _show_error_by_token(report)
        _show_checks(report)
        _show_findings(report)
        _show_diagnoses(report)
        show_notes(report.remarks())
    if report.passed:
        echo(report.verdict, label="PASS", color="green", log_width=_LINE_WIDTH)
    else:
        echo(report.verdict, label="FAIL", color="red", log_width=_LINE_WIDTH)


def _show_outputs(report: "Report", *, layerwise: bool) -> None:
    if report.points:
        _show_comparisons("Output", report.points if layerwise else _main_outputs(report))
    if report.generation:
        _show_comparisons("Logits in generation", report.generation)
    if report.packed:
        for call in report.packed.calls:
            outputs = call.outputs if layerwise else _main_packed_outputs(call.outputs)
            _show_comparisons(f"Packed, {call.name}", outputs)
    if report.inside:
        layer = report.inside[0].layer
        outputs = [output for output in report.inside if output.layer == layer]
        _show_comparisons(f"Inside layer {layer}, isolated", outputs)


def _main_outputs(report: "Report") -> list["OutputComparison"]:
    """Return the outputs outside the layers, and the failing layers or else the least accurate."""
    layers = [output for output in report.points if output.is_layer]
    shown = [output for output in layers if output.layer in report.failing_layers]
    if not shown:
        shown = sorted(layers, key=lambda output: output.relative)[-1:]
    names = {output.name for output in shown[:_MAX_FINDINGS]}
    # The input of a layer has a row only if the model changed it.
    names |= {f"{name}.input" for name in names}
    return [output for output in report.points if output.layer is None or output.name in names]


def _main_packed_outputs(outputs: list["OutputComparison"]) -> list["OutputComparison"]:
    """Return the first layers that are wrong by themselves, and the logits."""
    *layers, logits = outputs
    wrong = [output for output in layers if not output.own.passed]
    return [*wrong[:_MAX_FINDINGS], logits]


def _show_comparisons(title: str, outputs: Sequence["OutputComparison"]) -> None:
    rows = []
    for output in outputs:
        max_abs = f"{output.max_abs:.1e}"
        relative = f"{output.relative:.1e}"
        isolated = f"{output.isolated.relative:.1e}" if output.isolated else ""
        rows.append((output.name, max_abs, relative, isolated, output.verdict))
    isolated_title = "Isolated" if any(output.isolated for output in outputs) else ""
    show_table((title, "Max abs", "Relative", isolated_title, "Verdict"), rows)
    echo()


def _show_uses(report: "Report") -> None:
    if not report.uses:
        return
    rows = []
    for use in report.uses:
        rows.append((use.name, "" if use.max_abs is None else f"{use.max_abs:.1e}", use.status))
    show_table(("Logits in ordinary use", "Max abs", "Result"), rows)
    echo()


def _show_settled(report: "Report") -> None:
    if not report.settled:
        return
    rows = [
        (output.label, f"{output.float32_relative:.1e}", f"{output.float64_relative:.1e}")
        for output in report.settled
    ]
    show_table(("Settled in float64", "Relative in float32", "In float64"), rows)
    echo()


def _show_loss(report: "Report") -> None:
    if not report.loss:
        return
    labels = {"source": "source", "export": "export", "uniform": "a uniform guess"}
    rows = [(label, f"{report.loss[key]:.4f}") for key, label in labels.items()]
    show_table(("Loss on the prompt", "Nats per token"), rows)
    echo()


def _show_gradients(report: "Report", *, layerwise: bool) -> None:
    """Show the embeddings, the head, and the failing layers or else the least accurate."""
    stages = report.gradients
    if not stages:
        return
    if not layerwise:
        layers = [stage for stage in stages if stage.layer is not None]
        shown = [stage for stage in layers if not stage.passed][:_MAX_FINDINGS]
        if not shown:
            shown = sorted(layers, key=lambda stage: stage.largest_error)[-1:]
        stages = [stage for stage in stages if stage.layer is None or stage in shown]
    rows = []
    for stage in stages:
        worst = stage.worst_weight
        input_error = "" if stage.input is None else f"{stage.input:.1e}"
        weight_error = f"{stage.weights[worst]:.1e}" if worst else ""
        weight_name = (worst or "").split(f".{stage.layer}.", 1)[-1].removesuffix(".weight")
        verdict = "ok" if stage.passed else "FAIL"
        rows.append((stage.name, input_error, weight_error, weight_name, verdict))
    show_table(("Gradient", "Input", "Weights", "Least accurate", "Verdict"), rows)
    echo()


def _show_error_by_token(report: "Report") -> None:
    """Draw one line that shows at which positions the first failing output is wrong."""
    failing = [output for output in report.points if not output.own.passed]
    if not failing:
        return
    errors = failing[0].own.by_position
    tolerance = report.tolerances["isolated_rtol"]
    # Twelve columns are left for the first and the last position.
    line_width = min(terminal_width() or _LINE_WIDTH, _LINE_WIDTH)
    tokens_per_mark = math.ceil(len(errors) / max(8, line_width - 12))
    marks = ""
    for start in range(0, len(errors), tokens_per_mark):
        marks += _error_mark(errors[start : start + tokens_per_mark], tolerance)
    legend = [f"{mark} under {factor * tolerance:.0e}" for mark, factor in _ERROR_MARKS.items()]
    echo(f"Relative error of {failing[0].name} by token")
    echo(f"0 {marks} {report.length - 1}")
    echo(f"  {'   '.join(legend)}   # more\n")


def _error_mark(errors: Sequence[float], tolerance: float) -> str:
    for mark, factor in _ERROR_MARKS.items():
        if all(error < factor * tolerance for error in errors):
            return mark
    return "#"


def _show_checks(report: "Report") -> None:
    rows = [(name, report.check_meanings[name], status) for name, status in report.checks.items()]
    show_table(("Check", "", "Result"), rows)
    echo(report.conditions + "\n")


def _show_findings(report: "Report") -> None:
    for finding in report.findings[:_MAX_FINDINGS]:
        label = finding.check
        if finding.layer is not None:
            label += f", layer {finding.layer}"
        echo(finding.message, label=f"{label}:", log_width=_LINE_WIDTH)
    num_hidden = len(report.findings) - _MAX_FINDINGS
    if num_hidden > 0:
        echo(f"and {num_hidden} more findings, which --json and --html list")


def _show_diagnoses(report: "Report") -> None:
    for where, diagnosis in report.grouped_diagnoses()[:_MAX_DIAGNOSES]:
        cause = f"{diagnosis.cause} ({where}): {diagnosis.detail}."
        if diagnosis.restores_agreement:
            cause += " Undoing it restores agreement."
        echo(cause, label="Cause:", color="yellow", log_width=_LINE_WIDTH)
        echo(diagnosis.fix, label="Fix:", color="yellow", log_width=_LINE_WIDTH)
