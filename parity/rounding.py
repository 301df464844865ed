"""What rounding the weights cost: KL and top-1 agreement, from logits that arrive in bands."""

import torch
from torch import Tensor


class RoundingCost:
    def __init__(self) -> None:
        self._bands: list[Tensor] = []

    def add(self, exact: Tensor, rounded: Tensor, first_token: int) -> None:
        both = torch.stack([exact[0], rounded[0]]).double()
        best, token = both.max(-1)
        gap = (both[0].softmax(-1) * (both[0] - both[1])).sum(-1)
        self._bands.append(
            torch.stack([both.logsumexp(-1), best, token + first_token, gap.expand(2, -1)])
        )

    def figures(self) -> dict[str, float]:
        # Each is (band, side, position).
        totals, best, token, gap = torch.stack(self._bands, dim=1)
        whole = totals.logsumexp(0)
        kl = ((totals[:, 0].softmax(0) * gap[:, 0]).sum(0) - whole[0] + whole[1]).clamp(min=0)
        top = token.gather(0, best.argmax(0, keepdim=True))[0]
        return {
            "mean_kl": float(kl.mean()),
            "max_kl": float(kl.max()),
            "top1_agreement": float((top[0] == top[1]).double().mean()),
        }
