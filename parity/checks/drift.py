"""How far a model drifts from itself under noise of float32's size."""

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.parity.checks.outputs import Difference
from olmo_hybrid.parity.checks.routing import following
from olmo_hybrid.parity.runners.base import Batch, ModelRunner

DRAWS = 4
_NOISE = torch.finfo(torch.float32).eps


def measure_drift(
    side: ModelRunner, input_ids: Tensor, names: list[dict[str, str]], progress: Progress | None
) -> dict[str, Difference]:
    """For each output, the differences of several noisy runs from a plain one, token by token.

    Moving each layer's input by about its last bit makes every rounding within fall anew.
    `names` has each layer's outputs by role.
    """
    generator = torch.Generator().manual_seed(0)

    def nudged(hidden: Tensor) -> Tensor:
        noise = torch.randn(hidden.shape, generator=generator).to(hidden.device)
        return hidden + hidden * noise * _NOISE

    def apart(runs: Tensor) -> tuple[Tensor, Tensor]:
        return runs[:1].expand_as(runs[1:]), runs[1:]

    drift, first = {}, side.embed(Batch.from_ids(input_ids)).hidden
    assert first is not None
    states = [first] * (1 + DRAWS)
    for index in range(side.num_layers):
        with side.layer(index) as layer:
            plain = layer.run(states[0])
            # A token sent to another expert would be a jump, and no measure of noise.
            runs = [plain, *(layer.run(nudged(h), following(plain.routing)) for h in states[1:])]
        states = [run.values["layer"] for run in runs]
        for role, name in names[index].items():
            drift[name] = Difference.of(*apart(torch.cat([run.values[role] for run in runs])))
        if progress:
            progress("Measuring float32 noise", index + 1, side.num_layers)
    normed = side.final_norm(torch.cat(states))
    drift["lm_head.norm"] = Difference.of(*apart(normed))
    drift["logits"] = Difference(DRAWS * input_ids.numel())
    for tokens in side.row_chunks(normed[..., 0].numel()):
        drift["logits"].add(*apart(side.head(tokens).logits(normed)))
    return drift
