"""Judge a runtime that gives nothing but the log-probabilities of some tokens."""

from collections.abc import Iterator

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.parity.checks.outputs import Difference, Tolerances
from olmo_hybrid.parity.findings import Finding, Measured, Note, Outcome, Ran
from olmo_hybrid.parity.runners.base import Batch, ModelRunner

PRECISION_MULTIPLE = 4
"""How many times the original's own error in a narrow dtype a runtime in that dtype may be off."""


def check_log_probabilities(
    original: ModelRunner,
    trace: dict[str, Tensor],
    prompt: int,
    dtype: str,
    judge: Tolerances,
    progress: Progress | None,
) -> Iterator[Outcome]:
    """The trace has a row of `tokens` and of their `log_probabilities` for each position."""
    expected, actual = _run(original, trace, torch.float32, progress), trace["log_probabilities"]
    allowed = None
    if dtype != "float32":
        own = _run(original, trace, getattr(torch, dtype), progress) - expected
        allowed = [PRECISION_MULTIPLE * figure for figure in _sizes(own)]
        yield Note(
            f"Its kernels cannot compute in float32. In {dtype} the original itself is off by up "
            f"to {_sizes(own)[0]:.1e}, and by {_sizes(own)[1]:.1e} typically. Up to "
            f"{PRECISION_MULTIPLE} times that passes."
        )
    stages = (
        ("function", "points", "prompt log-probabilities", slice(prompt)),
        ("generation", "generation", "decoded log-probabilities", slice(prompt, None)),
    )
    for check, field, name, rows in stages:
        point = judge.point("logits", None, Difference.of(expected[rows], actual[rows]))
        point.name = name
        if allowed:
            largest, typical = _sizes(actual[rows] - expected[rows])
            # A few decoded tokens are too few for a typical figure.
            point.passed = largest <= allowed[0] and (check != "function" or typical <= allowed[1])
        else:
            # A likely token's is near zero, where a relative error means nothing.
            point.passed = point.max_abs <= judge.atol
        yield from (Ran(check), Measured(field, point))
        if not point.passed:
            yield Finding(check, None, name, f"they are {point}")


def _sizes(error: Tensor) -> tuple[float, float]:
    return float(error.abs().max()), float(error.square().mean().sqrt())


def _run(
    side: ModelRunner, trace: dict[str, Tensor], dtype: torch.dtype, progress: Progress | None
) -> Tensor:
    """With products and hidden states in `dtype`."""
    ids, tokens = trace["input_ids"], trace["tokens"]
    hidden = side.embed(Batch.from_ids(ids)).hidden
    assert hidden is not None
    with torch.autocast(hidden.device.type, dtype, enabled=dtype != torch.float32):
        for index in range(side.num_layers):
            with side.layer(index) as layer:
                hidden = layer.run(hidden.to(dtype).float()).values["layer"]
            if progress:
                progress("Running the original", index + 1, side.num_layers)
        normed, totals = side.final_norm(hidden.float()), []
        logits = torch.full(tokens.shape, torch.nan)
        for band in side.row_chunks(ids.numel()):
            # The export may have dropped the padding.
            if (kept := min(band.stop, int(trace["vocab"])) - band.start) > 0:
                own = side.head(band).logits(normed)[0, :, :kept].float().cpu()
                here = (tokens >= band.start) & (tokens < band.start + kept)
                logits[here] = own.gather(1, (tokens - band.start).clamp(0, kept - 1))[here]
                totals.append(own.logsumexp(-1))
    return logits - torch.stack(totals).logsumexp(0)[:, None]
