"""The commands of the `convert` package: `convert`, `import`, `inspect`, `diff` and `average`.

Each imports its function only when it runs, so that `--help` starts quickly.
"""

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from olmo_hybrid.checkpoint.errors import join_names
from olmo_hybrid.checkpoint.storage.locations import ParsedLocation
from olmo_hybrid.cli.flags import LayerwiseFlag, OutArgument, SourceArgument, flags_from
from olmo_hybrid.cli.report_view import show_report
from olmo_hybrid.cli.results import CommandResult, check_status
from olmo_hybrid.cli.terminal import echo, format_size, progress_bar, show_notes, show_table
from olmo_hybrid.convert.options import (
    AverageOptions,
    ConfigOptions,
    ConvertOptions,
    DiffOptions,
    ImportOptions,
)

if TYPE_CHECKING:
    from olmo_hybrid.convert import Diff, Plan

_ModelArgument = Annotated[
    str, typer.Argument(help="An OLMo-core checkpoint, a Hugging Face folder or a Hub id.")
]


@flags_from(ConvertOptions)
def convert(
    source: SourceArgument, out: OutArgument, layerwise: LayerwiseFlag = False, **options: Any
) -> CommandResult:
    """Call `convert`, and show what it wrote and the parity report, if there is one."""
    from olmo_hybrid.convert import convert

    if layerwise:
        options["parity"] = True
    with progress_bar() as progress:
        plan = convert(source, out, progress=progress, **options)

    _show_plan(plan, out, dry_run=options["dry_run"])
    if not options["no_tokenizer"]:
        origin = f"from {plan.chat_template}" if plan.chat_template else "none"
        echo(origin, label="Chat template:")
    if plan.report:
        show_report(plan.report, layerwise=layerwise)
        return CommandResult(plan.to_dict, check_status(plan.report.passed))
    if not options["dry_run"]:
        words = [str(ParsedLocation(source)), out]
        if config := options.get("config"):
            words += ["--config", str(ParsedLocation(config))]
        echo(f"Check it with: olmo-hybrid parity {shlex.join(words)}", wrap=False)
    return CommandResult(plan.to_dict)


@flags_from(ImportOptions)
def import_model(
    model: Annotated[str, typer.Argument(help="A Hugging Face folder or Hub id.")],
    out: OutArgument,
    **options: Any,
) -> CommandResult:
    """Call `import_model`, and show what it wrote."""
    from olmo_hybrid.convert import import_model

    with progress_bar() as progress:
        plan = import_model(model, out, progress=progress, **options)
    _show_plan(plan, out, dry_run=options["dry_run"])
    return CommandResult(plan.to_dict)


def _show_plan(plan: "Plan", out: str, *, dry_run: bool) -> None:
    """Summarize a conversion. For a dry run, also list each tensor with its sources."""
    if dry_run:
        sources: dict[str, list[str]] = {}
        for mapping in plan.mappings:
            sources.setdefault(mapping.target.name, []).append(mapping.source.name)
        for name, shape in plan.tensors.items():
            unique_sources = dict.fromkeys(sources[name])
            echo(f"{name} {list(shape)} <- {', '.join(unique_sources)}", wrap=False)
        echo(join_names(plan.files, 20), label="Files:")
    echo(
        f"{out}: {plan.model_type}, {len(plan.tensors):,} tensors, {plan.parameters:,} parameters, "
        f"{format_size(plan.nbytes)} in {plan.dtype.name}",
        label="Would write" if dry_run else "Wrote",
        color="green",
    )
    show_notes(plan.notes)


@flags_from(ConfigOptions)
def inspect(source: SourceArgument, **options: Any) -> CommandResult:
    """Call `inspect`, and show the checkpoint's description."""
    from olmo_hybrid.convert import inspect
    from olmo_hybrid.convert.families.runtime_status import STATUS_HEADER

    result = inspect(source, **options)
    tied = "tied" if result.tied else "untied"
    parameters = f"{result.parameters:,} parameters"
    if result.active_parameters < result.parameters:
        parameters += f" ({result.active_parameters:,} active)"
    rows = {
        "model": (
            f"{result.model_type}, hidden size {result.width}, vocabulary {result.vocab:,} ({tied})"
        ),
        **result.layers,
        "size": f"{parameters}, {format_size(result.nbytes)} of {' and '.join(result.dtypes)}",
        "stored as": f"{result.form}, {result.tensors:,} tensors in {result.chunks:,} chunks",
    }
    echo(result.source)
    show_table(("", ""), rows.items())
    if result.runtimes:
        echo("")
        show_table(STATUS_HEADER, [status.cells for status in result.runtimes])
        echo("")
    echo(result.verdict, label="Verdict:", color="red" if result.reasons else "green")
    for reason in result.reasons:
        echo(f"  {reason}")
    show_notes(result.notes)
    return CommandResult(lambda: asdict(result))


@flags_from(DiffOptions)
def diff(
    a: _ModelArgument,
    b: _ModelArgument,
    tensors: Annotated[
        bool, typer.Option("--tensors", help="Show each tensor that changed.")
    ] = False,
    **options: Any,
) -> CommandResult:
    """Call `diff`, and show the differences."""
    from olmo_hybrid.convert import diff

    with progress_bar() as progress:
        result = diff(a, b, progress=progress, **options)

    changed = [tensor for tensor in result.tensors if tensor.max_abs]
    if changed and tensors:
        rows = [(row.name, f"{row.relative:.1e}", f"{row.max_abs:.1e}") for row in changed]
        show_table(("Weights", "Relative", "Max abs"), rows)
    elif changed:
        _show_layer_changes(result)
    other_differences = {
        "Config:": result.config,
        "Tokenizer:": result.tokenizer,
        "File:": result.files,
        "Tensor:": result.unpaired,
    }
    for label, lines in other_differences.items():
        for line in lines:
            echo(line, label=label)
    show_notes(result.notes)
    echo(
        f"{len(changed):,} of {len(result.tensors):,} tensors changed.",
        label="SAME" if result.same else "DIFFERENT",
        color="green" if result.same else "red",
    )
    return CommandResult(result.to_dict, check_status(result.same))


def _show_layer_changes(result: "Diff") -> None:
    """Show a row for each layer, which names the tensor that changed most in it."""
    most_changed = {}
    for tensor in sorted(result.tensors, key=lambda tensor: tensor.relative):
        if tensor.max_abs and tensor.layer is not None:
            most_changed[tensor.layer] = tensor.name.partition(f".{tensor.layer}.")[2]
    rows = []
    for row in result.layers:
        tensor_name = "" if row.layer is None else most_changed.get(row.layer, "")
        rows.append((row.name, f"{row.relative:.1e}", f"{row.max_abs:.1e}", tensor_name))
    show_table(("Weights", "Relative", "Max abs", "Most changed"), rows)


@flags_from(AverageOptions)
def average(
    steps: Annotated[list[str], typer.Argument(help="Two or more OLMo-core checkpoints.")],
    out: OutArgument,
    **options: Any,
) -> CommandResult:
    """Call `average`, and show each checkpoint's share."""
    from olmo_hybrid.convert import average

    with progress_bar() as progress:
        result = average(steps, out, progress=progress, **options)
    rows = [(item["name"], f"{item['weight']:.4g}") for item in result.ingredients]
    show_table(("Ingredient", "Share"), rows)
    echo(
        f"{out}: {result.parameters:,} parameters, {format_size(result.nbytes)} in float32",
        label="Wrote",
        color="green",
    )
    show_notes(result.notes)
    return CommandResult(result.to_dict)
