"""The typed results that checks return. A report is made from these and nothing else."""

import math
from dataclasses import dataclass, field
from typing import Any

UNKNOWN = "unknown"
GENERATE = "generate"
"""The name of the use in which a port generates from one prompt."""
OTHER_WEIGHTS = "other weights"
CONVERT_AGAIN = "Convert the source again."


@dataclass(frozen=True)
class Finding:
    """One way in which the checked model is wrong. Any finding fails the run."""

    check: str
    layer: int | None
    name: str
    """The output, tensor or file that is wrong."""
    message: str
    native_name: str | None = None
    """What OLMo-core calls the tensor of that name."""


@dataclass(frozen=True)
class Diagnosis:
    """The likely cause of a finding, and how to fix it."""

    layer: int | None
    cause: str
    detail: str
    fix: str
    restores_agreement: bool = False
    """Whether undoing the cause made a failing layer agree."""


@dataclass
class Measure:
    """How far one tensor is from another, and whether that is within the tolerances."""

    max_abs: float
    relative: float
    """The largest, over tokens, of the error's norm divided by the original's norm."""
    passed: bool
    smallest_atol: float
    """The smallest --atol at which the absolute test would pass."""
    first_position: int | None
    """The first token that fails."""
    by_position: list[float]
    """The relative error of each token. For a long input, the worst of each group of tokens."""

    def __str__(self) -> str:
        return f"off by {self.max_abs:.1e} (relative {self.relative:.1e})"


@dataclass
class OutputComparison(Measure):
    """One output of both models. The inherited fields describe the full forward pass."""

    name: str = ""
    layer: int | None = None
    isolated: Measure | None = None
    """The same comparison when the layer is given the original's input."""

    @property
    def own(self) -> Measure:
        """The error that this stage adds by itself: the isolated one, if it was measured."""
        return self.isolated or self

    @property
    def is_layer(self) -> bool:
        """Whether this is the output of a whole layer, and not of a part of one."""
        return self.name == f"blocks.{self.layer}"

    @property
    def verdict(self) -> str:
        """One word for the table of outputs.

        "inherited" means that the output is wrong only because its input is. "noise" means that it
        is past a tolerance, but no further than float32 noise moves the original.
        """
        if self.passed:
            return "ok" if self.first_position is None else "noise"
        return "inherited" if self.own.passed else "FAIL"


@dataclass
class CheckResult:
    """What a check found. The check passed if it ran and no finding has its name."""

    check: str
    """A key of `report.CHECKS`. Any other name gets no row of its own in the report."""
    ran: bool = True
    findings: list[Finding] = field(default_factory=list)
    diagnoses: list[Diagnosis] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """Things that may be right but could not be verified. They fail no run, but stop `push`."""
    notes: list[str] = field(default_factory=list)

    def fail(self, name: str, message: str, layer: int | None = None) -> None:
        """Add a finding of this check about the output, tensor or file `name`."""
        self.findings.append(Finding(self.check, layer, name, message))


@dataclass
class OutputsResult(CheckResult):
    """The outputs of one stage of the forward pass, compared."""

    outputs: list[OutputComparison] = field(default_factory=list)
    unpaired: list[str] = field(default_factory=list)
    """The original's outputs that the candidate has nothing to compare with."""


@dataclass(frozen=True)
class MatchedWeight:
    """A weight of the source, or a slice of one, and where a port holds it."""

    layer: int | None
    source: str
    source_slice: str
    """In PyTorch's notation, such as `[0:64]`. It is empty for a whole tensor."""
    port: str
    port_slice: str
    transform: str
    """What was done to the values, such as "transposed". It is empty if nothing was."""


@dataclass
class MatchResult(CheckResult):
    """Which of the source's weights were found in a port."""

    matched: list[MatchedWeight] = field(default_factory=list)
    unmatched: dict[str, list[str]] = field(default_factory=dict)
    """The names of the `port`'s and of the `source`'s weights that have no complete match."""


@dataclass
class DiagnosisResult(CheckResult):
    """The causes of one layer's failure."""

    inside: list[OutputComparison] = field(default_factory=list)
    """The layer's projections, convolutions, norms and gates, compared one by one."""


@dataclass
class GenerationResult(CheckResult):
    """The logits of each way of generating, compared with the original's."""

    outputs: list[OutputComparison] = field(default_factory=list)
    past_tolerance: list[tuple[Finding, Measure]] = field(default_factory=list)
    """Errors that become findings unless float32 noise explains them."""


