"""The known ways in which a layer's tensors go wrong, each with the repair that undoes it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, combinations, islice, permutations

import torch
from torch import Tensor

from olmo_hybrid.convert.families.family import NORM_WEIGHT
from olmo_hybrid.convert.parts.attention import ROTATED_WEIGHTS
from olmo_hybrid.convert.weights.transforms import Permute
from olmo_hybrid.parity.diagnosis.failing_layer import FailingLayer
from olmo_hybrid.parity.results import Diagnosis
from olmo_hybrid.parity.runners.base import Weights
from olmo_hybrid.parity.runners.weights import transformed

DECAY = "A_log or dt_bias mishandled"
SWAPPED = "swapped tensors"
RENAMED = "renamed tensor"
STORE_UNCHANGED = "Store the source's values as they are."
_NORM_OFFSET = "norm offset"

_MAX_REPAIRS = 200
# For each weight, what a converter may have stored instead, and the function that undoes that.
_DECAY_MISTAKES = {
    "A_log": {"exp(A_log)": torch.log, "-exp(A_log)": lambda x: (-x).log(), "-A_log": torch.neg},
    "dt_bias": {"softplus(dt_bias)": lambda x: x.expm1().log(), "-dt_bias": torch.neg},
}


@dataclass(frozen=True)
class Repair:
    """A guess at what went wrong, with the weights that the layer would have without it."""

    cause: str
    detail: str
    fix: str
    weights: Weights

    @property
    def is_exact(self) -> bool:
        """Whether it only moves values. Undoing arithmetic cannot restore them exactly."""
        return self.cause not in (DECAY, _NORM_OFFSET)

    def diagnosis(self, layer: int) -> Diagnosis:
        return Diagnosis(layer, self.cause, self.detail, self.fix)


def possible_repairs(layer: FailingLayer, suspects: list[str]) -> Iterator[Repair]:
    """Yield the repairs that are worth trying. Each is computed only when it is asked for.

    Args:
        layer: The failing layer.
        suspects: The names of the weights that may be wrong.
    """
    unloaded = layer.read_unloaded_tensors()
    repairs = chain(
        _undo_renaming(layer, unloaded),
        _undo_change_to_one_tensor(layer, suspects, unloaded),
        _undo_convolution_order(layer, suspects),
        _undo_norm_offset(layer, suspects),
        _undo_rope_pairing(layer, suspects),
        _undo_swap(layer, suspects),
    )
    return islice(repairs, _MAX_REPAIRS)


def _undo_renaming(layer: FailingLayer, unloaded: dict[str, Tensor]) -> Iterator[Repair]:
    """LayerPair each missing weight with a stored tensor that has its shape and an unknown name."""
    single_renames = []
    all_renames: dict[str, str] = {}
    for name in layer.missing_weights():
        for stored_name, tensor in unloaded.items():
            if stored_name not in layer.shapes and tensor.shape == layer.shapes[name]:
                single_renames.append({name: stored_name})
                all_renames.setdefault(name, stored_name)

    # Try them all at once first. Fixing one of several faults does not make the outputs agree.
    attempts = [all_renames, *single_renames] if len(all_renames) > 1 else single_renames
    for renames in attempts:
        detail = " and ".join(f"{name} is stored as {stored}" for name, stored in renames.items())
        if renames.get("linear_attn.o_proj.weight") == "linear_attn.out_proj.weight":
            detail += ", as ai2-olmo-core 3.0.0's converter writes it"
        fix = f"Rename to {' and '.join(renames)}, or convert again."
        weights = {name: unloaded[stored] for name, stored in renames.items()}
        yield Repair(RENAMED, detail, fix, weights)


def _undo_change_to_one_tensor(
    layer: FailingLayer, suspects: list[str], unloaded: dict[str, Tensor]
) -> Iterator[Repair]:
    for name in suspects:
        stored = unloaded[name] if name in unloaded else layer.weights[name]
        if stored.ndim == 2 and stored.T.shape == layer.shapes[name]:
            detail = f"{name} is transposed"
            yield Repair("transposed tensor", detail, "Transpose it.", {name: stored.T})
        for mistake, undo in _DECAY_MISTAKES.get(layer.roles.get(name, ""), {}).items():
            yield Repair(DECAY, f"{name} holds {mistake}", STORE_UNCHANGED, {name: undo(stored)})


def _undo_convolution_order(layer: FailingLayer, suspects: list[str]) -> Iterator[Repair]:
    """Try every other order of the q, k and v parts of a fused convolution."""
    names = [name for name in layer.shapes if layer.roles.get(name, "").endswith("_conv1d.weight")]
    if len(names) != 3 or set(names).isdisjoint(suspects):
        return
    sizes = [layer.shapes[name][0] for name in names]
    fused = torch.cat([layer.weights[name] for name in names])
    fix = f"Store q, k and v in that order, with {', '.join(map(str, sizes))} channels."
    for order in permutations(range(3)):
        if order == (0, 1, 2):
            continue
        detail = f"the convolution's parts are in the order {', '.join('qkv'[i] for i in order)}"
        # The faulty converter cut it either at the parts' true sizes or in equal thirds.
        for pieces in (fused.split([sizes[part] for part in order]), fused.chunk(3)):
            if len(pieces) == 3:
                reordered = torch.cat([pieces[order.index(part)] for part in range(3)])
                weights = dict(zip(names, reordered.split(sizes), strict=True))
                yield Repair("misplaced convolution thirds", detail, fix, weights)


def _undo_norm_offset(layer: FailingLayer, suspects: list[str]) -> Iterator[Repair]:
    """Some families store a norm's weight minus one."""
    norms = _with_roles(layer, suspects, (NORM_WEIGHT, "q_norm.", "k_norm."))
    if not norms:
        return
    for shift, direction in ((1, "low"), (-1, "high")):
        weights = {name: layer.weights[name] + shift for name in norms}
        detail = f"the norm weights are too {direction} by one"
        yield Repair(_NORM_OFFSET, detail, f"Add {shift} to them.", weights)


def _undo_rope_pairing(layer: FailingLayer, suspects: list[str]) -> Iterator[Repair]:
    """RoPE pairs either neighboring channels, or the two halves of a head."""
    names = _with_roles(layer, suspects, tuple(ROTATED_WEIGHTS))
    head_dim = layer.runner.head_dim
    if not names or head_dim == 0 or head_dim % 2 != 0:
        return
    to_halves = Permute.pairs_to_halves(head_dim, head_dim)
    detail = "q and k pair their channels the other way from transformers' RoPE"
    for permutation in (to_halves, to_halves.inverse()):
        weights = {name: transformed(permutation, layer.weights[name]) for name in names}
        yield Repair("RoPE pairing", detail, "Permute their rows within each head.", weights)


def _undo_swap(layer: FailingLayer, suspects: list[str]) -> Iterator[Repair]:
    for first, second in combinations(suspects, 2):
        if layer.shapes[first] == layer.shapes[second]:
            weights = {first: layer.weights[second], second: layer.weights[first]}
            yield Repair(SWAPPED, f"{first} and {second} are swapped", "Swap them back.", weights)


def _with_roles(layer: FailingLayer, names: list[str], prefixes: tuple[str, ...]) -> list[str]:
    return [name for name in names if layer.roles.get(name, "").startswith(prefixes)]
