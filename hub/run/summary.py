"""What became of each step of a series."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, join_names

SUMMARY = "series.json"
SUMMARY_VERSION = 1


@dataclass(frozen=True)
class StepResult:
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


@dataclass(frozen=True)
class SeriesResult:
    steps: list[StepResult]
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not any(step.status in ("failed", "error") for step in self.steps)

    @property
    def warnings(self) -> list[str]:
        alike = defaultdict(list)
        for step in self.steps:
            if step.weights:
                alike[step.weights].append(step.name)
        twins = [
            f"{join_names(names)} have identical weights."
            for names in alike.values()
            if len(names) > 1
        ]
        notes = (note for step in self.steps for note in step.notes)
        return [*twins, *dict.fromkeys(notes), *self.notes]

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": SUMMARY_VERSION,
            "passed": self.passed,
            "warnings": self.warnings,
            "steps": list(map(asdict, self.steps)),
        }


class SeriesStoppedError(Refusal):
    """A series stopped part of the way. `result` says how far it came."""

    def __init__(self, message: str, result: SeriesResult) -> None:
        super().__init__(message)
        self.result = result
