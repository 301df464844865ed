"""`convert`, `inspect` and `import`. Imports wait until a command runs, to keep --help instant."""

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from olmo_hybrid.checkpoint.errors import join_names
from olmo_hybrid.cli import options as o
from olmo_hybrid.cli.report_view import conclude
from olmo_hybrid.cli.results import Result
from olmo_hybrid.cli.terminal import progress_bar, say, show_notes, show_table, size_text

if TYPE_CHECKING:
    from olmo_hybrid.convert import Plan


def convert(
    context: typer.Context,
    source: o.Source,
    out: o.Out,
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
    dry_run: o.DryRun = False,
    overwrite: o.Overwrite = False,
    parity: Annotated[bool, o.option("Check the export straight away.", "--parity")] = False,
    layerwise: o.Layerwise = False,
    json: o.Json = None,
) -> Result:
    """Convert an OLMo-core checkpoint to a Hugging Face model."""
    from olmo_hybrid.checkpoint.storage.locations import ParsedLocation
    from olmo_hybrid.convert import convert

    with progress_bar() as progress:
        options = o.given(context, "parity", "layerwise")
        plan = convert(**options, parity=parity or layerwise, progress=progress)
    _show_plan(plan, out, dry_run)
    if not no_tokenizer:
        say(f"from {plan.chat_template}" if plan.chat_template else "none", label="Chat template:")
    if plan.report:
        return Result(plan.to_dict, conclude(plan.report, layerwise=layerwise).status)
    if not dry_run:
        words = [
            str(ParsedLocation(source)),
            out,
            *(["--config", str(ParsedLocation(config))] if config else []),
        ]
        say(f"Check it with: olmo-hybrid parity {shlex.join(words)}", wrap=False)
    return Result(plan.to_dict)


def inspect(source: o.Source, config: o.Config = None, json: o.Json = None) -> Result:
    """Show what a checkpoint is, and whether it converts."""
    from olmo_hybrid.convert import inspect

    found = inspect(source, config=config)
    tied = "tied" if found.tied else "untied"
    is_sparse = found.active_parameters < found.parameters
    active = f" ({found.active_parameters:,} active)" if is_sparse else ""
    say(found.source)
    rows = {
        "model": f"{found.model_type}, width {found.width}, vocabulary {found.vocab:,} ({tied})",
        **found.layers,
        "size": (
            f"{found.parameters:,} parameters{active}, "
            f"{size_text(found.nbytes)} of {' and '.join(found.dtypes)}"
        ),
        "stored as": f"{found.form}, {found.tensors:,} tensors in {found.chunks:,} chunks",
    }
    show_table(("", ""), rows.items())
    say(found.verdict, label="Verdict:", style="red" if found.reasons else "green")
    for reason in found.reasons:
        say(f"  {reason}")
    show_notes(found.notes)
    return Result(lambda: asdict(found))


def import_model(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(help="A Hugging Face folder or Hub id.", metavar="HF_DIR_OR_HUB_ID")
    ],
    out: o.Out,
    revision: o.Revision = None,
    dtype: o.Dtype = "float32",
    pad_vocab: Annotated[
        int, o.option("Pad the vocabulary to a multiple of this.", metavar="N")
    ] = 1,
    rope_theta: Annotated[
        str | None,
        o.option("For a hybrid whose config does not say: a theta, or none.", metavar="THETA"),
    ] = None,
    dry_run: o.DryRun = False,
    overwrite: o.Overwrite = False,
    json: o.Json = None,
) -> Result:
    """Convert a Hugging Face model to an OLMo-core checkpoint."""
    from olmo_hybrid.convert import import_model

    with progress_bar() as progress:
        plan = import_model(**o.given(context), progress=progress)
    _show_plan(plan, out, dry_run)
    return Result(plan.to_dict)


def _show_plan(plan: "Plan", out: str, dry_run: bool) -> None:
    if dry_run:
        sources: dict[str, dict[str, None]] = {}
        for mapping in plan.mappings:
            sources.setdefault(mapping.target.name, {})[mapping.source.name] = None
        for name, shape in plan.tensors.items():
            say(f"{name} {list(shape)} <- {', '.join(sources[name])}", wrap=False)
        say(join_names(plan.files, 20), label="Files:")
    say(
        f"{out}: {plan.model_type}, {len(plan.tensors):,} tensors, {plan.parameters:,} parameters, "
        f"{size_text(plan.nbytes)} in {plan.dtype.name}",
        label="Would write" if dry_run else "Wrote",
        style="green",
    )
    show_notes(plan.notes)
