"""Run the export beside the original, and put every check of the two to them in turn."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.convert.families.family import EMBEDDINGS, HEAD
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.parity.checks import weights
from olmo_hybrid.parity.checks.generation import Run
from olmo_hybrid.parity.checks.outputs import output_finding
from olmo_hybrid.parity.checks.routing import capacity_figures
from olmo_hybrid.parity.checks.settings import check_settings
from olmo_hybrid.parity.comparison import Comparison, Pair, stage_outcomes
from olmo_hybrid.parity.diagnosis.inside import Examiner
from olmo_hybrid.parity.failures import ModelRunError
from olmo_hybrid.parity.findings import Finding, Measure, Measured, Outcome, OutputComparison, Ran
from olmo_hybrid.parity.options import ParityOptions
from olmo_hybrid.parity.runners.base import LayerOutput


@dataclass
class Examination:
    """`outcomes` grows as it runs, so what was found stands even if the export then breaks."""

    comparison: Comparison
    mappings: list[WeightMapping]
    options: ParityOptions
    outcomes: list[Outcome]
    """Starts with what loading found."""
    doctor: Examiner | None = None
    generate: Callable[[list[LayerOutput]], dict[str, Run]] | None = None
    """Takes the original's output of each layer."""
    _expected: list[LayerOutput] = field(default_factory=list)

    def run(self, progress: Progress | None) -> None:
        comparison, outcomes, depth = (
            self.comparison,
            self.outcomes,
            self.comparison.original.num_layers,
        )
        mappings = defaultdict(list)
        for mapping in self.mappings:
            mappings[mapping.layer].append(mapping)

        bad_embeddings = (
            self._check_outer_weights(mappings[None]) if self.options.check_weights else []
        )
        outcomes += stage_outcomes(comparison.embeddings())
        for pair in comparison.layers():
            self._examine_layer(pair, mappings[pair.number])
            if progress:
                progress("Comparing", pair.number + 1, depth + 1)
        outcomes += stage_outcomes(comparison.final_norm())

        # A model that is already wrong would fail in generation for the same reason.
        runs = {}
        if self.options.generation and self.generate and not self._has_failed("function"):
            outcomes.append(Ran("generation"))
            try:
                runs = self.generate(self._expected)
            except ModelRunError as failure:
                outcomes.append(Finding("generation", failure.layer, "the export", str(failure)))
        logits, generated, bad_head = comparison.logits(runs, isolate=self._has_failed("function"))
        outcomes += [*stage_outcomes([logits]), *(Measured("generation", p) for p in generated)]
        if self.options.check_weights:
            wrongly_tied = comparison.weighted.is_tied and not bad_embeddings
            outcomes += weights.table_faults(HEAD, bad_head, wrongly_tied=wrongly_tied)
        if progress:
            progress("Comparing", depth + 1, depth + 1)

        if not self._has_failed("function"):
            names = [output.names(index) for index, output in enumerate(self._expected)]
            failing = list(self._built_up(runs, generated))
            outcomes += comparison.judge_built_up(
                failing, None if self._findings else names, progress
            )
        if self.doctor and not self._has_failed("load", "settings"):
            outcomes += self.doctor.other_weights()
        outcomes += [*capacity_figures(self._expected), Ran("function")]
        outcomes.append(Measured("unpaired", comparison.unpaired))

    @property
    def _findings(self) -> list[Finding]:
        return [outcome for outcome in self.outcomes if isinstance(outcome, Finding)]

    def _has_failed(self, *checks: str) -> bool:
        return any(finding.check in checks for finding in self._findings)

    def _check_outer_weights(self, mappings: list[WeightMapping]) -> list[int]:
        """Gives the rows of the embeddings that differ."""
        original, export = self.comparison.original, self.comparison.weighted
        rows = [
            row
            for tokens, kept in self.comparison.row_chunks()
            for row in weights.differing_rows(
                tokens, original.embeddings(tokens), export.embeddings(kept) if kept else None
            )
        ]
        ours, theirs = original.outer_weights() or {}, export.outer_weights() or {}
        wrong = weights.differing_weights(
            (k for k in mappings if k.source.name in ours), ours, theirs
        )
        self.outcomes += [
            Ran("weights"),
            *weights.table_faults(EMBEDDINGS, rows),
            *weights.weight_faults(wrong),
        ]
        return rows

    def _examine_layer(self, pair: Pair, mappings: list[WeightMapping]) -> None:
        source, loaded, wrong = pair.original.weights, pair.other.weights, []
        if source and loaded and (self.options.check_weights or not pair.agrees):
            wrong = weights.differing_weights(mappings, source, loaded)
        self.outcomes += stage_outcomes(pair.points.values())
        self.outcomes += check_settings(pair.number, pair.original.settings, pair.other.settings)
        self.outcomes += weights.weight_faults(wrong if self.options.check_weights else [])
        if self.doctor and any(finding.layer == pair.number for finding in self._findings):
            self.outcomes += self.doctor.diagnose(pair, mappings, wrong)
        # Only generation needs a layer's output again, and nothing needs the scores.
        kept = {"layer": pair.expected.values["layer"]} if self.options.generation else {}
        routing = pair.expected.routing and pair.expected.routing._replace(scores=None)
        self._expected.append(pair.expected._replace(values=kept, routing=routing))

    def _built_up(
        self, runs: dict[str, Run], generated: Iterable[OutputComparison]
    ) -> Iterator[tuple[Finding, Measure]]:
        for mode, run in runs.items():
            for index, difference in enumerate(run.layers):
                name = f"blocks.{index}"
                if not (measure := self.comparison.judge.measure(name, difference)).passed:
                    message = f"with {mode}, {name} is {measure}"
                    yield Finding("generation", index, name, message), measure
        for point in generated:
            if not point.passed:
                message = f"with {point.name}, the logits are off by {point.max_abs:.1e}"
                yield Finding("generation", None, "logits", message), point
        for outcome in self.outcomes:
            if (
                isinstance(outcome, Measured)
                and outcome.field == "points"
                and not outcome.value.passed
            ):
                yield output_finding(outcome.value, outcome.value), outcome.value
