"""Walk both models in step, from the embeddings to the logits."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.convert.family import HEAD
from olmo_hybrid.convert.links import Link

from .diagnosis import Case, Doctor
from .export_model import ExportModel, LayerCall
from .findings import UNKNOWN, Diagnosis, Finding
from .generation import GenerationCheck, Run
from .inside import compare_inside
from .measure import Difference, Judge
from .options import ParityOptions
from .original import Original, OriginalLayer
from .report import NOISE_MULTIPLE, OTHER_WEIGHTS, Measure, Point, Report
from .rounding import RoundingCost
from .setting_causes import difference_in_words
from .settings import differing_settings, loaded_settings
from .weights import WeightCheck

_LAYERS_OPENED = 4


class Comparison:
    def __init__(
        self,
        original: Original,
        export: ExportModel,
        links: list[Link],
        config: dict[str, Any],
        options: ParityOptions,
        report: Report,
    ) -> None:
        self._original, self._export, self._options, self._report = (
            original,
            export,
            options,
            report,
        )
        self._judge = Judge(options)
        self._built_up: list[tuple[Finding, Measure]] = []
        """Outputs that are past a tolerance only by the error that their input brings."""
        self._matrices = self._other_matrices = 0
        self._doctor = Doctor(export, config, self._judge)
        self.weights = WeightCheck(links, export, report)
        self._watch = self.weights.watch if options.check_weights else None
        self._generation = (
            GenerationCheck(export, original.input_ids, self._judge) if options.generation else None
        )

    def run(self, unrounded_logits: Iterator[Tensor] | None, progress: Progress | None) -> None:
        original, export = self._original, self._export
        embedded = original.embeddings(self._watch)

        def visit(call: LayerCall) -> Tensor:
            if call.index == 0:
                self._record(
                    [self._judge.point("embeddings", None, Difference.of(embedded, call.hidden))]
                )
            with original.layer(call.index) as layer:
                output, self._last_output = self._compare_layer(call, layer), layer.output
            if progress:
                progress("Comparing", call.index + 1, original.depth + 1)
            return output

        normed = export.forward(original.input_ids, visit, use_cache=False).last_hidden_state
        expected, alone = original.final_norm(self._watch), export.final_norm(self._last_output)
        differences = Difference.of(expected, normed), Difference.of(expected, alone)
        self._record([self._judge.point("lm_head.norm", None, *differences)])
        self._compare_logits(normed, expected, unrounded_logits)
        self._report.ran.add("function")
        if progress:
            progress("Comparing", original.depth + 1, original.depth + 1)

    def _compare_layer(self, call: LayerCall, original: OriginalLayer) -> Tensor:
        report, index = self._report, call.index
        call.routes, call.scores = original.routes, original.scores
        # The isolated run proves the router. Built-up noise would tip its close choices.
        alone = call.run(original.hidden)
        same_input = torch.equal(call.hidden, original.hidden)
        whole = alone if same_input else call.run(call.hidden, follow=True)
        points = {
            role: self._judge.point(
                name,
                index,
                *(Difference.of(original.outputs[name], run[role]) for run in (whole, alone)),
            )
            for role, name in original.names.items()
        }
        self._record(list(points.values()))
        if self._generation:
            self._generation.remember(original.output, original.routes)

        loaded = loaded_settings(call, self._export.model.config)
        if original.settings is not None:
            report.ran.add("settings")
            if ("window" in loaded) != ("window" in original.settings):
                report.fail(
                    "settings",
                    index,
                    f"blocks.{index}",
                    "the layer is of the other type in the source",
                )
            for key, wanted in differing_settings(original.settings, loaded).items():
                report.fail(
                    "settings",
                    index,
                    f"blocks.{index}",
                    difference_in_words(key, wanted, loaded[key]),
                )

        agrees, source = all(point.own.passed for point in points.values()), original.weights or {}
        wrong = []
        if source and (self._options.check_weights or not agrees):
            wrong = self.weights.differing(index, source, call.weights)
        matrices = {name for name, weight in call.weights.items() if weight.ndim > 1}
        self._matrices += len(matrices)
        self._other_matrices += len(matrices.intersection(wrong))
        for name in wrong if self._options.check_weights else []:
            report.fail("weights", index, name, f"{name} is not the source's")
        if not agrees and len({point.layer for point in report.inside}) < _LAYERS_OPENED:
            report.inside += compare_inside(call, original, self.weights.links(index), self._judge)
        if index in report.failing_layers:
            measures = {role: point.own for role, point in points.items()}
            case = Case(
                call,
                original,
                measures,
                loaded,
                wrong,
                lambda name: self.weights.expected(index, name, source),
            )
            report.diagnoses += self._doctor.diagnose(case)
        return whole["layer"]

    def _compare_logits(
        self, normed: Tensor, isolated: Tensor, unrounded: Iterator[Tensor] | None
    ) -> None:
        export, report, every = self._export, self._report, torch.arange(normed.shape[1])
        # A model that is already wrong would fail in generation for the same reason.
        generated = {}
        if self._generation and report.checks["function"] != "failed":
            generated = self._generation.run()
            report.ran.add("generation")
            self._built_up += self._generation.failing
        runs = {"whole": Run(every, normed[0]), **generated}
        # Once error has built up, only the original's input shows whether the head is sound.
        if report.findings or report.points[-1].max_abs > self._options.atol / 100:
            runs["alone"] = Run(every, isolated[0])
        differences = {name: Difference(len(run.positions)) for name, run in runs.items()}
        cost, start = RoundingCost(), 0
        for expected in self._original.logits(self._watch):
            exact = next(unrounded) if unrounded else None
            rows = export.rows(HEAD, start, start + expected.shape[-1])
            # The export may have trimmed the vocabulary's padding.
            if len(rows):
                for name, run in runs.items():
                    differences[name].add(
                        expected[0, run.positions, : len(rows)], export.logits(run.normed, rows)
                    )
                if exact is not None:
                    cost.add(exact[..., : len(rows)], expected[..., : len(rows)], start)
            start += expected.shape[-1]

        self._record(
            [self._judge.point("logits", None, differences["whole"], differences.get("alone"))]
        )
        for mode in generated:
            point = self._judge.point("logits", None, differences[mode])
            point.name = mode
            report.generation.append(point)
            if not point.passed:
                message = f"with {mode}, the logits are off by {point.max_abs:.1e}"
                self._built_up.append((Finding("generation", None, "logits", message), point))
        if unrounded:
            report.rounding = cost.figures()

    def _record(self, points: list[Point]) -> None:
        """Blame a stage that fails by itself. One that fails by its input is judged at the end."""
        self._report.points += points
        own = [_finding(point, point.own) for point in points if not point.own.passed]
        self._report.findings += own[:1]
        self._built_up += [(_finding(p, p), p) for p in points if p.own.passed and not p.passed]

    def judge_built_up(self, drift: Callable[[], dict[str, Difference]] | None) -> None:
        """Where nothing else is wrong, allow for what the original drifts from itself."""
        report, failing = self._report, self._built_up
        if not failing or report.checks["function"] == "failed":
            return
        if drift and not report.findings:
            own = {name: self._judge.measure(name, found) for name, found in drift().items()}
            failing = [(f, m) for f, m in failing if not self._judge.is_noise(m, own[f.name])]
            if not failing:
                for point in (*report.points, *report.generation):
                    point.passed = True
                last, measure = self._built_up[-1]
                report.noise = {
                    "name": last.name,
                    "error": measure.max_abs,
                    "drift": own[last.name].max_abs,
                    "multiple": NOISE_MULTIPLE,
                }
        report.findings += list({f.check: f for f, _ in reversed(failing)}.values())

    def recognise_other_weights(self) -> None:
        """Another step of the run differs nearly everywhere, and in no known way."""
        report = self._report
        unexplained = {found.layer for found in report.diagnoses if found.cause == UNKNOWN}
        if (
            2 * self._other_matrices > self._matrices
            and 2 * len(unexplained) > self._original.depth
            and "failed" not in (report.checks["load"], report.checks["settings"])
        ):
            detail = f"{self._other_matrices} of the layers' {self._matrices} matrices differ"
            fix = "Check that SOURCE is the step that the export was made from."
            report.diagnoses.append(Diagnosis(None, OTHER_WEIGHTS, detail, fix))


def _finding(point: Point, measure: Measure) -> Finding:
    message = (
        f"{point.name} is off by {measure.max_abs:.1e} (relative {measure.relative:.1e}) "
        f"from token {measure.first_position}"
    )
    return Finding("function", point.layer, point.name, message)
