"""`push`, `series` and `verify`."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from olmo_hybrid.checkpoint.errors import join_names
from olmo_hybrid.cli import options as o
from olmo_hybrid.cli.results import Result
from olmo_hybrid.cli.terminal import progress_bar, say, show_notes, show_table, size_text

if TYPE_CHECKING:
    from olmo_hybrid.hub import StepResult


def push(
    context: typer.Context,
    export: Annotated[
        str, typer.Argument(metavar="HF_DIR", help="An export that has passed parity.")
    ],
    repo_id: Annotated[str, typer.Argument(help="Such as my-org/my-model.")],
    revision: Annotated[str, o.option("The branch to write.", metavar="BRANCH")] = "main",
    public: o.Public = False,
    dry_run: o.DryRun = False,
    ask_hub: Annotated[
        bool, o.option("With --dry-run, also show what would be deleted.", "--ask-hub")
    ] = False,
    verify: Annotated[
        bool, o.option("Require a parity receipt. Without one, the card says so.")
    ] = True,
    license: o.License = None,
    base_model: o.BaseModel = None,
    tags: o.Tags = None,
    card_template: o.CardTemplate = None,
    license_file: o.LicenseFile = None,
    json: o.Json = None,
) -> Result:
    """Upload a verified export to the Hugging Face Hub."""
    from olmo_hybrid.hub import push

    pushed = push(**o.given(context))
    where = pushed.url or f"{pushed.repo_id}, branch {pushed.branch}"
    if pushed.changed is False:
        say(f"{where} is already up to date.", label="Nothing changed:", style="green")
    else:
        label = "Would push" if dry_run else "Pushed"
        say(f"{size_text(pushed.nbytes)} to {where}", label=label, style="green")
    say(join_names(pushed.files, 20), label="Files:")
    if pushed.removed or ask_hub:
        label = "Would remove:" if dry_run else "Removed:"
        say(", ".join(pushed.removed) or "nothing", label=label)
    elif dry_run:
        say("Add --ask-hub to see what would be deleted from the branch.")
    show_notes(
        pushed.notes + ([] if verify else ["Parity was not verified, and the model card says so."])
    )
    return Result(lambda: asdict(pushed))


def series(
    context: typer.Context,
    run: Annotated[
        str,
        typer.Argument(help="A folder of stepN folders, or a text or CSV list of paths or URLs."),
    ],
    out: o.Out,
    steps: Annotated[
        list[str] | None, o.option("Only these: 1000,2000 or 1000-5000 or last.", metavar="LIST")
    ] = None,
    stages: Annotated[
        list[str] | None,
        o.option("Only this stage or ingredient of a list. Repeatable.", "--stage", metavar="NAME"),
    ] = None,
    watch: Annotated[
        bool, o.option("Go on with each step as training saves it.", "--watch")
    ] = False,
    idle_timeout: Annotated[
        float | None,
        o.option(
            "End --watch once nothing is saved for this long. Default: never.", metavar="SECONDS"
        ),
    ] = None,
    push: Annotated[
        str | None, o.option("Push each step to a branch of this repo.", metavar="REPO_ID")
    ] = None,
    branch: Annotated[
        str, o.option("Branch names, from {name}, {stage} and {step}.", metavar="TEMPLATE")
    ] = "{name}",
    main: Annotated[bool, o.option("Also put the last step on main.", "--main")] = False,
    public: o.Public = False,
    delete_after_push: Annotated[
        bool, o.option("Delete each export once its push is verified.", "--delete-after-push")
    ] = False,
    license: o.License = None,
    base_model: o.BaseModel = None,
    tags: o.Tags = None,
    card_template: o.CardTemplate = None,
    license_file: o.LicenseFile = None,
    scheduler: Annotated[
        str | None, o.option("Run on this Dask cluster.", metavar="ADDRESS")
    ] = None,
    json: o.Json = None,
    overwrite: Annotated[
        bool,
        o.option(
            "Also replace edited exports, and other models here and on the Hub.", "--overwrite"
        ),
    ] = False,
    dtype: o.ExportDtype = None,
    tokenizer: o.Tokenizer = None,
    no_tokenizer: o.NoTokenizer = False,
    chat_template: o.ChatTemplate = None,
    eos_tokens: o.EosTokens = None,
    config: o.Config = None,
    max_sequence_length: o.MaxSequenceLength = None,
    trim_vocab: o.TrimVocab = False,
    max_shard_size: o.MaxShardSize = None,
    custom_code: o.CustomCode = False,
) -> Result:
    """Convert, check and push many steps of a run. A rerun skips what is finished."""
    from olmo_hybrid.hub import series

    def announce(step: "StepResult") -> None:
        # The table comes only at the end, which a watch may not have for days.
        say(
            f"{step.name}: {step.status}" + f". {step.message}" * bool(watch and step.message),
            error=True,
        )

    with progress_bar() as progress:
        result = series(**o.given(context), progress=progress, on_step=announce)
    rows = [
        (step.name, step.status, step.branch or "", (step.commit or "")[:8])
        for step in result.steps
    ]
    columns = 4 if push else 2
    show_table(("Step", "Status", "Branch", "Commit")[:columns], [row[:columns] for row in rows])
    for step in result.steps:
        if step.message:
            say(step.message, label=f"{step.name}:", style="red")
    for warning in result.warnings:
        say(warning, label="Warning:", style="yellow")
    counts = Counter(step.status for step in result.steps)
    say(
        ", ".join(f"{count} {status}" for status, count in counts.items()) + "."
        if counts
        else "No steps."
    )
    return Result(result.to_dict, 1 if counts["failed"] else 2 if counts["error"] else 0)


def verify(
    model: Annotated[
        str, typer.Argument(help="A model with a parity receipt.", metavar="HF_DIR_OR_HUB_ID")
    ],
    revision: o.Revision = None,
    json: o.Json = None,
) -> Result:
    """Check that a model's files are those that passed parity. Needs no source."""
    from olmo_hybrid.hub import verify

    found = verify(model, revision=revision)
    for label, files in {
        "Changed:": found.changed,
        "Added:": found.added,
        "Lost:": found.lost,
    }.items():
        for file in files:
            say(file, label=label, style="red")
    show_notes(found.notes)
    if found.passed:
        verdict = f"All {len(found.intact)} files of {found.model} are those that passed parity."
        say(verdict, label="PASS", style="green")
    else:
        reason = found.fault or "its files are not those that passed parity"
        say(f"{found.model}: {reason}. Restore it, or run parity again.", label="FAIL", style="red")
    return Result(found.to_dict, 0 if found.passed else 1)
