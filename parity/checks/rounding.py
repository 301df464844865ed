"""What rounding the weights cost: KL and top-1 agreement, from logits that come in bands."""

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.parity.runners.base import ModelRunner, run_layers


def rounding_cost(
    exact: ModelRunner,
    rounded: ModelRunner,
    normed: Tensor,
    input_ids: Tensor,
    vocab: int,
    progress: Progress | None,
) -> dict[str, float]:
    """`normed` is what the rounded side gave its head. Only the first `vocab` tokens count."""
    for done, (_, output) in enumerate(run_layers(exact, input_ids), 1):
        hidden = output.values["layer"]
        if progress:
            progress("Measuring rounding", done, exact.num_layers)
    sides, row_chunks = ((exact, exact.final_norm(hidden)), (rounded, normed)), []
    for tokens in exact.row_chunks(input_ids.numel()):
        if tokens.start < vocab:
            logits = [
                side.head(tokens).logits(own)[0, :, : vocab - tokens.start] for side, own in sides
            ]
            row_chunks.append(_summed_up(torch.stack(logits).double(), tokens.start))
    # Each is (band, side, position).
    totals, best, token, gap = torch.stack(row_chunks, dim=1)
    whole = totals.logsumexp(0)
    kl = ((totals[:, 0].softmax(0) * gap[:, 0]).sum(0) - whole[0] + whole[1]).clamp(min=0)
    top = token.gather(0, best.argmax(0, keepdim=True))[0]
    return {
        "mean_kl": float(kl.mean()),
        "max_kl": float(kl.max()),
        "top1_agreement": float((top[0] == top[1]).double().mean()),
    }


def _summed_up(both: Tensor, first_token: int) -> Tensor:
    best, token = both.max(-1)
    gap = (both[0].softmax(-1) * (both[0] - both[1])).sum(-1)
    return torch.stack([both.logsumexp(-1), best, token + first_token, gap.expand(2, -1)])