@dataclass(frozen=True)
class Use:
    """How a port did in one way of using it, such as "left padding"."""

    name: str
    status: str
    """One of "passed", "failed" and "not supported"."""
    max_abs: float | None = None
    """The largest error in the logits."""


@dataclass
class UseResult(CheckResult):
    """A port's logits in each ordinary use, compared with the original's on each row alone."""

    uses: list[Use] = field(default_factory=list)
    context_length: int = 0
    """The length of the long row, if there was one."""
    outputs: list[OutputComparison] = field(default_factory=list)


@dataclass
class PackedCall:
    """One way of calling the model on a row of several documents."""

    name: str
    arguments: list[str]
    """What the model was given, besides `use_cache=False`."""
    outputs: list[OutputComparison] = field(default_factory=list)
    """Each layer and the logits, compared with the original's on each document alone."""


@dataclass
class Packing:
    """What `--packed` ran and found."""

    documents: list[int]
    """The length of each document in the row."""
    stock_class: bool
    """Whether the code that ran is transformers' own, which the export's author cannot fix."""
    calls: list[PackedCall] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    """What leaks between documents, such as "recurrent state"."""


@dataclass(kw_only=True)
class PackedResult(CheckResult):
    """The result of `--packed`."""

    packing: Packing
    outputs: list[OutputComparison] = field(default_factory=list)
    """The outputs of the calls in which every layer is right by itself."""
    past_tolerance: list[tuple[Finding, Measure]] = field(default_factory=list)
    """Errors in those outputs, which become findings unless float32 noise explains them."""


@dataclass
class GradientComparison:
    """The gradients of one stage in both models: the embeddings, a layer or the head."""

    name: str
    layer: int | None
    passed: bool
    input: float | None
    """The relative error of the input's gradient. The embeddings have no such input."""
    weights: dict[str, float]
    """The relative error of each weight's gradient."""
    noise: list[str]
    """The gradients that have no figure, because float32 rounding is all that they differ by."""

    @property
    def largest_error(self) -> float:
        """The largest relative error, or NaN if there is one."""
        errors = [self.input or 0.0, *self.weights.values()]
        return math.nan if any(map(math.isnan, errors)) else max(errors)

    @property
    def worst_weight(self) -> str | None:
        """The weight with the largest error. NaN counts as the largest."""
        errors = self.weights
        return max(errors, key=lambda name: (math.isnan(errors[name]), errors[name]), default=None)


@dataclass
class GradientsResult(CheckResult):
    """The gradients of some stages, compared."""

    stages: list[GradientComparison] = field(default_factory=list)


@dataclass(kw_only=True)
class NoiseResult(CheckResult):
    """Some outputs are past a tolerance, but float32 noise explains all of them."""

    noise: dict[str, Any]
    """The last such output's `name` and `error`, the original's `drift`, and the `multiple`."""


@dataclass(kw_only=True)
class RoundingResult(CheckResult):
    """What rounding the weights to the export's dtype cost."""

    mean_kl: float
    max_kl: float
    top1_agreement: float


@dataclass(kw_only=True)
class CapacityResult(CheckResult):
    """How many of the routed (token, expert) pairs a capacity limit would have dropped."""

    dropped: int
    routed: int


@dataclass(frozen=True)
class SettledOutput:
    """The error of one output in float32, and with the model's recurrences in float64."""

    name: str
    isolated: bool
    """Whether the figures are those of the isolated run, and not of the full run."""
    float32_max_abs: float | None
    """None for gradients, which have only a relative error."""
    float32_relative: float
    float64_max_abs: float | None
    float64_relative: float

    @classmethod
    def of(cls, name: str, first: Measure, second: Measure, *, isolated: bool) -> "SettledOutput":
        return cls(name, isolated, first.max_abs, first.relative, second.max_abs, second.relative)

    @property
    def label(self) -> str:
        return f"{self.name} isolated" if self.isolated else self.name


@dataclass(kw_only=True)
class SettledResult(CheckResult):
    """The outputs that failed narrowly in float32 and agree in float64, and the logits."""

    outputs: list[SettledOutput]


@dataclass(kw_only=True)
class LossResult(CheckResult):
    """The mean cross-entropy of each next token of the prompt, in nats."""

    source: float
    export: float
    uniform: float
    """The loss of giving every token the same probability."""


@dataclass
class RunResults:
    """Every result of one run, and what it ran on. The `Report` explains the fields."""

    results: list[CheckResult] = field(default_factory=list)
    length: int = 0
    dtype: str = ""
    code: dict[str, Any] | None = None
    runtime: dict[str, Any] | None = None

    @property
    def findings(self) -> list[Finding]:
        return [finding for result in self.results for finding in result.findings]
