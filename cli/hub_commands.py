"""The commands of the `hub` package: `push`, `series` and `verify`.

Each imports its function only when it runs, so that `--help` starts quickly.
"""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from olmo_hybrid.checkpoint.errors import join_names
from olmo_hybrid.cli.flags import OutArgument, flags_from
from olmo_hybrid.cli.results import CHECK_FAILED, REFUSED, CommandResult, check_status
from olmo_hybrid.cli.terminal import echo, format_size, progress_bar, show_notes, show_table
from olmo_hybrid.hub.options import PushOptions, SeriesOptions

if TYPE_CHECKING:
    from olmo_hybrid.hub import StepResult


@flags_from(PushOptions)
def push(
    export: Annotated[str, typer.Argument(help="The folder of an export that has passed parity.")],
    repo_id: Annotated[str, typer.Argument(help="Such as my-org/my-model.")],
    **options: Any,
) -> CommandResult:
    """Call `push`, and show what it uploaded and removed."""
    from olmo_hybrid.hub import push

    result = push(export, repo_id, **options)

    dry_run = options["dry_run"]
    destination = result.url or f"{result.repo_id}, branch {result.branch}"
    if result.changed is False:
        echo(f"{destination} is already up to date.", label="Nothing changed:", color="green")
    else:
        label = "Would push" if dry_run else "Pushed"
        echo(f"{format_size(result.nbytes)} to {destination}", label=label, color="green")
    echo(join_names(result.files, 20), label="Files:")
    if result.removed or options["ask_hub"]:
        label = "Would remove:" if dry_run else "Removed:"
        echo(", ".join(result.removed) or "nothing", label=label)
    elif dry_run:
        echo("Add --ask-hub to see what would be deleted from the branch.")
    show_notes(result.notes)
    if not options["verify"]:
        show_notes(["Parity was not verified, and the model card says so."])
    return CommandResult(lambda: asdict(result))


@flags_from(SeriesOptions)
def series(
    run: Annotated[
        str,
        typer.Argument(help="A folder of stepN folders, or a text or CSV list of paths or URLs."),
    ],
    out: OutArgument,
    **options: Any,
) -> CommandResult:
    """Call `series`, and show each step as it ends, then a table of them all."""
    from olmo_hybrid.hub import series

    def show_step(step: "StepResult") -> None:
        line = f"{step.name}: {step.status}"
        # Messages are listed at the end, but with --watch that may be days away.
        if options["watch"] and step.message:
            line += f". {step.message}"
        echo(line, stderr=True)

    with progress_bar() as progress:
        result = series(run, out, progress=progress, on_step=show_step, **options)

    header = ["Step", "Status"]
    if options.get("push"):
        header += ["Branch", "Commit"]
    rows = []
    for step in result.steps:
        row = [step.name, step.status]
        if options.get("push"):
            row += [step.branch or "", (step.commit or "")[:8]]
        rows.append(row)
    show_table(header, rows)
    for step in result.steps:
        if step.message:
            echo(step.message, label=f"{step.name}:", color="red")
    for warning in result.warnings:
        echo(warning, label="Warning:", color="yellow")

    counts = Counter(step.status for step in result.steps)
    totals = ", ".join(f"{count} {status}" for status, count in counts.items())
    echo(f"{totals}." if totals else "No steps.")
    if counts["failed"]:
        return CommandResult(result.to_dict, CHECK_FAILED)
    if counts["error"]:
        return CommandResult(result.to_dict, REFUSED)
    return CommandResult(result.to_dict)


def verify(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face folder or Hub id that has a parity receipt.")
    ],
    revision: Annotated[
        str | None, typer.Option(help="The branch, tag or commit of a Hub model.", metavar="REF")
    ] = None,
) -> CommandResult:
    """Call `verify`, and show the files that differ from the receipt."""
    from olmo_hybrid.hub import verify

    result = verify(model, revision=revision)

    differences = {"Changed:": result.changed, "Added:": result.added, "Lost:": result.lost}
    for label, files in differences.items():
        for file in files:
            echo(file, label=label, color="red")
    show_notes(result.notes)
    if result.passed:
        verdict = f"All {len(result.intact)} files of {result.model} are those that passed parity."
        echo(verdict, label="PASS", color="green")
    else:
        reason = result.fault or "its files are not those that passed parity"
        verdict = f"{result.model}: {reason}. Restore it, or run parity again."
        echo(verdict, label="FAIL", color="red")
    return CommandResult(result.to_dict, check_status(result.passed))
