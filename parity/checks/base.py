"""The interface of a check that needs both models, and what `compare` shows to such a check."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.failures import ModelRunError
from olmo_hybrid.parity.results import CheckResult, Finding, OutputComparison
from olmo_hybrid.parity.runners.base import Batch, Head, LayerOutput, LayerRunner, ModelRunner
from olmo_hybrid.parity.runners.weights import differing_weights


@dataclass
class Comparison:
    """The two models that are being compared, and the results so far."""

    original: ModelRunner
    candidate: ModelRunner
    batch: Batch
    tolerances: Tolerances
    mappings: Sequence[WeightMapping] | None
    """From the original's weights to the candidate's, if the converter knows the architecture."""
    progress: Progress | None
    load_findings: Sequence[Finding]
    results: list[CheckResult] = field(default_factory=list)
    output_names: list[dict[str, str]] = field(default_factory=list)
    """For each layer that has run, the names of its outputs by role."""
    unpaired: list[str] = field(default_factory=list)
    """The original's outputs that the candidate had nothing to compare with."""
    error: ModelRunError | None = None
    """Why the candidate did not run to its end, if it did not."""

    @property
    def full_pass(self) -> ModelRunner:
        """The runner that gives the candidate's outputs on its own hidden states."""
        return self.candidate.recorded_pass or self.candidate

    @property
    def vocab_size(self) -> int:
        """The number of token ids that both models have. Either may have dropped its padding."""
        return min(self.original.vocab_size, self.full_pass.vocab_size)

    @property
    def findings(self) -> list[Finding]:
        found = [finding for result in self.results for finding in result.findings]
        return [*self.load_findings, *found]

    def has_failed(self, *checks: str) -> bool:
        """Return whether one of these checks has a finding so far."""
        return any(finding.check in checks for finding in self.findings)

    def add(self, result: CheckResult | None) -> None:
        if result is not None:
            self.results.append(result)

    def mappings_of(self, layer: int | None) -> list[WeightMapping]:
        """Return the mappings of one layer, or with None those outside the layers."""
        return self._mappings_by_layer.get(layer, [])

    @cached_property
    def _mappings_by_layer(self) -> dict[int | None, list[WeightMapping]]:
        by_layer: dict[int | None, list[WeightMapping]] = {}
        for mapping in self.mappings or ():
            by_layer.setdefault(mapping.layer, []).append(mapping)
        return by_layer

    def row_chunks(self, num_tokens: int = 1) -> Iterator[tuple[range, range]]:
        """Yield each chunk of the original's vocabulary, and the part that both models have."""
        for tokens in self.original.row_chunks(num_tokens):
            yield tokens, range(tokens.start, min(tokens.stop, self.vocab_size))


@dataclass
class LayerPair:
    """One layer of each model, just after both have run. Their weights are still in memory."""

    index: int
    original: LayerRunner
    candidate: LayerRunner
    hidden: Tensor
    """The original's input to the layer."""
    expected: LayerOutput
    """The original's output."""
    outputs: dict[str, OutputComparison]
    """By role: "mixer", "mlp" and "layer"."""
    mappings: list[WeightMapping]

    @property
    def agrees(self) -> bool:
        """Whether the candidate's layer is right when it is given the original's input."""
        return all(output.own.passed for output in self.outputs.values())

    @cached_property
    def wrong_weights(self) -> list[str]:
        """The candidate's tensors that are not the original's."""
        if not (self.original.weights and self.candidate.weights):
            return []
        return differing_weights(self.mappings, self.original.weights, self.candidate.weights)


@dataclass
class HeadPair:
    """The rows of both heads for some token ids."""

    tokens: range
    original: Head
    candidate: Head
    expected: Tensor
    """The original's logits for these token ids, with one row for each position."""
    actual: Tensor
    """The candidate's, from its full pass."""


class Check:
    """Something to verify while `compare` runs the two models. Override the methods that you need.

    The weights are read once for all checks, so a check looks at each part when it is offered.
    """

    def before_layers(self, comparison: Comparison) -> CheckResult | None:
        """Called first, before the batch is embedded."""
        return None

    def after_layer(self, comparison: Comparison, pair: LayerPair) -> CheckResult | None:
        """Called for each layer, once its outputs are compared."""
        return None

    def before_head(self, comparison: Comparison, normed: Tensor) -> CheckResult | None:
        """Called with the output of the original's final norm."""
        return None

    def see_head(self, pair: HeadPair) -> None:
        """Called for each row chunk of the head."""

    def finish(self, comparison: Comparison) -> CheckResult | None:
        """Called last, once the logits are compared."""
        return None
