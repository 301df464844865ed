"""The report of a parity run, as plain data."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from olmo_hybrid.checkpoint.errors import format_layers, join_names
from olmo_hybrid.checkpoint.storage.documents import replace_non_finite
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.parity.results import (
    OTHER_WEIGHTS,
    UNKNOWN,
    CapacityResult,
    Diagnosis,
    DiagnosisResult,
    Finding,
    GenerationResult,
    GradientComparison,
    GradientsResult,
    LossResult,
    MatchedWeight,
    MatchResult,
    NoiseResult,
    OutputComparison,
    OutputsResult,
    PackedResult,
    Packing,
    RoundingResult,
    RunResults,
    SettledOutput,
    SettledResult,
    Use,
    UseResult,
)

REPORT_VERSION = 1
CHECKS = {
    "load": "transformers loads every tensor",
    "weights": "the weights are the source's",
    "function": "the outputs agree",
    "settings": "the loaded settings are the source's",
    "generation": "cached and padded decoding agree",
    "use": "a port is right in ordinary use",
    "packed": "packed documents stay apart",
    "gradients": "the gradients agree",
    "tokenizer": "the tokenizer is the source's",
    "files": "no other code or weights would be loaded",
    "precision": "tensors and activations fit the dtype",
    "config": "every runtime reads the source's config",
}
SETTLED_IN_WORDS = (
    "Its chunked linear attention loses digits in float32, so the check was run again with the "
    "same code and tolerances, and with that part in float64. The other figures are that run's."
)


@dataclass
class Report:
    """The result of `parity`. The manual's page on formats describes its JSON."""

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
    """The embeddings, each layer and sublayer, the final norm and the logits."""
    inside: list[OutputComparison] = field(default_factory=list)
    """Projections, convolutions, norms and gates of the first failing layers, isolated."""
    generation: list[OutputComparison] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    """How a port did on batches, with padding, with its cache and at its context length."""
    packed: Packing | None = None
    gradients: list[GradientComparison] = field(default_factory=list)
    """The embeddings, each layer and the head."""
    rounding: dict[str, float] | None = None
    capacity: dict[str, int] | None = None
    noise: dict[str, Any] | None = None
    """Where float32 noise builds up past a tolerance, the error beside the original's own drift."""
    settled: list[SettledOutput] = field(default_factory=list)
    """Both figures of each output that failed narrowly in float32 and agrees in float64."""
    loss: dict[str, float] | None = None
    """With a prompt, the loss of the `source`, of the `export` and of a `uniform` guess."""
    runtime: dict[str, Any] | None = None
    """The name, version and dtype of what ran the export, where that is not transformers."""
    code: dict[str, Any] | None = None
    """The class and the files that ran, where they are the user's own."""
    weight_mapping: list[MatchedWeight] = field(default_factory=list)
    """Where a port holds the source's weights."""
    unmatched_weights: dict[str, list[str]] | None = None
    """The `port`'s and the `source`'s weights that have no complete match."""
    unpaired: list[str] = field(default_factory=list)
    """The original's outputs that nothing could be compared with."""
    unchecked: list[str] = field(default_factory=list)
    """What could not be verified. It fails no run, but `push` refuses it."""
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether the outputs were compared to the end, and no check found anything wrong."""
        return "function" in self.ran and not self.findings

    @property
    def export_passed(self) -> bool:
        """Whether the run passed, or failed only where transformers' own class mixes documents."""
        if self.packed and self.packed.stock_class and "function" in self.ran:
            return all(finding.check == "packed" for finding in self.findings)
        return self.passed

    @property
    def checks(self) -> dict[str, str]:
        """For each check: "passed", "failed" or "not run"."""
        failed = {finding.check for finding in self.findings}
        states = {}
        for check in CHECKS:
            if check in failed:
                states[check] = "failed"
            else:
                states[check] = "passed" if check in self.ran else "not run"
        return states

    @property
    def first_failure(self) -> Finding | None:
        """The finding that comes earliest in the forward pass."""
        return min(self.findings, key=_forward_order, default=None)

    @property
    def failing_layers(self) -> list[int]:
        return sorted({finding.layer for finding in self.findings if finding.layer is not None})

    @property
    def other_weights(self) -> Diagnosis | None:
        """The diagnosis that the export was made from another step, if there is one."""
        return next((found for found in self.diagnoses if found.cause == OTHER_WEIGHTS), None)

    @property
    def verdict(self) -> str:
        """The result in a few sentences."""
        first = self.first_failure
        if first is None:
            in_runtime = f" in {self.runner}" if self.runtime else ""
            sentences = [f"The export matches its source{in_runtime} on {self.length} tokens."]
            if self.settled:
                sentences.append(SETTLED_IN_WORDS)
            if self.noise:
                sentences.append(noise_in_words(self.noise))
            if self.unchecked:
                sentences.append("Not all of it could be checked, so push will refuse it.")
            return " ".join(sentences)
        if self.other_weights:
            detail = self.other_weights.detail
            fix = self.other_weights.fix
            return f"These are other weights of the same architecture: {detail}. {fix}"
        where = first.name if first.layer is None else f"layer {first.layer}"
        if self.runtime:
            where = "loading or running" if first.check == "load" else f"{self.runner}, {where}"
        verdict = f"First failure in {where}: {first.message}."
        if len(self.failing_layers) > 1:
            verdict += f" Blamed: {format_layers(self.failing_layers)}."
        if self.export_passed:
            verdict += " The fault is in transformers' own class, so it does not block push."
        return verdict

    @property
    def runner(self) -> str:
        """What ran the export."""
        if self.runtime:
            return f"{self.runtime['name']} {self.runtime['version']}"
        return "transformers"

    @property
    def check_meanings(self) -> dict[str, str]:
        """What it means for each check to pass."""
        name = self.runtime["name"] if self.runtime else "transformers"
        return {check: text.replace("transformers", name) for check, text in CHECKS.items()}

    @property
    def conditions(self) -> str:
        """The input, the device and the dtypes of the run, in one line."""
        if self.runtime:
            dtype = f" in {self.runtime['dtype']}" if self.runtime["dtype"] else ""
            return f"{self.length} tokens{dtype} by {self.runner}, {self.dtype} weights"
        return (
            f"{self.length} tokens in float32 on {self.device}, {self.kernels} kernels, "
            f"{self.dtype or 'unknown'} weights"
        )

    def grouped_diagnoses(self) -> list[tuple[str, Diagnosis]]:
        """Return each distinct diagnosis once, after the layers that it applies to."""
        # If the weights are another step's, every other diagnosis only follows from that.
        diagnoses = [self.other_weights] if self.other_weights else self.diagnoses
        groups = defaultdict(list)
        for diagnosis in diagnoses:
            groups[diagnosis.cause, diagnosis.detail, diagnosis.fix].append(diagnosis)
        grouped = []
        for group in groups.values():
            layers = [diagnosis.layer for diagnosis in group if diagnosis.layer is not None]
            most_certain = max(group, key=lambda diagnosis: diagnosis.restores_agreement)
            grouped.append((format_layers(layers) if layers else "model", most_certain))
        return grouped

    def remarks(self) -> list[str]:
        """Return the notes, and the figures that are only for information, as sentences."""
        remarks = []
        if self.code:
            files = f", from {join_names(self.code['files'])}" if self.code["files"] else ""
            remarks.append(f"The code that ran is {self.code['class']}{files}.")
            if self.code.get("not_run"):
                names = join_names(self.code["not_run"])
                remarks.append(f"Not checked, though auto_map names it too: {names}.")
        if self.unpaired:
            remarks.append(
                f"Nothing could be paired with {join_names(self.unpaired, 12)}. "
                "Name your own modules with --module ROLE=NAME."
            )
        if self.packed and self.packed.calls:
            calls = "; and with ".join(", ".join(call.arguments) for call in self.packed.calls)
            lengths = ", ".join(str(length) for length in self.packed.documents)
            remarks.append(
                f"The packed row had documents of {lengths} tokens. With no cache and no attention "
                f"mask, the model was called with {calls}."
            )
        if self.rounding:
            remarks.append(
                f"Rounding to {self.dtype} cost a mean KL of {self.rounding['mean_kl']:.2e} "
                f"(at most {self.rounding['max_kl']:.2e}); the top token is the same at "
                f"{self.rounding['top1_agreement']:.1%} of positions."
            )
        if self.capacity:
            remarks.append(
                f"The capacity limit would have dropped {self.capacity['dropped']} of "
                f"{self.capacity['routed']} token-to-expert assignments of this input. "
                "Neither model dropped any here."
            )
        return remarks + self.unchecked + self.notes

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` writes. A figure that is NaN or infinite becomes null."""
        first = self.first_failure
        summary = {
            "version": REPORT_VERSION,
            "passed": self.passed,
            "first_failure": asdict(first) if first else None,
            "failing_layers": self.failing_layers,
            "checks": self.checks,
            "versions": library_versions(),
        }
        details = asdict(self)
        del details["ran"]
        return replace_non_finite(summary | details)


def build_report(
    run: RunResults,
    source: str,
    export: str,
    tolerances: dict[str, float],
    device: str,
    kernels: str,
) -> Report:
    """Collect the results of a finished run. The other arguments are fields of the `Report`."""
    report = Report(source, export, tolerances, device, kernels, run.length, run.dtype)
    report.code = run.code
    report.runtime = run.runtime
    for result in run.results:
        if result.ran and result.check in CHECKS:
            report.ran.add(result.check)
        report.findings += result.findings
        report.diagnoses += result.diagnoses
        report.unchecked += result.unchecked
        report.notes += result.notes
        match result:
            case OutputsResult():
                report.points += result.outputs
                report.unpaired += result.unpaired
            case DiagnosisResult():
                report.inside += result.inside
            case GenerationResult():
                report.generation += result.outputs
            case MatchResult():
                report.weight_mapping = result.matched
                report.unmatched_weights = result.unmatched
            case UseResult():
                report.uses += result.uses
            case PackedResult():
                report.packed = result.packing
            case GradientsResult():
                report.gradients += result.stages
                # The embeddings are compared after the layers, but are listed first.
                report.gradients.sort(key=lambda stage: stage.name != "embeddings")
            case NoiseResult():
                report.noise = result.noise
            case SettledResult():
                report.settled = result.outputs
            case LossResult():
                report.loss = {
                    "source": result.source,
                    "export": result.export,
                    "uniform": result.uniform,
                }
            case RoundingResult():
                report.rounding = {
                    "mean_kl": result.mean_kl,
                    "max_kl": result.max_kl,
                    "top1_agreement": result.top1_agreement,
                }
            case CapacityResult():
                report.capacity = {"dropped": result.dropped, "routed": result.routed}
    return report


def add_native_names(findings: list[Finding], mappings: list[WeightMapping]) -> list[Finding]:
    """Return the findings with OLMo-core's name of each tensor beside Hugging Face's."""
    native_names: dict[str, list[str]] = defaultdict(list)
    for mapping in mappings:
        native_names[mapping.target.name].append(mapping.source.name)
    named = []
    for finding in findings:
        if finding.name in native_names:
            native = " and ".join(dict.fromkeys(native_names[finding.name]))
            message = finding.message
            if message.startswith(finding.name):
                rest = message.removeprefix(finding.name)
                message = f"{finding.name} (OLMo-core's {native}){rest}"
            finding = replace(finding, message=message, native_name=native)
        named.append(finding)
    return named


def _forward_order(finding: Finding) -> tuple[float, int]:
    """Sort by layer, and within a layer by the order of `CHECKS`."""
    position: float
    if finding.layer is not None:
        position = finding.layer
    else:
        position = -1 if "embed" in finding.name else math.inf
    return position, list(CHECKS).index(finding.check)


def noise_in_words(noise: dict[str, Any]) -> str:
    """Explain the `noise` field of a report or of a receipt."""
    return (
        f"Every layer agrees alone, but float32 noise builds up: {noise['name']} is off by "
        f"{noise['error']:.1e}, where the original drifts {noise['drift']:.1e} from itself. "
        f"Up to {noise['multiple']:g} times that passes."
    )


def library_versions() -> dict[str, str]:
    """Return the installed version of each library that a verdict depends on."""
    versions = {}
    for name in ("olmo-hybrid", "ai2-olmo-core", "transformers", "torch"):
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            versions[name] = UNKNOWN
    return versions
