"""`diff` and `average`."""

from typing import Annotated

import typer

from olmo_hybrid.cli import options as o
from olmo_hybrid.cli.results import Result
from olmo_hybrid.cli.terminal import progress_bar, say, show_notes, show_table, size_text

_Model = Annotated[
    str, typer.Argument(help="A native checkpoint, a Hugging Face folder or a Hub id.")
]


def diff(
    a: _Model,
    b: _Model,
    tensors: Annotated[bool, o.option("Show each tensor that changed.", "--tensors")] = False,
    config: o.Config = None,
    json: o.Json = None,
) -> Result:
    """Show what changed between two models of one architecture. Exits 1 if anything did."""
    from olmo_hybrid.convert import diff

    with progress_bar() as progress:
        found = diff(a, b, config=config, progress=progress)
    changed = [tensor for tensor in found.tensors if tensor.max_abs]
    if changed:
        largest = {
            t.layer: t.name.partition(f".{t.layer}.")[2]
            for t in sorted(changed, key=lambda tensor: tensor.relative)
        }
        rows = [
            (
                row.name,
                f"{row.relative:.1e}",
                f"{row.max_abs:.1e}",
                "" if tensors or row.layer is None else largest.get(row.layer, ""),
            )
            for row in (changed if tensors else found.layers)
        ]
        show_table(("Weights", "Relative", "Max abs", "" if tensors else "Most changed"), rows)
    kinds = {
        "Config:": found.config,
        "Tokenizer:": found.tokenizer,
        "File:": found.files,
        "Tensor:": found.unpaired,
    }
    for label, lines in kinds.items():
        for line in lines:
            say(line, label=label)
    show_notes(found.notes)
    say(
        f"{len(changed):,} of {len(found.tensors):,} tensors changed.",
        label="SAME" if found.same else "DIFFERENT",
        style="green" if found.same else "red",
    )
    return Result(found.to_dict, 0 if found.same else 1)


def average(
    context: typer.Context,
    places: Annotated[
        list[str],
        typer.Argument(
            metavar="STEP STEP... OUT", help="Native checkpoints, then the folder to write."
        ),
    ],
    weights: Annotated[
        list[str] | None,
        o.option(
            "One for each step, as in 1,3. Default: equal.", "--weights", "--weight", metavar="LIST"
        ),
    ] = None,
    config: o.Config = None,
    overwrite: o.Overwrite = False,
    json: o.Json = None,
) -> Result:
    """Write the mean of native checkpoints as a native checkpoint."""
    from olmo_hybrid.convert import average

    with progress_bar() as progress:
        mean = average(places[:-1], places[-1], **o.given(context, "places"), progress=progress)
    show_table(
        ("Ingredient", "Share"), [(i["name"], f"{i['weight']:.4g}") for i in mean.ingredients]
    )
    say(
        f"{places[-1]}: {mean.parameters:,} parameters, {size_text(mean.nbytes)} in float32",
        label="Wrote",
        style="green",
    )
    show_notes(mean.notes)
    return Result(mean.to_dict)
