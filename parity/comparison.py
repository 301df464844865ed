"""Walk two sides in step, from the embeddings to the logits."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.parity.checks.drift import measure_drift
from olmo_hybrid.parity.checks.generation import Run
from olmo_hybrid.parity.checks.outputs import NOISE_MULTIPLE, Difference, Tolerances, output_finding
from olmo_hybrid.parity.checks.routing import breaking_ties, following, side_by_side
from olmo_hybrid.parity.checks.weights import differing_rows
from olmo_hybrid.parity.findings import Finding, Measure, Measured, Outcome, OutputComparison
from olmo_hybrid.parity.runners.base import (
    NO_OUTPUT,
    Batch,
    LayerOutput,
    LayerRunner,
    ModelRunner,
    Routing,
)
from olmo_hybrid.parity.runners.recording import FIRST_INPUT, NORMED

_MOST_TOKENS_IN_A_BATCH = 512


class Pair(NamedTuple):
    """A layer of each side, while both have their weights."""

    number: int
    original: LayerRunner
    other: LayerRunner
    hidden: Tensor
    """The original's input."""
    expected: LayerOutput
    points: dict[str, OutputComparison]
    """By role."""

    @property
    def agrees(self) -> bool:
        return all(point.own.passed for point in self.points.values())


@dataclass
class Comparison:
    """Call `embeddings`, `layers`, `final_norm` and `logits`, in that order."""

    original: ModelRunner
    other: ModelRunner
    input_ids: Tensor
    judge: Tolerances
    isolated: ModelRunner | None = None
    """Where `other` is a recording: the same model, given the original's input at each stage."""
    unpaired: list[str] = field(default_factory=list)
    """The original's outputs that the other side has nothing for."""

    @property
    def weighted(self) -> ModelRunner:
        """The other side as the checks of weights see it."""
        return self.isolated or self.other

    @property
    def vocab_size(self) -> int:
        """Either side may have dropped the padding."""
        return min(self.original.vocab_size, self.other.vocab_size)

    def row_chunks(self, length: int = 1) -> Iterator[tuple[range, range]]:
        """The original's, each with the part that the other side has too."""
        return (
            (b, range(b.start, min(b.stop, self.vocab_size)))
            for b in self.original.row_chunks(length)
        )

    def embeddings(self) -> list[OutputComparison]:
        ours, theirs = (
            self.original.embed(Batch.from_ids(self.input_ids)),
            self.other.embed(Batch.from_ids(self.input_ids)),
        )
        points = self._points("embeddings", None, ours.rows, theirs.rows, NO_OUTPUT)
        known = [side.hidden for side in (ours, theirs) if side.hidden is not None] or [ours.rows]
        self._hidden, self._other_hidden = known[0], known[-1]
        if len(known) == 2 and not (
            torch.equal(known[0], ours.rows) and torch.equal(known[1], theirs.rows)
        ):
            points += self._points(FIRST_INPUT, None, known[0], known[1], NO_OUTPUT)
        return points

    def layers(self) -> Iterator[Pair]:
        for index in range(self.original.num_layers):
            with ExitStack() as stack:
                original = stack.enter_context(self.original.layer(index))
                other = stack.enter_context(self.other.layer(index))
                rerun = stack.enter_context(self.isolated.layer(index)) if self.isolated else other
                hidden = self._hidden
                expected = original.run(hidden)
                alone, whole = self._run_other(other, rerun, expected.routing)
                points = {
                    role: point
                    for role, name in expected.names(index).items()
                    for point in self._points(
                        name,
                        index,
                        *(o.values.get(role, NO_OUTPUT) for o in (expected, whole, alone)),
                    )
                }
                self._hidden = expected.values["layer"]
                self._other_hidden = whole.values.get("layer", NO_OUTPUT)
                yield Pair(index, original, rerun, hidden, expected, points)

    def _run_other(
        self, other: LayerRunner, rerun: LayerRunner, routing: Routing | None
    ) -> tuple[LayerOutput, LayerOutput]:
        """On the original's input, and on its own."""
        # The isolated run proves the router. Built-up noise would tip its close choices.
        steers, inputs = (
            (breaking_ties(routing), following(routing)),
            (self._hidden, self._other_hidden),
        )
        if not self.isolated and torch.equal(*inputs):
            return (alone := rerun.run(inputs[0], steers[0])), alone
        if self.isolated or not self.other.live or self.input_ids.numel() > _MOST_TOKENS_IN_A_BATCH:
            return rerun.run(inputs[0], steers[0]), other.run(inputs[1], steers[1])
        # As one batch, the two take one pass over the weights.
        both = other.run(torch.cat(inputs), side_by_side(*steers)).values
        alone, whole = (
            LayerOutput({role: v.chunk(2)[half] for role, v in both.items()}) for half in (0, 1)
        )
        return alone, whole

    def final_norm(self) -> list[OutputComparison]:
        self.normed = self.original.final_norm(self._hidden)
        self._other_normed = self.other.final_norm(self._other_hidden)
        self._alone_normed = self.weighted.final_norm(self._hidden)
        return self._points(NORMED, None, self.normed, self._other_normed, self._alone_normed)

    def logits(
        self, runs: dict[str, Run], *, isolate: bool
    ) -> tuple[OutputComparison, list[OutputComparison], list[int]]:
        """The whole pass's point, one for each of `runs`, and the head's rows that differ.

        The head is also run on the original's input if `isolate` is set, or else once it fails.
        """
        every = torch.arange(self.input_ids.numel())
        inputs = {"whole": Run(every, self._other_normed, []), **runs}
        if isolate and self._can_isolate and self._alone_normed is not NO_OUTPUT:
            inputs["alone"] = Run(every, self.normed, [])
        differences = {name: Difference(len(run.positions)) for name, run in inputs.items()}
        bad_rows = []
        for tokens, kept in self.row_chunks(len(every)):
            ours = self.original.head(tokens)
            if kept:
                expected, theirs = (
                    ours.logits(self.normed)[0, :, : len(kept)],
                    self.other.head(kept),
                )
                rerun = self.isolated.head(kept) if self.isolated else theirs
                bad_rows += differing_rows(tokens, ours.weight, rerun.weight)
                for name, run in inputs.items():
                    if run.logits is None:
                        actual = (rerun if name == "alone" else theirs).logits(run.normed)
                    else:
                        actual = run.logits[:, kept.start : kept.stop]
                    differences[name].add(expected[run.positions], actual)
        point = self.judge.point("logits", None, differences["whole"], differences.get("alone"))
        if not (point.passed or isolate):
            return self.logits(runs, isolate=True)
        generated = [self.judge.point("logits", None, differences[mode]) for mode in runs]
        for mode, own in zip(runs, generated, strict=True):
            own.name = mode
        return point, generated, bad_rows

    @property
    def _can_isolate(self) -> bool:
        return bool(self.isolated or self.other.live)

    def _points(
        self, name: str, index: int | None, expected: Tensor, whole: Tensor, alone: Tensor
    ) -> list[OutputComparison]:
        """One, or none where the other side has no output of that size."""
        if whole.numel() != expected.numel():
            self.unpaired.append(name)
            return []
        is_isolated = self._can_isolate and alone.numel() == expected.numel()
        isolated = Difference.of(expected, alone) if is_isolated else None
        return [self.judge.point(name, index, Difference.of(expected, whole), isolated)]

    def judge_built_up(
        self,
        failing: list[tuple[Finding, Measure]],
        names: list[dict[str, str]] | None,
        progress: Progress | None,
    ) -> Iterator[Outcome]:
        """Outputs that fail only by the error that their input brings.

        With `names`, each layer's outputs, allow for what the model drifts from itself. Where the
        original is a recording the other side stands in, since its every layer computes the same.
        """
        if failing and names and (side := self.original.live or self.other.live):
            drift = measure_drift(side, self.input_ids, names, progress)
            own = {name: self.judge.measure(name, found) for name, found in drift.items()}
            last, measure = failing[-1]
            failing = [(f, m) for f, m in failing if not self.judge.is_noise(m, own[f.name])]
            if not failing:
                figures = {
                    "name": last.name,
                    "error": measure.max_abs,
                    "drift": own[last.name].max_abs,
                }
                yield Measured("noise", figures | {"multiple": NOISE_MULTIPLE})
        yield from {finding.check: finding for finding, _ in reversed(failing)}.values()


def stage_outcomes(points: Iterable[OutputComparison]) -> Iterator[Outcome]:
    """The points of one stage, and a finding for the first that fails by itself."""
    every = list(points)
    yield from (Measured("points", point) for point in every)
    yield from [output_finding(point, point.own) for point in every if not point.own.passed][:1]
