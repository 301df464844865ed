"""Find why a layer fails, by undoing known faults until it agrees with the original again."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor

from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.parity.checks.outputs import Difference, Tolerances
from olmo_hybrid.parity.checks.routing import breaking_ties
from olmo_hybrid.parity.checks.settings import Settings, differing_settings
from olmo_hybrid.parity.checks.weights import expected_weight
from olmo_hybrid.parity.comparison import Pair
from olmo_hybrid.parity.diagnosis.inside import Examiner
from olmo_hybrid.parity.diagnosis.setting_causes import explain_setting, guess_settings
from olmo_hybrid.parity.diagnosis.weight_causes import (
    DECAY,
    RENAMED,
    SWAPPED,
    Evidence,
    Repair,
    Tensors,
    repairs,
)
from olmo_hybrid.parity.failures import ModelRunError
from olmo_hybrid.parity.findings import CONVERT_AGAIN, OTHER_WEIGHTS, UNKNOWN, Diagnosis, Outcome
from olmo_hybrid.parity.runners.lazy import LazyWeights
from olmo_hybrid.parity.runners.transformers.layer import TransformersLayer
from olmo_hybrid.parity.runners.transformers.overrides import BUILT_IN
from olmo_hybrid.parity.runners.transformers.runner import TransformersRunner

_MAX_REPAIRS = 200
# After this many layers have defeated the blind search, later ones are not searched.
_MAX_BLIND_MISSES = 3
_EXPERTS_EXAMINED = 4
_EXPERT = re.compile(r"\.experts\.\d+\.")


@dataclass
class Case:
    """One failing layer, and what the checks know about it."""

    pair: Pair
    mappings: list[WeightMapping]
    wrong_weights: list[str]

    @property
    def layer(self) -> TransformersLayer:
        return cast(TransformersLayer, self.pair.other)

    @property
    def prefix(self) -> str:
        return self.layer.prefix

    @property
    def weights(self) -> Tensors:
        return LazyWeights(self.shapes, lambda name: self.layer.weights[self.prefix + name])

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name.removeprefix(self.prefix): shape for name, shape in self.layer.shapes.items()}

    def examples(self, names: Collection[str]) -> list[str]:
        """Those that are not an expert's, and those of the first few experts among them."""
        experts = {name: name.rsplit(".", 2)[0] for name in names if _EXPERT.search(name)}
        first = list(dict.fromkeys(experts.values()))[:_EXPERTS_EXAMINED]
        return [name for name in names if name not in experts or experts[name] in first]

    def expected(self, name: str) -> Tensor:
        return expected_weight(self.mappings, name, self.pair.original.weights or {})


