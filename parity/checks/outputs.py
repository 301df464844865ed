"""Compare two outputs token by token."""

import torch
from torch import Tensor

from olmo_hybrid.parity.findings import Finding, Measure, OutputComparison
from olmo_hybrid.parity.options import ParityOptions

_MAX_POSITIONS = 160
NOISE_MULTIPLE = 8
"""How many times the original's own drift an export may be off, once that is past a tolerance."""


class Difference:
    """Sums for each token, to which channels can be added a band at a time."""

    def __init__(self, tokens: int) -> None:
        self._largest, self._error, self._size = torch.zeros(3, tokens, dtype=torch.float64)
        self._channels = 0

    @classmethod
    def of(cls, expected: Tensor, actual: Tensor) -> "Difference":
        difference = cls(expected.shape[:-1].numel())
        difference.add(expected, actual)
        return difference

    def add(self, expected: Tensor, actual: Tensor) -> None:
        expected = expected.reshape(len(self._size), -1)
        error = actual.reshape(expected.shape) - expected.to(actual.device)
        self._largest = torch.maximum(self._largest, error.abs().amax(-1).cpu())
        self._error += error.norm(dim=-1).cpu().double().square()
        self._size += expected.norm(dim=-1).cpu().double().square()
        self._channels += expected.shape[-1]

    def measure(self, atol: float, rtol: float, *, hidden: bool) -> Measure:
        """Hidden states can be huge, so their `atol` grows with each token's RMS above 1."""
        relative = torch.where(self._error == 0, 0, self._error / self._size).sqrt()
        scale = (self._size / self._channels).sqrt().clamp(min=1) if hidden else 1
        scaled = self._largest / scale
        # Written so that NaN fails.
        failing = (~((scaled <= atol) & (relative < rtol))).nonzero()
        stretches = relative.split(-(-len(relative) // _MAX_POSITIONS))
        return Measure(
            max_abs=float(self._largest.max()),
            relative=float(relative.max()),
            passed=not len(failing),
            smallest_atol=float(scaled.max()),
            first_position=int(failing[0]) if len(failing) else None,
            by_position=[float(f"{stretch.max().item():.2g}") for stretch in stretches],
        )


class Tolerances:
    """Holds differences to a run's tolerances."""

    def __init__(self, options: ParityOptions) -> None:
        self._options, self.atol = options, options.atol

    def measure(self, name: str, difference: Difference, *, isolated: bool = False) -> Measure:
        options = self._options
        is_layer = name.startswith("blocks.") and name.count(".") == 1
        rtol = options.isolated_rtol if isolated and is_layer else options.rtol
        return difference.measure(options.atol, rtol, hidden=name not in ("embeddings", "logits"))

    def is_noise(self, error: Measure, drift: Measure) -> bool:
        """Whether each figure is within its tolerance, or else a small multiple of the drift."""
        return error.smallest_atol <= max(
            self._options.atol, NOISE_MULTIPLE * drift.smallest_atol
        ) and error.relative <= max(self._options.rtol, NOISE_MULTIPLE * drift.relative)

    def point(
        self, name: str, layer: int | None, whole: Difference, alone: Difference | None = None
    ) -> OutputComparison:
        isolated = self.measure(name, alone, isolated=True) if alone else None
        point = OutputComparison(
            **vars(self.measure(name, whole)), name=name, layer=layer, isolated=isolated
        )
        point.passed &= point.own.passed
        return point


def output_finding(point: OutputComparison, measure: Measure) -> Finding:
    message = f"{point.name} is {measure} from token {measure.first_position}"
    return Finding("function", point.layer, point.name, message)
