"""The result of each step of a series, and the summary in `series.json`."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, join_names

SUMMARY = "series.json"
SUMMARY_VERSION = 1


@dataclass(frozen=True)
class StepResult:
    """How one step ended."""

    name: str
    step: int
    stage: str
    source: str
    status: str
    """'done', 'skipped' (finished earlier), 'gone' (deleted), 'failed' (parity) or 'error'."""
    message: str
    branch: str | None
    commit: str | None = None
    weights: str | None = None
    """A digest of the weight files."""
    notes: list[str] = field(default_factory=list)
    code: str | None = None
    """The error's code, if the status is 'error'."""


@dataclass(frozen=True)
class SeriesResult:
    """How every step ended, in the order of the steps."""

    steps: list[StepResult]
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether no step failed parity, and none ended in an error."""
        return not any(step.status in ("failed", "error") for step in self.steps)

    @property
    def warnings(self) -> list[str]:
        """The steps with identical weights, then each step's notes, then the series' own."""
        names_by_weights = defaultdict(list)
        step_notes = []
        for step in self.steps:
            step_notes += step.notes
            if step.weights:
                names_by_weights[step.weights].append(step.name)
        identical = []
        for names in names_by_weights.values():
            if len(names) > 1:
                identical.append(f"{join_names(names)} have identical weights.")
        return [*identical, *dict.fromkeys(step_notes), *self.notes]

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of `series.json`."""
        return {
            "version": SUMMARY_VERSION,
            "passed": self.passed,
            "warnings": self.warnings,
            "steps": [asdict(step) for step in self.steps],
        }


class SeriesStoppedError(Refusal):
    """A series stopped before its end. `result` has the steps that ended before that."""

    def __init__(self, code: str, cause: str, next_step: str, result: SeriesResult) -> None:
        super().__init__(code, cause, next_step)
        self.result = result
