"""Find why a layer fails, by undoing known faults until it agrees with the original again."""

from dataclasses import replace
from typing import Any

from olmo_hybrid.parity.checks.base import Comparison, LayerPair
from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.checks.settings import Settings, differing_settings
from olmo_hybrid.parity.diagnosis.failing_layer import FailingLayer, limit_experts
from olmo_hybrid.parity.diagnosis.inside import SubmoduleCheck
from olmo_hybrid.parity.diagnosis.repairs import possible_repairs
from olmo_hybrid.parity.diagnosis.setting_causes import explain_setting, guess_settings
from olmo_hybrid.parity.diagnosis.weight_causes import explain_wrong_weights, missing_tensor
from olmo_hybrid.parity.difference import Difference
from olmo_hybrid.parity.failures import ModelRunError
from olmo_hybrid.parity.results import (
    OTHER_WEIGHTS,
    UNKNOWN,
    CheckResult,
    Diagnosis,
    DiagnosisResult,
)
from olmo_hybrid.parity.runners.base import Weights
from olmo_hybrid.parity.runners.routing import replay_ties
from olmo_hybrid.parity.runners.transformers.overrides import BUILT_IN
from olmo_hybrid.parity.runners.transformers.runner import TransformersRunner
from olmo_hybrid.parity.runners.weights import LazyWeights

# Once the search has found nothing in this many layers, later layers are not searched.
_MAX_FAILED_SEARCHES = 3
# A repair must cut the error by this factor. Barely passing the tolerance is no explanation.
_MIN_IMPROVEMENT = 3


class Diagnoser(SubmoduleCheck):
    """Names the causes of an export's failing layers.

    If the source's weights and settings are known, their differences are the suspects. A trace has
    no weights, so then every known fault is tried.
    """

    def __init__(
        self, export: TransformersRunner, config: dict[str, Any], tolerances: Tolerances
    ) -> None:
        """`config` is the export's config.json, as it is stored."""
        super().__init__()
        self._tolerances = tolerances
        self._export = export
        self._config = config
        self._num_failed_searches = 0
        self._num_unexplained_layers = 0
        self._num_wrong_matrices = 0

    def after_layer(self, comparison: Comparison, pair: LayerPair) -> DiagnosisResult:
        """Return the causes of a layer's failure, with a comparison of its submodules."""
        result = super().after_layer(comparison, pair)
        if not any(finding.layer == pair.index for finding in comparison.findings):
            return result
        # With --no-weights, only the weights of a layer whose output is wrong are compared.
        wrong_weights = []
        if not pair.agrees or comparison.has_failed("weights"):
            wrong_weights = pair.wrong_weights
        layer = FailingLayer(self._export, pair, pair.mappings)
        result.diagnoses = self._find_causes(layer, wrong_weights)
        if any(diagnosis.cause == UNKNOWN for diagnosis in result.diagnoses):
            self._num_unexplained_layers += 1
        self._num_wrong_matrices += sum(self._is_matrix(name) for name in wrong_weights)
        return result

    def finish(self, comparison: Comparison) -> CheckResult:
        """Say so if most weights differ in no known way, as another training step's do."""
        result = CheckResult("diagnosis")
        if comparison.has_failed("load", "settings"):
            return result
        in_layers = [name for name in self._export.weights.fusion.shapes if ".layers." in name]
        num_matrices = sum(self._is_matrix(name) for name in in_layers)
        most_are_wrong = self._num_wrong_matrices > num_matrices / 2
        most_are_unexplained = self._num_unexplained_layers > self._export.num_layers / 2
        if most_are_wrong and most_are_unexplained:
            detail = f"{self._num_wrong_matrices} of the layers' {num_matrices} matrices differ"
            fix = "Check that SOURCE is the step that the export was made from."
            result.diagnoses.append(Diagnosis(None, OTHER_WEIGHTS, detail, fix))
        return result

    def _is_matrix(self, name: str) -> bool:
        return len(self._export.weights.fusion.shapes[name]) > 1

    def _find_causes(self, layer: FailingLayer, wrong_weights: list[str]) -> list[Diagnosis]:
        index = layer.runner.index
        original = layer.pair.original
        correct_settings = differing_settings(original.settings or {}, layer.runner.settings)
        setting_causes = self._explain_settings(layer, correct_settings)
        weight_causes, correct_weights = explain_wrong_weights(layer, wrong_weights)
        causes = weight_causes + setting_causes

        if layer.pair.agrees:
            return causes
        if causes and self._agrees_with(layer, correct_weights, correct_settings):
            return _confirmed(causes)
        if correct_settings.keys() & BUILT_IN:
            # The layer was built with other modules. That cannot be undone, and it explains why
            # its weights differ.
            return setting_causes

        if original.weights is None:
            if self._num_failed_searches < _MAX_FAILED_SEARCHES:
                guessed = self._search(layer, correct_settings)
                if guessed:
                    return _confirmed(causes + guessed)
                self._num_failed_searches += 1
            missing = layer.missing_weights()
            if missing:
                return causes + [missing_tensor(index, name) for name in missing]

        detail = "undoing the known causes does not restore agreement"
        fix = "Compare the layer's parts with the source's, or convert again."
        return [*causes, Diagnosis(index, UNKNOWN, detail, fix)]

    def _explain_settings(self, layer: FailingLayer, correct: Settings) -> list[Diagnosis]:
        loaded = layer.runner.settings
        return [
            explain_setting(layer.runner.index, key, value, loaded[key], self._config)
            for key, value in correct.items()
        ]

    def _search(self, layer: FailingLayer, correct_settings: Settings) -> list[Diagnosis]:
        """Try each known fault in turn, and return the first whose undoing restores agreement."""
        loaded = layer.runner.settings
        if layer.pair.original.settings is None:
            first_bad_position = layer.pair.outputs["mixer"].own.first_position
            for guess in guess_settings(loaded, first_bad_position, layer.runner.head_dim):
                changes = differing_settings(guess, loaded)
                if changes and self._agrees_with(layer, {}, changes):
                    return self._explain_settings(layer, changes)
        for repair in possible_repairs(layer, limit_experts(layer.shapes)):
            if self._agrees_with(layer, repair.weights, correct_settings):
                return [repair.diagnosis(layer.runner.index)]
        return []

    def _agrees_with(self, layer: FailingLayer, weights: Weights, settings: Settings) -> bool:
        """Return whether the layer agrees with the original, given these weights and settings."""
        pair = layer.pair
        full_names = {layer.prefix + name for name in weights}
        by_full_name = LazyWeights(
            full_names, lambda name: weights[name.removeprefix(layer.prefix)]
        )
        try:
            with layer.runner.using(settings, by_full_name):
                output = layer.runner.run(pair.hidden, replay_ties(pair.expected.routing))
        except ModelRunError:
            # The setting does not fit this model, such as partial RoPE in a class without it.
            return False

        expected = pair.expected.by_role()
        actual = output.by_role()
        for role, comparison in pair.outputs.items():
            difference = Difference.of(expected[role], actual[role])
            before = comparison.own
            after = self._tolerances.measure(comparison.name, difference, isolated=True)
            if not after.passed:
                return False
            if not before.passed and after.relative > before.relative / _MIN_IMPROVEMENT:
                return False
        return True


def _confirmed(causes: list[Diagnosis]) -> list[Diagnosis]:
    return [replace(diagnosis, restores_agreement=True) for diagnosis in causes]
