"""How far the original drifts from itself under noise of float32's size."""

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid_ref import Reference

from .measure import Difference
from .original import band_rows

DRAWS = 4
_NOISE = torch.finfo(torch.float32).eps


def measure_drift(
    reference: Reference, input_ids: Tensor, progress: Progress | None
) -> dict[str, Difference]:
    """For each output, the differences of several noisy runs from a plain one, token by token.

    Moving each layer's input by about its last bit makes every rounding within fall anew.
    """
    generator = torch.Generator().manual_seed(0)

    def nudged(hidden: Tensor) -> Tensor:
        noise = torch.randn(hidden.shape, generator=generator).to(hidden.device)
        return hidden + hidden * noise * _NOISE

    def apart(outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        plain, *noisy = outputs
        return torch.cat([plain] * DRAWS), torch.cat(noisy)

    drift, depth = {}, reference.model.n_layers
    states = [reference.embed(input_ids)[1]] * (1 + DRAWS)
    for index in range(depth):
        path = f"blocks.{index}"
        with reference.loaded(path):
            runs = [reference.run_layer(index, states[0])]
            # A token sent to another expert would be a jump, and no measure of noise.
            routes = runs[0].get(f"{path}.feed_forward_moe.router")
            runs += [reference.run_layer(index, nudged(h), routes=routes) for h in states[1:]]
        states = [run[path] for run in runs]
        for name in runs[0]:
            if ".router" not in name:
                drift[name] = Difference.of(*apart([run[name] for run in runs]))
        if progress:
            progress("Measuring float32 noise", index + 1, depth)
    normed = reference.final_norm(torch.cat(states))
    drift["lm_head.norm"] = Difference.of(*apart(list(normed.split(1))))
    drift["logits"] = Difference(DRAWS * input_ids.numel())
    for band in reference.logits(normed, band_rows(normed.shape[-1], normed[..., 0].numel())):
        drift["logits"].add(*apart(list(band.split(1))))
    return drift
