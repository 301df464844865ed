"""Run the export the ways that generation does, against the original's one full forward pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from olmo_hybrid.parity.checks.outputs import Difference
from olmo_hybrid.parity.checks.routing import following
from olmo_hybrid.parity.runners.base import NO_OUTPUT, Batch, LayerOutput, Routing
from olmo_hybrid.parity.runners.transformers.runner import TransformersRunner

DECODED_TOKENS = 4
CACHED = "cached decoding"


class Run(NamedTuple):
    """Some positions of the input, as one way of running gives them."""

    positions: Tensor
    normed: Tensor
    layers: list[Difference]
    logits: Tensor | None = None
    """From a side that gives them itself, in place of `normed`."""


def generation_runs(
    export: TransformersRunner, input_ids: Tensor, expected: list[LayerOutput]
) -> dict[str, Run]:
    """`expected` is the original's output of each layer. The caller compares the logits."""
    length = input_ids.numel()
    every, prefill = torch.arange(length)[None], length - DECODED_TOKENS
    # A third is off the 64-token chunk edges; -1 marks padding.
    cut = length // 3
    padded = torch.cat([every, (every - cut).clamp(min=-1)])
    modes = {
        CACHED: every.split([prefill] + [1] * (length - prefill), dim=1),
        "prefill in two parts": every.split([cut, length - cut], dim=1),
        "left-padded batch": padded.split([length - 1, 1], dim=1),
    }
    return {mode: _run(export, input_ids[0], expected, steps) for mode, steps in modes.items()}


def decoded_run(logits: Tensor, length: int) -> dict[str, Run]:
    """Of a side that decoded the input's last tokens by itself."""
    return {CACHED: Run(torch.arange(length - len(logits), length), NO_OUTPUT, [], logits)}


def _run(
    export: TransformersRunner, ids: Tensor, expected: list[LayerOutput], steps: tuple[Tensor, ...]
) -> Run:
    outputs: list[list[Tensor]] = [[] for _ in expected]
    normed = []
    for count, positions in enumerate(steps, 1):
        real, places = positions >= 0, positions.clamp(min=0)
        hidden = export.embed_next(
            Batch(ids[places], torch.cat(steps[:count], dim=1) >= 0, places)
        ).hidden
        assert hidden is not None
        for index, output in enumerate(expected):
            routing = output.routing and Routing(output.routing.chosen[places.flatten()], None)
            with export.layer(index) as layer:
                hidden = layer.run(hidden, following(routing)).values["layer"]
            outputs[index].append(hidden[real])
        normed.append(export.final_norm(hidden)[real])
    positions = torch.cat([step[step >= 0] for step in steps])
    layers = [
        Difference.of(output.values["layer"][0, positions], torch.cat(parts))
        for output, parts in zip(expected, outputs, strict=True)
    ]
    return Run(positions, torch.cat(normed), layers)
