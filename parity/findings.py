"""What checks give. The report is made of nothing else."""

from dataclasses import dataclass
from typing import Any

UNKNOWN = "unknown"
OTHER_WEIGHTS = "other weights"
CONVERT_AGAIN = "Convert the source again."


@dataclass(frozen=True)
class Finding:
    """The export is wrong."""

    check: str
    layer: int | None
    name: str
    message: str
    native_name: str | None = None
    """What OLMo-core calls the tensor of that name."""


@dataclass(frozen=True)
class Diagnosis:
    layer: int | None
    cause: str
    detail: str
    fix: str
    restores_agreement: bool = False
    """Whether undoing the cause was seen to make a failing layer agree."""


@dataclass(frozen=True)
class Unchecked:
    """The export may be right, but nothing shows it, so `push` will not call it verified."""

    message: str


@dataclass(frozen=True)
class Note:
    message: str


@dataclass
class Measure:
    max_abs: float
    relative: float
    """The largest, over tokens, of the error's norm over the original's."""
    passed: bool
    smallest_atol: float
    """The smallest --atol at which the absolute test would pass."""
    first_position: int | None
    """The first token that fails."""
    by_position: list[float]
    """The relative error of each token, or the worst of each stretch of a long input."""

    def __str__(self) -> str:
        return f"off by {self.max_abs:.1e} (relative {self.relative:.1e})"


@dataclass
class OutputComparison(Measure):
    """One output of both models. The inherited figures are those of the whole forward pass."""

    name: str = ""
    layer: int | None = None
    isolated: Measure | None = None
    """The same when the layer is given the original's input."""

    @property
    def own(self) -> Measure:
        return self.isolated or self

    @property
    def is_layer(self) -> bool:
        return self.name == f"blocks.{self.layer}"

    @property
    def verdict(self) -> str:
        """'inherited' is a failure that comes with the input: isolated, the point agrees.

        'noise' is past a tolerance, but within what the original drifts from itself.
        """
        if self.passed and self.first_position is not None:
            return "noise"
        return "ok" if self.passed else "inherited" if self.own.passed else "FAIL"


@dataclass(frozen=True)
class Ran:
    """A check has run. It passed unless there is a finding under its name."""

    check: str


@dataclass(frozen=True)
class Measured:
    """For the report's field of that name: one more of its points, or its figures."""

    field: str
    value: Any


Outcome = Finding | Diagnosis | Unchecked | Note | Ran | Measured
