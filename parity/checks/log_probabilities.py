"""Check a runtime that shows nothing but the log-probabilities of some tokens."""

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.parity.checks.loss import loss_result
from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.difference import Difference
from olmo_hybrid.parity.results import CheckResult, GenerationResult, OutputsResult
from olmo_hybrid.parity.runners.base import Batch, ModelRunner, first_input
from olmo_hybrid.parity.runners.runtime import LogProbabilities

PRECISION_MULTIPLE = 4
"""A runtime in 16 bits may be off by this many times the original's own error in that dtype."""


def check_log_probabilities(
    original: ModelRunner,
    actual: LogProbabilities,
    prompt_length: int,
    tolerances: Tolerances,
    progress: Progress | None,
    *,
    with_loss: bool,
) -> list[CheckResult]:
    """Compare the log-probabilities of the prompt, and those of the tokens decoded after it."""
    prompt = OutputsResult("function")
    decoded = GenerationResult("generation")
    expected = _run_original(original, actual, torch.float32, progress)
    if actual.dtype == "float32":
        allowed_max = tolerances.atol
        allowed_rms = None
    else:
        in_16_bits = _run_original(original, actual, getattr(torch, actual.dtype), progress)
        own_error = in_16_bits - expected
        own_max = float(own_error.abs().max())
        allowed_max = PRECISION_MULTIPLE * own_max
        allowed_rms = PRECISION_MULTIPLE * _rms(own_error)
        prompt.notes.append(
            f"Its kernels cannot compute in float32. In {actual.dtype} the original itself is off "
            f"by up to {own_max:.1e}, and by {_rms(own_error):.1e} typically. Up to "
            f"{PRECISION_MULTIPLE} times that passes."
        )

    stages: list[tuple[OutputsResult | GenerationResult, str, slice]] = [
        (prompt, "prompt log-probabilities", slice(prompt_length)),
        (decoded, "decoded log-probabilities", slice(prompt_length, None)),
    ]
    for result, name, rows in stages:
        difference = Difference.of(expected[rows], actual.values[rows])
        output = tolerances.compare("logits", None, difference)
        output.name = name
        # A likely token's log-probability is near zero, where a relative error means nothing.
        output.passed = output.max_abs <= allowed_max
        # The decoded tokens are too few for a typical error.
        if allowed_rms is not None and result is prompt:
            rms = _rms(actual.values[rows] - expected[rows])
            output.passed = output.passed and rms <= allowed_rms
        result.outputs.append(output)
        if not output.passed:
            result.fail(name, f"they are {output}")
    if not with_loss:
        return [prompt, decoded]

    positions = torch.arange(prompt_length - 1)
    is_next_token = actual.tokens[positions] == actual.input_ids[0, positions + 1, None]
    next_tokens = (positions, is_next_token.int().argmax(-1))
    loss = loss_result(expected[next_tokens], actual.values[next_tokens], actual.vocab_size)
    return [prompt, decoded, loss]


def _rms(error: Tensor) -> float:
    return float(error.square().mean().sqrt())


def _run_original(
    original: ModelRunner, actual: LogProbabilities, dtype: torch.dtype, progress: Progress | None
) -> Tensor:
    """Return the original's log-probabilities of the same tokens, computed in `dtype`."""
    batch = Batch.from_ids(actual.input_ids)
    hidden = first_input(original, batch)
    with torch.autocast(hidden.device.type, dtype, enabled=dtype != torch.float32):
        for index in range(original.num_layers):
            with original.layer(index) as layer:
                hidden = layer.run(hidden.to(dtype).float()).hidden
            if progress:
                progress("Running the original", index + 1, original.num_layers)
        normed = original.final_norm(hidden.float())

        logits = torch.full(actual.tokens.shape, torch.nan)
        log_sums = []
        for chunk in original.row_chunks(batch.num_tokens):
            # The export may have dropped the padding.
            num_kept = min(chunk.stop, actual.vocab_size) - chunk.start
            if num_kept <= 0:
                continue
            chunk_logits = original.head(chunk).logits(normed)[0, :, :num_kept].float().cpu()
            offsets = actual.tokens - chunk.start
            in_chunk = (offsets >= 0) & (offsets < num_kept)
            logits[in_chunk] = chunk_logits.gather(1, offsets.clamp(0, num_kept - 1))[in_chunk]
            log_sums.append(chunk_logits.logsumexp(-1))
    return logits - torch.stack(log_sums).logsumexp(0)[:, None]
