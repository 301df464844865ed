"""The commands of the `parity` package: `parity`, `record`, `extract` and `demo`.

Each imports its function only when it runs, so that `--help` starts quickly.
"""

from typing import Annotated, Any

import typer

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.cli.flags import LayerwiseFlag, OutArgument, SourceArgument, flags_from
from olmo_hybrid.cli.report_view import show_report
from olmo_hybrid.cli.results import CommandResult, check_status
from olmo_hybrid.cli.terminal import echo, format_size, progress_bar, show_notes
from olmo_hybrid.parity.options import ExtractOptions, ParityOptions, RecordOptions


@flags_from(ParityOptions)
def parity(
    *,
    # SOURCE is optional. Before a required argument, Typer allows that only for a list.
    source: Annotated[
        list[str] | None,
        typer.Argument(help="One checkpoint or export to compare with. Leave it out with --trace."),
    ] = None,
    model: Annotated[str, typer.Argument(help="The Hugging Face folder or Hub id to check.")],
    layerwise: LayerwiseFlag = False,
    **options: Any,
) -> CommandResult:
    """Call `parity`, and show its report."""
    from olmo_hybrid.parity import parity

    if source and len(source) > 1:
        raise Refusal(
            "invalid_usage",
            f"parity takes a source and a model, but got {len(source) + 1} paths.",
            "Put quotes around a path that contains spaces.",
        )
    with progress_bar() as progress:
        report = parity(source[0] if source else None, model, progress=progress, **options)
    show_report(report, layerwise=layerwise)
    return CommandResult(report.to_dict, check_status(report.passed))


@flags_from(RecordOptions)
def record(
    source: SourceArgument,
    trace: Annotated[str, typer.Argument(help="The file to write.")],
    **options: Any,
) -> CommandResult:
    """Call `record`, and show the file that it wrote."""
    from olmo_hybrid.parity import record

    with progress_bar() as progress:
        path = record(source, trace, progress=progress, **options)
    echo(str(path), label="Wrote", color="green")
    return CommandResult(lambda: {"trace": str(path)})


@flags_from(ExtractOptions)
def extract(source: SourceArgument, out: OutArgument, **options: Any) -> CommandResult:
    """Call `extract`, and show what it wrote."""
    from olmo_hybrid.parity import extract

    with progress_bar() as progress:
        plan = extract(source, out, progress=progress, **options)
    size = f"{format_size(plan.nbytes)} in {plan.dtype.name}"
    echo(f"{out}: {len(plan.tensors):,} tensors, {size}", label="Wrote", color="green")
    show_notes(plan.notes)
    echo("Add your modeling code next. Run `olmo-hybrid docs porting` to see how.")
    return CommandResult(plan.to_dict)


def demo(
    out: Annotated[
        str | None, typer.Argument(help="Keep the checkpoint and its export here.")
    ] = None,
    model: Annotated[
        str, typer.Option(help="hybrid-tiny, olmo3.5-tiny or olmo2-tiny.", metavar="NAME")
    ] = "hybrid-tiny",
) -> CommandResult:
    """Call `demo`, and show its report for every layer."""
    from olmo_hybrid.parity import demo

    echo("Building a small hybrid with OLMo-core, converting it and comparing the two.")
    report = demo(out, model=model)
    show_report(report, layerwise=True)
    return CommandResult(report.to_dict, check_status(report.passed))
