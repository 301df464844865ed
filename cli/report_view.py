"""A parity report on the terminal, readable without colour."""

from typing import TYPE_CHECKING

from olmo_hybrid.cli.results import Result
from olmo_hybrid.cli.terminal import say, show_notes, show_table, terminal_width

if TYPE_CHECKING:
    from olmo_hybrid.parity import Report
    from olmo_hybrid.parity.findings import OutputComparison

_WIDTH = 80
_FINDINGS_SHOWN = 8
_DIAGNOSES_SHOWN = 12


def conclude(report: "Report", *, layerwise: bool) -> Result:
    """Show the report, with the verdict last where a log's tail has it."""
    if not report.other_weights:
        _show_details(report, layerwise=layerwise)
    _paragraph(
        *(("PASS", report.verdict, "green") if report.passed else ("FAIL", report.verdict, "red"))
    )
    return Result(report.to_dict, 0 if report.passed else 1)


def _show_details(report: "Report", *, layerwise: bool) -> None:
    if report.points:
        _show_points("Output", report.points if layerwise else _highlights(report))
    if report.generation:
        _show_points("Logits in generation", report.generation)
    if report.inside:
        layer = report.inside[0].layer
        _show_points(
            f"Inside layer {layer}, isolated", [p for p in report.inside if p.layer == layer]
        )
    _show_positions(report)
    show_table(
        ("Check", "", "Result"),
        [(name, report.check_meanings[name], outcome) for name, outcome in report.checks.items()],
    )
    say(report.conditions + "\n")
    for finding in report.findings[:_FINDINGS_SHOWN]:
        layer_text = "" if finding.layer is None else f", layer {finding.layer}"
        _paragraph(f"{finding.check}{layer_text}:", finding.message)
    if len(report.findings) > _FINDINGS_SHOWN:
        say(
            f"and {len(report.findings) - _FINDINGS_SHOWN} more findings, "
            "which --json and --html list"
        )
    for where, diagnosis in report.grouped_diagnoses()[:_DIAGNOSES_SHOWN]:
        proof = " Undoing it restores agreement." if diagnosis.restores_agreement else ""
        _paragraph("Cause:", f"{diagnosis.cause} ({where}): {diagnosis.detail}.{proof}", "yellow")
        _paragraph("Fix:", diagnosis.fix, "yellow")
    show_notes(report.remarks())


def _highlights(report: "Report") -> list["OutputComparison"]:
    """What lies outside the layers, and the layers that fail or else the least accurate."""
    layers = [point for point in report.points if point.is_layer]
    failing = [point for point in layers if point.layer in report.failing_layers][:_FINDINGS_SHOWN]
    names = {
        point.name for point in failing or sorted(layers, key=lambda point: point.relative)[-1:]
    }
    return [point for point in report.points if point.layer is None or point.name in names]


def _show_points(title: str, points: list["OutputComparison"]) -> None:
    rows = [
        (
            p.name,
            f"{p.max_abs:.1e}",
            f"{p.relative:.1e}",
            f"{p.isolated.relative:.1e}" if p.isolated else "",
            p.verdict,
        )
        for p in points
    ]
    isolated = "Isolated" if any(point.isolated for point in points) else ""
    show_table((title, "Max abs", "Relative", isolated, "Verdict"), rows)
    say()


def _show_positions(report: "Report") -> None:
    point = next((point for point in report.points if not point.own.passed), None)
    if point is None:
        return
    errors, tolerance = point.own.by_position, report.tolerances["isolated_rtol"]
    size = -(-len(errors) // max(8, min(terminal_width() or _WIDTH, _WIDTH) - 12))
    marks = (
        next(
            (
                mark
                for mark, most in ((".", 1), ("+", 10), ("*", 1000))
                if all(e < most * tolerance for e in cell)
            ),
            "#",
        )
        for cell in (errors[start : start + size] for start in range(0, len(errors), size))
    )
    say(f"Relative error of {point.name} by token")
    say(f"0 {''.join(marks)} {report.length - 1}")
    say(
        f"  . under {tolerance:.0e}   + under {10 * tolerance:.0e}   * under "
        f"{1000 * tolerance:.0e}   # more\n"
    )


def _paragraph(label: str, text: str, style: str | None = None) -> None:
    say(text, label=label, style=style, width=_WIDTH)
