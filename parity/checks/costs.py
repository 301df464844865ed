"""Measure two intended differences from training: rounded weights, and no expert capacity limit.

These figures are only for information. They never fail a run.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from olmo_hybrid.parity.checks.base import Check, Comparison, LayerPair
from olmo_hybrid.parity.results import CapacityResult, RoundingResult
from olmo_hybrid.parity.runners.base import NO_OUTPUT, ModelRunner, run_layers


class CapacityCheck(Check):
    """Counts the (token, expert) pairs that the capacity limit of training would have dropped."""

    def __init__(self) -> None:
        self._dropped = 0
        self._routed = 0

    def after_layer(self, comparison: Comparison, pair: LayerPair) -> None:
        output = pair.expected
        if output.routing and output.capacity is not None:
            tokens_per_expert = torch.bincount(output.routing.chosen.flatten())
            self._dropped += int((tokens_per_expert - output.capacity).clamp(min=0).sum())
            self._routed += int(tokens_per_expert.sum())

    def finish(self, comparison: Comparison) -> CapacityResult | None:
        if self._routed == 0:
            return None
        return CapacityResult("capacity", dropped=self._dropped, routed=self._routed)


class RoundingCheck(Check):
    """Measures the KL divergence and top-1 agreement between exact and rounded weights.

    Args:
        open_exact: Returns the original with its weights not rounded.
    """

    def __init__(self, open_exact: Callable[[], ModelRunner]) -> None:
        self._open_exact = open_exact
        self._rounded_normed = NO_OUTPUT

    def before_head(self, comparison: Comparison, normed: Tensor) -> None:
        self._rounded_normed = normed

    def finish(self, comparison: Comparison) -> RoundingResult:
        exact = self._open_exact()
        for index, (_, output) in enumerate(run_layers(exact, comparison.batch)):
            hidden = output.hidden
            if comparison.progress:
                comparison.progress("Measuring rounding", index + 1, exact.num_layers)
        exact_normed = exact.final_norm(hidden)

        summaries = []
        for tokens, shared_tokens in comparison.row_chunks(comparison.batch.num_tokens):
            if shared_tokens:
                exact_logits = exact.head(tokens).logits(exact_normed)
                rounded_logits = comparison.original.head(tokens).logits(self._rounded_normed)
                both = torch.stack([exact_logits, rounded_logits]).flatten(1, 2)
                summaries.append(_summarize(both[..., : len(shared_tokens)].double(), tokens.start))

        # Each of the four has the shape (row chunk, model, position). The exact model is first.
        log_sums, best_logits, best_tokens, mean_gaps = torch.stack(summaries, dim=1)
        exact_log_sum, rounded_log_sum = log_sums.logsumexp(0)
        chunk_probabilities = log_sums[:, 0].softmax(0)
        mean_gap = (chunk_probabilities * mean_gaps[:, 0]).sum(0)
        kl = (mean_gap - exact_log_sum + rounded_log_sum).clamp(min=0)
        exact_top, rounded_top = best_tokens.gather(0, best_logits.argmax(0, keepdim=True))[0]
        return RoundingResult(
            "rounding",
            mean_kl=float(kl.mean()),
            max_kl=float(kl.max()),
            top1_agreement=float((exact_top == rounded_top).double().mean()),
        )


def _summarize(logits: Tensor, first_token: int) -> Tensor:
    """Reduce one row chunk's logits, shaped (model, position, token), to what KL and top-1 need."""
    best_logit, best_token = logits.max(-1)
    exact, rounded = logits
    mean_gap = (exact.softmax(-1) * (exact - rounded)).sum(-1)
    return torch.stack(
        [logits.logsumexp(-1), best_logit, best_token + first_token, mean_gap.expand(2, -1)]
    )