class Diagnoser(Examiner):
    def __init__(
        self, export: TransformersRunner, config: dict[str, Any], judge: Tolerances
    ) -> None:
        super().__init__(judge)
        self._export, self._config, self._blind_misses = export, config, 0
        self._unexplained_layers = self._wrong_matrices = 0

    def diagnose(
        self, pair: Pair, mappings: list[WeightMapping], wrong_weights: list[str]
    ) -> Iterator[Outcome]:
        yield from super().diagnose(pair, mappings, wrong_weights)
        found = self._causes(Case(pair, mappings, wrong_weights))
        self._unexplained_layers += any(diagnosis.cause == UNKNOWN for diagnosis in found)
        self._wrong_matrices += sum(map(self._is_matrix, wrong_weights))
        yield from found

    def other_weights(self) -> Iterator[Diagnosis]:
        """Another step of the run differs nearly everywhere, and in no known way."""
        matrices = sum(self._is_matrix(n) for n in self._export.fusion.shapes if ".layers." in n)
        if (
            2 * self._wrong_matrices > matrices
            and 2 * self._unexplained_layers > self._export.depth
        ):
            detail = f"{self._wrong_matrices} of the layers' {matrices} matrices differ"
            fix = "Check that SOURCE is the step that the export was made from."
            yield Diagnosis(None, OTHER_WEIGHTS, detail, fix)

    def _is_matrix(self, name: str) -> bool:
        return len(self._export.fusion.shapes[name]) > 1

    def _causes(self, case: Case) -> list[Diagnosis]:
        """With the source at hand its differences are the suspects; with a trace, all are tried."""
        index = case.layer.index
        settings = differing_settings(case.pair.original.settings or {}, case.layer.settings)
        found, restored = self._explain_weights(case)
        found += self._explain_settings(case, settings)
        if case.pair.agrees:
            return found
        if found and self._agrees(case, restored, settings):
            return [replace(diagnosis, restores_agreement=True) for diagnosis in found]
        if settings.keys() & BUILT_IN:
            # The layer was built otherwise, which cannot be undone, and explains its other weights.
            return self._explain_settings(case, settings)
        if case.pair.original.weights is None and self._blind_misses < _MAX_BLIND_MISSES:
            if guessed := self._search(case, settings):
                return [
                    replace(diagnosis, restores_agreement=True) for diagnosis in found + guessed
                ]
            self._blind_misses += 1
        if case.pair.original.weights is None and (missing := self._missing(case)):
            return found + [Diagnosis(index, *_not_stored(name)) for name in missing]
        detail = "undoing the known causes does not restore agreement"
        return [
            *found,
            Diagnosis(
                index,
                UNKNOWN,
                detail,
                "Compare the layer's parts with the source's, or convert again.",
            ),
        ]

    def _explain_settings(self, case: Case, settings: Settings) -> list[Diagnosis]:
        return [
            explain_setting(case.layer.index, key, value, case.layer.settings[key], self._config)
            for key, value in settings.items()
        ]

    def _search(self, case: Case, known: Settings) -> list[Diagnosis]:
        if case.pair.original.settings is None:
            for guess in guess_settings(
                case.layer.settings,
                case.pair.points["mixer"].own.first_position,
                case.layer.head_dim,
            ):
                changes = differing_settings(guess, case.layer.settings)
                if changes and self._agrees(case, {}, changes):
                    return self._explain_settings(case, changes)
        for repair in self._repairs(case, case.examples(case.shapes)):
            if self._agrees(case, repair.tensors, known):
                return [Diagnosis(case.layer.index, *repair[:3])]
        return []

    def _agrees(self, case: Case, tensors: Tensors, settings: Settings) -> bool:
        pair, prefix = case.pair, case.prefix
        named = LazyWeights(
            {prefix + n for n in tensors}, lambda name: tensors[name.removeprefix(prefix)]
        )
        try:
            with case.layer.using(settings, named):
                outputs = case.layer.run(pair.hidden, breaking_ties(pair.expected.routing)).values
        except ModelRunError:
            # The setting does not fit this model, as with partial RoPE where it has none.
            return False
        for role, point in pair.points.items():
            difference = Difference.of(pair.expected.values[role], outputs[role])
            now, before = self._judge.measure(point.name, difference, isolated=True), point.own
            # Merely nudging a marginal failure under the line is no explanation.
            if not now.passed or (not before.passed and now.relative > before.relative / 3):
                return False
        return True

    def _missing(self, case: Case) -> list[str]:
        return [name for name in case.weights if case.prefix + name not in self._export.stored]

    def _repairs(self, case: Case, suspects: list[str]) -> Iterator[Repair]:
        weights, unloaded = (
            case.weights,
            [
                name.removeprefix(case.prefix)
                for name, tensor in self._export.stored.items()
                if name.startswith(case.prefix)
                and tensor.shape
                and tensor.nbytes
                and case.layer.shapes.get(name) != tensor.shape
            ],
        )
        strays = {
            name: self._export.read_stored(case.prefix + name) for name in case.examples(unloaded)
        }
        roles = {
            mapping.target.name.removeprefix(case.prefix): mapping.role for mapping in case.mappings
        }
        evidence = Evidence(weights, roles, strays, self._missing(case), case.layer.head_dim)
        return islice(repairs(evidence, suspects), _MAX_REPAIRS)

    def _explain_weights(self, case: Case) -> tuple[list[Diagnosis], Tensors]:
        """A cause for each tensor that is not the source's, and the source's values for them."""
        index, weights = case.layer.index, case.weights
        wrong = [name.removeprefix(case.prefix) for name in case.wrong_weights]
        shapes = self._export.fusion.shapes
        fit = dict.fromkeys(n for n in wrong if case.shapes.get(n) == shapes[case.prefix + n])
        fitting = LazyWeights(fit, lambda name: case.expected(case.prefix + name))
        found = [
            Diagnosis(
                index,
                "wrong shape",
                f"the config gives {name} another shape than the source's, or none",
                CONVERT_AGAIN,
            )
            for name in case.examples(wrong)
            if name not in fit
        ]
        left = {name: fitting[name] for name in case.examples(fit)}
        for repair in self._repairs(case, list(left)) if left else ():
            mended = repair.tensors.keys() & left.keys()
            same = torch.equal if repair.is_exact else _close
            if mended and all(
                same(v, (fitting if n in fit else weights)[n]) for n, v in repair.tensors.items()
            ):
                found.append(Diagnosis(index, *repair[:3]))
                left = {name: values for name, values in left.items() if name not in mended}
        described = [self._describe(case, name, values) for name, values in left.items()]
        if sum(cause == UNKNOWN for cause, _, _ in described) > 3:
            detail = "many tensors differ from the source's in no known way"
            described = [(UNKNOWN, detail, "Check that the export was made from this very step.")]
        return found + [Diagnosis(index, *words) for words in dict.fromkeys(described)], fitting

    def _describe(self, case: Case, name: str, expected: Tensor) -> tuple[str, str, str]:
        """The cause, detail and fix for a tensor that no repair within the layer restores."""
        stored, actual = self._export.stored, case.weights[name]
        for dtype in (torch.bfloat16, torch.float16):
            if torch.equal(actual, expected.to(dtype).float()):
                detail = (
                    f"tensors were rounded to {str(dtype).removeprefix('torch.')} before they "
                    "were stored"
                )
                return "rounded twice", detail, CONVERT_AGAIN
        for other, tensor in stored.items():
            if (
                tensor.shape == expected.shape
                and other != case.prefix + name
                and torch.equal(self._export.read_stored(other, 0, 1), expected[:1])
                and torch.equal(self._export.read_stored(other), expected)
            ):
                cause = SWAPPED if case.prefix + name in stored else RENAMED
                return cause, f"the source's {name} is stored as {other}", "Move it back."
        if case.prefix + name not in stored:
            return _not_stored(name)
        if stored[case.prefix + name].shape != expected.shape:
            shape = list(stored[case.prefix + name].shape)
            return "wrong shape", f"{name} is {shape}, not {list(expected.shape)}", CONVERT_AGAIN
        if name.endswith(("A_log", "dt_bias")):
            return DECAY, f"{name} is not the source's", "Store the source's values as they are."
        if not actual.isfinite().all():
            return "damaged tensor", f"{name} holds NaN or infinite values", CONVERT_AGAIN
        scale = float((actual * expected).sum() / expected.square().sum())
        if (actual - scale * expected).norm() <= abs(scale - 1) / 2 * expected.norm() and _close(
            actual, scale * expected
        ):
            return "scaled tensor", f"{name} is the source's times {scale:.3g}", CONVERT_AGAIN
        count = int((actual != expected).sum())
        return (
            UNKNOWN,
            f"{name} differs from the source's in {count:,} of {actual.numel():,} values",
            CONVERT_AGAIN,
        )


def _not_stored(name: str) -> tuple[str, str, str]:
    return "missing tensor", f"{name} is not stored", CONVERT_AGAIN


def _close(values: Tensor, expected: Tensor) -> bool:
    """Equal but for a rounding to bfloat16 along the way."""
    return all(
        torch.allclose(
            values[:rows],
            expected[:rows],
            rtol=2**-6,
            atol=float(expected[:rows].nan_to_num(0, 0, 0).abs().mean()) / 64,
        )
        for rows in (1, None)
    )
