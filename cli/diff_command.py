"""`diff`."""

from typing import Annotated

import typer

from . import options as o
from .terminal import progress_bar, say, show_notes, show_table

_Model = Annotated[
    str, typer.Argument(help="A native checkpoint, a Hugging Face folder or a Hub id.")
]


def diff(
    a: _Model,
    b: _Model,
    tensors: Annotated[bool, o.option("Show each tensor that changed.", "--tensors")] = False,
    config: o.Config = None,
    json: o.Json = None,
) -> None:
    """Show what changed between two models of one architecture. Exits 1 if anything did."""
    from olmo_hybrid.checkpoint.storage.documents import to_json
    from olmo_hybrid.checkpoint.storage.staging import write_file
    from olmo_hybrid.convert import diff

    with progress_bar() as progress:
        found = diff(a, b, config=config, progress=progress)
    if json:
        write_file(json, to_json(found.to_dict()))
    changed = [tensor for tensor in found.tensors if tensor.max_abs]
    if changed:
        largest = {t.layer: t.name for t in sorted(changed, key=lambda tensor: tensor.relative)}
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
    kinds = {"Config:": found.config, "Tokenizer:": found.tokenizer, "Tensor:": found.unpaired}
    for label, lines in kinds.items():
        for line in lines:
            say(line, label=label)
    show_notes(found.notes)
    say(
        f"{len(changed):,} of {len(found.tensors):,} tensors changed.",
        label="SAME" if found.same else "DIFFERENT",
        style="green" if found.same else "red",
    )
    raise typer.Exit(0 if found.same else 1)
