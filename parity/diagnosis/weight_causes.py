"""Explain weights that are known to differ from the source's."""

import torch
from torch import Tensor

from olmo_hybrid.parity.diagnosis.failing_layer import FailingLayer, limit_experts
from olmo_hybrid.parity.diagnosis.repairs import (
    DECAY,
    RENAMED,
    STORE_UNCHANGED,
    SWAPPED,
    Repair,
    possible_repairs,
)
from olmo_hybrid.parity.results import CONVERT_AGAIN, UNKNOWN, Diagnosis
from olmo_hybrid.parity.runners.base import Weights
from olmo_hybrid.parity.runners.weights import LazyWeights

_MAX_UNEXPLAINED_LISTED = 3


def explain_wrong_weights(
    layer: FailingLayer, wrong_weights: list[str]
) -> tuple[list[Diagnosis], Weights]:
    """Return the causes of a layer's wrong weights, and the source's values for those weights.

    Args:
        layer: The failing layer.
        wrong_weights: The full names of the weights that differ from the source's.
    """
    index = layer.runner.index
    names = [name.removeprefix(layer.prefix) for name in wrong_weights]
    source_shapes = layer.export.weights.fusion.shapes
    same_shape = [n for n in names if layer.shapes.get(n) == source_shapes[layer.prefix + n]]
    correct_weights = LazyWeights(dict.fromkeys(same_shape), layer.source_weight)

    diagnoses = []
    for name in limit_experts(names):
        if name not in correct_weights:
            detail = f"the config gives {name} another shape than the source's, or none"
            diagnoses.append(Diagnosis(index, "wrong shape", detail, CONVERT_AGAIN))

    unexplained = {name: correct_weights[name] for name in limit_experts(same_shape)}
    if unexplained:
        for repair in possible_repairs(layer, list(unexplained)):
            repaired = repair.weights.keys() & unexplained.keys()
            if repaired and _gives_source_weights(repair, layer, correct_weights):
                diagnoses.append(repair.diagnosis(index))
                for name in repaired:
                    del unexplained[name]

    others = [_explain_tensor(layer, name, values) for name, values in unexplained.items()]
    if sum(diagnosis.cause == UNKNOWN for diagnosis in others) > _MAX_UNEXPLAINED_LISTED:
        detail = "many tensors differ from the source's in no known way"
        others = [Diagnosis(index, UNKNOWN, detail, "Check that the export is of this same step.")]
    return diagnoses + list(dict.fromkeys(others)), correct_weights


def missing_tensor(layer: int, name: str) -> Diagnosis:
    """Return the diagnosis for a weight that the export does not store."""
    return Diagnosis(layer, "missing tensor", f"{name} is not stored", CONVERT_AGAIN)


def _gives_source_weights(repair: Repair, layer: FailingLayer, correct_weights: Weights) -> bool:
    are_same = torch.equal if repair.is_exact else _are_close
    for name, values in repair.weights.items():
        # A repair may also touch a weight that was correct, and must then leave it as it is.
        correct = correct_weights[name] if name in correct_weights else layer.weights[name]
        if not are_same(values, correct):
            return False
    return True


def _explain_tensor(layer: FailingLayer, name: str, expected: Tensor) -> Diagnosis:
    """Return the diagnosis for a weight that no repair within the layer restores."""
    index = layer.runner.index
    actual = layer.weights[name]
    stored = layer.export.weights.stored.get(layer.prefix + name)

    for dtype in ("bfloat16", "float16"):
        if torch.equal(actual, expected.to(getattr(torch, dtype)).float()):
            detail = f"tensors were rounded to {dtype} before they were stored"
            return Diagnosis(index, "rounded twice", detail, CONVERT_AGAIN)

    other_name = _find_elsewhere(layer, name, expected)
    if other_name is not None:
        cause = RENAMED if stored is None else SWAPPED
        detail = f"the source's {name} is stored as {other_name}"
        return Diagnosis(index, cause, detail, "Move it back.")

    if stored is None:
        return missing_tensor(index, name)
    if stored.shape != expected.shape:
        detail = f"{name} is {list(stored.shape)}, not {list(expected.shape)}"
        return Diagnosis(index, "wrong shape", detail, CONVERT_AGAIN)
    if name.endswith(("A_log", "dt_bias")):
        return Diagnosis(index, DECAY, f"{name} is not the source's", STORE_UNCHANGED)
    if not actual.isfinite().all():
        detail = f"{name} holds NaN or infinite values"
        return Diagnosis(index, "damaged tensor", detail, CONVERT_AGAIN)

    # The least-squares scale counts only if it explains most of the difference.
    scale = float((actual * expected).sum() / expected.square().sum())
    residual = (actual - scale * expected).norm()
    if residual <= abs(scale - 1) / 2 * expected.norm() and _are_close(actual, scale * expected):
        detail = f"{name} is the source's times {scale:.3g}"
        return Diagnosis(index, "scaled tensor", detail, CONVERT_AGAIN)

    count = int((actual != expected).sum())
    detail = f"{name} differs from the source's in {count:,} of {actual.numel():,} values"
    return Diagnosis(index, UNKNOWN, detail, CONVERT_AGAIN)


def _find_elsewhere(layer: FailingLayer, name: str, expected: Tensor) -> str | None:
    """Return the full name of another stored tensor that has the values that `name` should have."""
    export = layer.export
    for other_name, tensor in export.weights.stored.items():
        if tensor.shape != expected.shape or other_name == layer.prefix + name:
            continue
        # The first row rules out most tensors, without reading them whole.
        first_row_agrees = torch.equal(export.weights.read_stored(other_name, 0, 1), expected[:1])
        if first_row_agrees and torch.equal(export.weights.read_stored(other_name), expected):
            return other_name
    return None


def _are_close(values: Tensor, expected: Tensor) -> bool:
    """Return whether two tensors are equal, apart from a rounding to bfloat16."""

    def within_rounding(actual: Tensor, correct: Tensor) -> bool:
        typical_size = float(correct.nan_to_num(0, 0, 0).abs().mean())
        return torch.allclose(actual, correct, rtol=2**-6, atol=typical_size / 64)

    # The first row rules out most guesses quickly.
    return within_rounding(values[:1], expected[:1]) and within_rounding(values, expected)
