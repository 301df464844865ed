"""Measure each model's loss on the user's text. It never fails a run.

Two models can agree and both be wrong, if they share an assumption or the checkpoint is bad.
"""

import math

import torch
from torch import Tensor

from olmo_hybrid.parity.checks.base import Check, Comparison, HeadPair
from olmo_hybrid.parity.results import LossResult

# A trained model's loss on ordinary text is far below this share of a uniform guess's.
_SUSPICIOUS_SHARE = 0.8


class LossCheck(Check):
    """Computes the mean cross-entropy of the next token, one row chunk of the heads at a time."""

    def before_layers(self, comparison: Comparison) -> None:
        self._targets = comparison.batch.input_ids[0, 1:].cpu()
        # Both have a row for the original and one for the candidate, and a column for each target.
        self._target_logits = torch.zeros(2, len(self._targets), dtype=torch.float64)
        self._log_sums = torch.full_like(self._target_logits, -torch.inf)

    def see_head(self, pair: HeadPair) -> None:
        offsets = self._targets - pair.tokens.start
        positions = ((offsets >= 0) & (offsets < len(pair.tokens))).nonzero().flatten()
        for row, logits in enumerate((pair.expected, pair.actual)):
            logits = logits.reshape(pair.expected.shape)[:-1].cpu().double()
            self._log_sums[row] = torch.logaddexp(self._log_sums[row], logits.logsumexp(-1))
            self._target_logits[row, positions] = logits[positions, offsets[positions]]

    def finish(self, comparison: Comparison) -> LossResult:
        original, candidate = self._target_logits - self._log_sums
        return loss_result(original, candidate, comparison.vocab_size)


def loss_result(original: Tensor, candidate: Tensor, vocab_size: int) -> LossResult:
    """Return the losses, given each model's log-probabilities of the text's next tokens."""
    result = LossResult(
        "loss",
        source=-float(original.mean()),
        export=-float(candidate.mean()),
        uniform=math.log(vocab_size),
    )
    if result.source > _SUSPICIOUS_SHARE * result.uniform:
        result.notes.append(
            "The source predicts the prompt little better than a uniform guess, or worse. If it is "
            "trained and the prompt is ordinary text, check its config, tokenizer and weights."
        )
    return result
