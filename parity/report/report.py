"""The outcome of a parity run, as plain data."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from olmo_hybrid.checkpoint.errors import format_layers, join_names
from olmo_hybrid.checkpoint.storage.documents import finite
from olmo_hybrid.parity.findings import (
    OTHER_WEIGHTS,
    UNKNOWN,
    Diagnosis,
    Finding,
    Measured,
    Note,
    Outcome,
    OutputComparison,
    Ran,
    Unchecked,
)

REPORT_VERSION = 1
CHECKS = {
    "load": "transformers loads every tensor",
    "weights": "the weights are the source's",
    "function": "the outputs agree",
    "settings": "the loaded settings are the source's",
    "generation": "cached and padded decoding agree",
    "tokenizer": "the tokenizer is the source's",
    "files": "no other code or weights would be loaded",
    "precision": "every tensor has the export's precision",
    "config": "every runtime reads the source's config",
}


@dataclass
class Report:
    source: str
    export: str
    tolerances: dict[str, float]
    device: str
    kernels: str
    length: int = 0
    dtype: str = ""
    ran: set[str] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)
    diagnoses: list[Diagnosis] = field(default_factory=list)
    points: list[OutputComparison] = field(default_factory=list)
    inside: list[OutputComparison] = field(default_factory=list)
    """Projections, convolutions, norms and gates of the first failing layers, isolated."""
    generation: list[OutputComparison] = field(default_factory=list)
    rounding: dict[str, float] | None = None
    capacity: dict[str, int] | None = None
    noise: dict[str, Any] | None = None
    """Where float32 noise builds up past a tolerance, the error beside the original's own drift."""
    runtime: dict[str, Any] | None = None
    """The name, version and dtype of what ran the export, where that is not transformers."""
    code: dict[str, Any] | None = None
    """The class and the files that ran, where they are the user's own."""
    unpaired: list[str] = field(default_factory=list)
    """The original's outputs that nothing could be compared with."""
    unchecked: list[str] = field(default_factory=list)
    """What nothing vouches for. It fails no run, but `push` refuses it."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, outcomes: Iterable[Outcome], **conditions: Any) -> "Report":
        report = cls(**conditions)
        for outcome in outcomes:
            match outcome:
                case Finding():
                    report.findings.append(outcome)
                case Diagnosis():
                    report.diagnoses.append(outcome)
                case Unchecked():
                    report.unchecked.append(outcome.message)
                case Note():
                    report.notes.append(outcome.message)
                case Ran():
                    report.ran.add(outcome.check)
                case Measured(name, OutputComparison() as point):
                    getattr(report, name).append(point)
                case Measured(name, value):
                    setattr(report, name, value)
        # Every point that was past a tolerance has then been found to be within the noise.
        for point in (*report.points, *report.generation) if report.noise else ():
            point.passed = True
        return report

    @property
    def passed(self) -> bool:
        return "function" in self.ran and not self.findings

    @property
    def checks(self) -> dict[str, str]:
        failed = {finding.check for finding in self.findings}
        return {
            c: "failed" if c in failed else "passed" if c in self.ran else "not run" for c in CHECKS
        }

    @property
    def first_failure(self) -> Finding | None:
        """The earliest along the forward pass."""

        def place(finding: Finding) -> tuple[float, int]:
            outside = -1 if "embed" in finding.name else math.inf
            return outside if finding.layer is None else finding.layer, list(CHECKS).index(
                finding.check
            )

        return min(self.findings, key=place, default=None)

    @property
    def failing_layers(self) -> list[int]:
        return sorted({finding.layer for finding in self.findings if finding.layer is not None})

    @property
    def other_weights(self) -> Diagnosis | None:
        return next((found for found in self.diagnoses if found.cause == OTHER_WEIGHTS), None)

    @property
    def verdict(self) -> str:
        if (first := self.first_failure) is None:
            caveat = " Not all of it could be checked, so push will refuse it." * bool(
                self.unchecked
            )
            noise = f" {noise_in_words(self.noise)}" if self.noise else ""
            within = f" in {self.runner}" if self.runtime else ""
            return f"The export matches its source{within} on {self.length} tokens.{noise}{caveat}"
        if other := self.other_weights:
            return f"These are other weights of the same architecture: {other.detail}. {other.fix}"
        where = first.name if first.layer is None else f"layer {first.layer}"
        blamed = (
            f" Blamed: {format_layers(self.failing_layers)}."
            if len(self.failing_layers) > 1
            else ""
        )
        if self.runtime:
            where = f"{self.runner}, {where}" if first.check != "load" else "loading or running"
        return f"First failure in {where}: {first.message}.{blamed}"

    @property
    def runner(self) -> str:
        return "{name} {version}".format(**self.runtime) if self.runtime else "transformers"

    @property
    def check_meanings(self) -> dict[str, str]:
        name = self.runtime["name"] if self.runtime else "transformers"
        return {check: text.replace("transformers", name) for check, text in CHECKS.items()}

    @property
    def conditions(self) -> str:
        if self.runtime:
            dtype = f" in {self.runtime['dtype']}" if self.runtime["dtype"] else ""
            return f"{self.length} tokens{dtype} by {self.runner}, {self.dtype} weights"
        return (
            f"{self.length} tokens in float32 on {self.device}, {self.kernels} kernels, "
            f"{self.dtype or 'unknown'} weights"
        )

    def grouped_diagnoses(self) -> list[tuple[str, Diagnosis]]:
        """Each distinct diagnosis once, with where it applies."""
        groups = defaultdict(list)
        for diagnosis in [self.other_weights] if self.other_weights else self.diagnoses:
            groups[diagnosis.cause, diagnosis.detail, diagnosis.fix].append(diagnosis)
        return [
            (
                format_layers(layers)
                if (layers := [d.layer for d in group if d.layer is not None])
                else "model",
                max(group, key=lambda diagnosis: diagnosis.restores_agreement),
            )
            for group in groups.values()
        ]

    def remarks(self) -> list[str]:
        """The notes, and the informational figures in words."""
        remarks = []
        if self.code:
            files = f", from {join_names(self.code['files'])}" if self.code["files"] else ""
            remarks.append(f"The code that ran is {self.code['class']}{files}.")
        if self.unpaired:
            remarks.append(
                f"Nothing could be paired with {join_names(self.unpaired, 12)}. "
                "Name your own modules with --module ROLE=NAME."
            )
        if self.rounding:
            remarks.append(
                "Rounding to {dtype} cost a mean KL of {mean_kl:.2e} (at most {max_kl:.2e}); "
                "the top "
                "token is the same at {top1_agreement:.1%} of positions.".format(
                    dtype=self.dtype, **self.rounding
                )
            )
        if self.capacity:
            remarks.append(
                "The capacity limit would have dropped {dropped} of {routed} token-to-expert "
                "assignments of this input. Neither side dropped any here.".format(**self.capacity)
            )
        return remarks + self.unchecked + self.notes

    def to_dict(self) -> dict[str, Any]:
        """What `--json` writes. A figure that is NaN or infinite becomes null."""
        first = self.first_failure
        summary = {
            "version": REPORT_VERSION,
            "passed": self.passed,
            "first_failure": first and asdict(first),
            "failing_layers": self.failing_layers,
            "checks": self.checks,
            "versions": library_versions(),
        }
        return finite(summary | {key: value for key, value in asdict(self).items() if key != "ran"})


def noise_in_words(noise: dict[str, Any]) -> str:
    return (
        "Every layer agrees alone, but float32 noise builds up: {name} is off by {error:.1e}, "
        "where the original drifts {drift:.1e} from itself. Up to {multiple:g} times that passes."
    ).format(**noise)


def library_versions() -> dict[str, str]:
    versions = {}
    for name in ("olmo-hybrid", "ai2-olmo-core", "transformers", "torch"):
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            versions[name] = UNKNOWN
    return versions
