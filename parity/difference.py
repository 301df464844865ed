"""Measure how far two outputs are apart, token by token."""

import math

import torch
from torch import Tensor

from olmo_hybrid.parity.results import Measure

_MAX_REPORTED_POSITIONS = 160


class Difference:
    """The error of each token. Channels can be added in chunks, which keeps the logits small."""

    def __init__(self, num_tokens: int) -> None:
        self._max_abs = torch.zeros(num_tokens, dtype=torch.float64)
        self._squared_error = torch.zeros(num_tokens, dtype=torch.float64)
        self._squared_norm = torch.zeros(num_tokens, dtype=torch.float64)
        self._num_channels = 0

    @classmethod
    def of(cls, expected: Tensor, actual: Tensor) -> "Difference":
        """Return the difference of two whole outputs, whose last dimension is the channels."""
        difference = cls(expected.shape[:-1].numel())
        difference.add(expected, actual)
        return difference

    def add(self, expected: Tensor, actual: Tensor) -> None:
        """Add more channels of the same tokens."""
        expected = expected.reshape(len(self._max_abs), -1)
        error = actual.reshape(expected.shape) - expected.to(actual.device)
        self._max_abs = torch.maximum(self._max_abs, error.abs().amax(-1).cpu())
        self._squared_error += error.norm(dim=-1).cpu().double().square()
        self._squared_norm += expected.norm(dim=-1).cpu().double().square()
        self._num_channels += expected.shape[-1]

    def measure(self, atol: float, rtol: float, *, hidden: bool) -> Measure:
        """Test every token against both tolerances.

        Hidden states can be huge. So with `hidden`, a token's `atol` is multiplied by its RMS
        where that is above 1.
        """
        ratio = self._squared_error / self._squared_norm
        relative = torch.where(self._squared_error == 0, 0, ratio).sqrt()
        absolute = self._max_abs
        if hidden:
            rms = (self._squared_norm / self._num_channels).sqrt()
            absolute = absolute / rms.clamp(min=1)
        # Written so that NaN fails.
        failing = (~((absolute <= atol) & (relative < rtol))).nonzero()
        groups = relative.split(math.ceil(len(relative) / _MAX_REPORTED_POSITIONS))
        return Measure(
            max_abs=float(self._max_abs.max()),
            relative=float(relative.max()),
            passed=len(failing) == 0,
            smallest_atol=float(absolute.max()),
            first_position=int(failing[0]) if len(failing) else None,
            by_position=[float(f"{group.max().item():.2g}") for group in groups],
        )
