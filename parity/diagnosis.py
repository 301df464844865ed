"""Find why a layer fails, by undoing known faults until it agrees with the original again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from .export_model import ExportModel, LayerCall
from .failures import ExportFailure
from .findings import UNKNOWN, Diagnosis
from .measure import Difference, Judge
from .original import OriginalLayer
from .report import Measure
from .setting_causes import explain_setting, guesses
from .settings import Settings, differing_settings, using
from .weight_causes import DECAY, RENAMED, SWAPPED, Repair, Tensors, repairs

_MAX_REPAIRS = 200
# After this many layers have defeated the blind search, later ones are not searched.
_MAX_BLIND_MISSES = 3
_CONVERT_AGAIN = "Convert the source again."


@dataclass
class Case:
    """One failing layer, and what the checks know about it."""

    call: LayerCall
    original: OriginalLayer
    measures: dict[str, Measure]
    """Isolated, by role."""
    loaded: Settings
    wrong_weights: list[str]
    expected: Callable[[str], Tensor]

    @property
    def prefix(self) -> str:
        return f"model.layers.{self.call.index}."

    @property
    def weights(self) -> Tensors:
        return {name.removeprefix(self.prefix): view for name, view in self.call.weights.items()}

    @property
    def head_dim(self) -> int:
        return getattr(self.call.mixer, "head_dim", 0)


class Doctor:
    def __init__(self, export: ExportModel, config: dict[str, Any], judge: Judge) -> None:
        self._export, self._config, self._judge = export, config, judge
        self._blind_misses = 0

    def diagnose(self, case: Case) -> list[Diagnosis]:
        """With the source at hand its differences are the suspects; with a trace, all are tried."""
        index = case.call.index
        settings = differing_settings(case.original.settings or {}, case.loaded)
        found, restored = self._explain_weights(case)
        found += self._explain_settings(case, settings)
        if all(measure.passed for measure in case.measures.values()):
            return found
        if found and self._agrees(case, restored, settings):
            return [replace(diagnosis, restores_agreement=True) for diagnosis in found]
        if case.original.weights is None and self._blind_misses < _MAX_BLIND_MISSES:
            if guessed := self._search(case, settings):
                return [
                    replace(diagnosis, restores_agreement=True) for diagnosis in found + guessed
                ]
            self._blind_misses += 1
        if case.original.weights is None and (missing := self._missing(case)):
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
            explain_setting(case.call.index, key, value, case.loaded[key], self._config)
            for key, value in settings.items()
        ]

    def _search(self, case: Case, known: Settings) -> list[Diagnosis]:
        if case.original.settings is None:
            for guess in guesses(case.loaded, case.measures["mixer"].first_position, case.head_dim):
                changes = differing_settings(guess, case.loaded)
                if changes and self._agrees(case, {}, changes):
                    return self._explain_settings(case, changes)
        for repair in self._repairs(case, list(case.weights)):
            if self._agrees(case, repair.tensors, known):
                return [Diagnosis(case.call.index, *repair[:3])]
        return []

    def _agrees(self, case: Case, tensors: Tensors, settings: Settings) -> bool:
        try:
            with _replaced(case.weights, tensors), using(case.call, settings):
                outputs = case.call.run(case.original.hidden)
        except ExportFailure:
            # The setting does not fit this model, as with partial RoPE where it has none.
            return False
        for role, name in case.original.names.items():
            difference = Difference.of(case.original.outputs[name], outputs[role])
            now, before = self._judge.measure(name, difference, isolated=True), case.measures[role]
            # Merely nudging a marginal failure under the line is no explanation.
            if not now.passed or (not before.passed and now.relative > before.relative / 3):
                return False
        return True

    def _missing(self, case: Case) -> list[str]:
        return [name for name in case.weights if case.prefix + name not in self._export.stored]

    def _repairs(self, case: Case, suspects: list[str]) -> Iterator[Repair]:
        weights = case.weights
        strays = {
            name.removeprefix(case.prefix): self._export.read_stored(name)
            for name, tensor in self._export.stored.items()
            if name.startswith(case.prefix)
            and tensor.shape
            and tensor.nbytes
            and (name not in case.call.weights or case.call.weights[name].shape != tensor.shape)
        }
        return islice(
            repairs(weights, suspects, strays, self._missing(case), case.head_dim), _MAX_REPAIRS
        )

    def _explain_weights(self, case: Case) -> tuple[list[Diagnosis], Tensors]:
        """A cause for each tensor that is not the source's, and the source's values for them."""
        index, weights = case.call.index, case.weights
        expected = {
            name.removeprefix(case.prefix): case.expected(name) for name in case.wrong_weights
        }
        fitting = {
            n: values
            for n, values in expected.items()
            if n in weights and weights[n].shape == values.shape
        }
        found = [
            Diagnosis(
                index,
                "wrong shape",
                f"the config gives {name} another shape than the source's, or none",
                _CONVERT_AGAIN,
            )
            for name in expected
            if name not in fitting
        ]
        left = dict(fitting)
        for repair in self._repairs(case, list(fitting)) if fitting else ():
            mended = repair.tensors.keys() & left.keys()
            same = torch.equal if repair.is_exact else _close
            if mended and all(
                same(v, fitting.get(n, weights[n])) for n, v in repair.tensors.items()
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
                return "rounded twice", detail, _CONVERT_AGAIN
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
            return "wrong shape", f"{name} is {shape}, not {list(expected.shape)}", _CONVERT_AGAIN
        if name.endswith(("A_log", "dt_bias")):
            return DECAY, f"{name} is not the source's", "Store the source's values as they are."
        if not actual.isfinite().all():
            return "damaged tensor", f"{name} holds NaN or infinite values", _CONVERT_AGAIN
        scale = float((actual * expected).sum() / expected.square().sum())
        if (actual - scale * expected).norm() <= abs(scale - 1) / 2 * expected.norm() and _close(
            actual, scale * expected
        ):
            return "scaled tensor", f"{name} is the source's times {scale:.3g}", _CONVERT_AGAIN
        count = int((actual != expected).sum())
        return (
            UNKNOWN,
            f"{name} differs from the source's in {count:,} of {actual.numel():,} values",
            _CONVERT_AGAIN,
        )


def _not_stored(name: str) -> tuple[str, str, str]:
    return "missing tensor", f"{name} is not stored", _CONVERT_AGAIN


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


@contextmanager
def _replaced(weights: Tensors, values: Tensors) -> Iterator[None]:
    # Copied first, since a repair's values may be views of the weights that it replaces.
    spare = {name: new.clone() for name, new in values.items()}

    def exchange() -> None:
        for name, held in spare.items():
            spare[name] = weights[name].clone()
            weights[name].copy_(held)

    exchange()
    try:
        yield
    finally:
        exchange()
