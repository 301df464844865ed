"""Walk two sides in step, from the embeddings to the logits."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.parallel import Progress

from .checks.drift import measure_drift
from .checks.generation import Run
from .checks.outputs import NOISE_MULTIPLE, Difference, Judge, output_finding
from .checks.routing import breaking_ties, following
from .checks.weights import differing_rows
from .findings import Finding, Measure, Measured, Outcome, Point
from .sides.side import Layer, Output, Side
from .sides.trace import FIRST_INPUT


class Pair(NamedTuple):
    """A layer of each side, while both have their weights."""

    number: int
    original: Layer
    other: Layer
    hidden: Tensor
    """The original's input."""
    expected: Output
    points: dict[str, Point]
    """By role."""

    @property
    def agrees(self) -> bool:
        return all(point.own.passed for point in self.points.values())


@dataclass
class Comparison:
    """Call `embeddings`, `layers`, `final_norm` and `logits`, in that order."""

    original: Side
    other: Side
    input_ids: Tensor
    judge: Judge

    def embeddings(self) -> list[Point]:
        ours, theirs = self.original.embed(self.input_ids), self.other.embed(self.input_ids)
        points = [self.judge.point("embeddings", None, Difference.of(ours.rows, theirs.rows))]
        known = [side.hidden for side in (ours, theirs) if side.hidden is not None] or [ours.rows]
        self._hidden, self._other_hidden = known[0], known[-1]
        if len(known) == 2 and not (
            torch.equal(known[0], ours.rows) and torch.equal(known[1], theirs.rows)
        ):
            points.append(self.judge.point(FIRST_INPUT, None, Difference.of(*known)))
        return points

    def layers(self) -> Iterator[Pair]:
        for index in range(self.original.depth):
            with self.original.layer(index) as original, self.other.layer(index) as other:
                hidden = self._hidden
                expected = original.run(hidden)
                # The isolated run proves the router. Built-up noise would tip its close choices.
                alone = whole = other.run(hidden, breaking_ties(expected.routing))
                if not torch.equal(hidden, self._other_hidden):
                    whole = other.run(self._other_hidden, following(expected.routing))
                points = {
                    role: self._point(
                        name, index, expected.values[role], whole.values[role], alone.values[role]
                    )
                    for role, name in expected.names(index).items()
                }
                self._hidden, self._other_hidden = expected.values["layer"], whole.values["layer"]
                yield Pair(index, original, other, hidden, expected, points)

    def final_norm(self) -> Point:
        self.normed = self.original.final_norm(self._hidden)
        self._other_normed = self.other.final_norm(self._other_hidden)
        alone = self.other.final_norm(self._hidden)
        return self._point("lm_head.norm", None, self.normed, self._other_normed, alone)

    def logits(
        self, runs: dict[str, Run], *, isolate: bool
    ) -> tuple[Point, list[Point], list[int]]:
        """The whole pass's point, one for each of `runs`, and the head's rows that differ.

        The head is also run on the original's input if `isolate` is set, or else once it fails.
        """
        every = torch.arange(self.input_ids.numel())
        inputs = {"whole": (every, self._other_normed[0])}
        inputs |= {mode: (run.positions, run.normed) for mode, run in runs.items()}
        if isolate and self.other.reruns:
            inputs["alone"] = (every, self.normed[0])
        differences = {name: Difference(len(positions)) for name, (positions, _) in inputs.items()}
        bad_rows = []
        for tokens in self.original.bands(len(every)):
            ours = self.original.head(tokens)
            # The export may have trimmed the vocabulary's padding.
            if kept := range(tokens.start, min(tokens.stop, self.other.vocab)):
                expected, theirs = (
                    ours.logits(self.normed)[0, :, : len(kept)],
                    self.other.head(kept),
                )
                bad_rows += differing_rows(tokens, ours.weight, theirs.weight)
                for name, (positions, normed) in inputs.items():
                    differences[name].add(expected[positions], theirs.logits(normed))
        point = self.judge.point("logits", None, differences["whole"], differences.get("alone"))
        if not (point.passed or isolate):
            return self.logits(runs, isolate=True)
        generated = [self.judge.point("logits", None, differences[mode]) for mode in runs]
        for mode, own in zip(runs, generated, strict=True):
            own.name = mode
        return point, generated, bad_rows

    def _point(
        self, name: str, index: int | None, expected: Tensor, whole: Tensor, alone: Tensor
    ) -> Point:
        isolated = Difference.of(expected, alone) if self.other.reruns else None
        return self.judge.point(name, index, Difference.of(expected, whole), isolated)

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
        if failing and names:
            side = self.original if self.original.reruns else self.other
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


def stage_outcomes(points: Iterable[Point]) -> Iterator[Outcome]:
    """The points of one stage, and a finding for the first that fails by itself."""
    every = list(points)
    yield from (Measured("points", point) for point in every)
    yield from [output_finding(point, point.own) for point in every if not point.own.passed][:1]
