"""Show where a port holds each of the source's weights, with like layers and experts in one row."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from olmo_hybrid.checkpoint.errors import format_layers
from olmo_hybrid.cli.terminal import echo, show_table

if TYPE_CHECKING:
    from olmo_hybrid.parity.results import MatchedWeight

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


def show_weight_mapping(mapping: Sequence["MatchedWeight"]) -> None:
    """Print a table of the weights that were matched by value."""
    pieces_by_names = defaultdict(list)
    for piece in mapping:
        source = _short_name(piece.source, piece.layer)
        port = _short_name(piece.port, piece.layer)
        pieces_by_names[piece.layer, source, port, piece.transform].append(piece)

    layers_by_row = defaultdict(list)
    for (layer, source, port, transform), pieces in pieces_by_names.items():
        if len(pieces) == 1:
            row = (source + pieces[0].source_slice, port + pieces[0].port_slice, transform)
        else:
            how = [f"{len(pieces)} pieces", transform]
            row = (source, port, ", ".join(filter(None, how)))
        layers_by_row[row].append(layer)

    rows = []
    for row, layers in layers_by_row.items():
        indices = [layer for layer in layers if layer is not None]
        rows.append((format_layers(indices) if indices else "model", *row))
    if rows:
        how_title = "How" if any(row[-1] for row in rows) else ""
        show_table(("Where", "Source's weight", "Port's weight", how_title), rows)
        echo()


def _short_name(name: str, layer: int | None) -> str:
    """Return a weight's name within its layer, with `*` for the number of an expert."""
    if layer is None:
        return name
    return _NUMBER.sub("*", re.sub(rf"^.*?\.{layer}\.", "", name))
