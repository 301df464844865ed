"""The known ways in which a layer's tensors go wrong, each with the repair that undoes it."""

from collections.abc import Iterator
from itertools import combinations, permutations
from typing import NamedTuple

import torch
from torch import Tensor

from olmo_hybrid.convert.links import Change

from .weights import changed

Tensors = dict[str, Tensor]
"""By their names within the layer."""

DECAY = "A_log or dt_bias mishandled"
SWAPPED = "swapped tensors"
RENAMED = "renamed tensor"
_OFFSET = "norm offset"

_CONVOLUTIONS = [f"linear_attn.{letter}_conv1d.weight" for letter in "qkv"]
_DECAY_MISTAKES = {
    "linear_attn.A_log": {
        "exp(A_log)": torch.log,
        "-exp(A_log)": lambda x: (-x).log(),
        "-A_log": torch.neg,
    },
    "linear_attn.dt_bias": {"softplus(dt_bias)": lambda x: x.expm1().log(), "-dt_bias": torch.neg},
}


class Repair(NamedTuple):
    cause: str
    detail: str
    fix: str
    tensors: Tensors

    @property
    def is_exact(self) -> bool:
        """Moving values about restores them exactly, where undoing arithmetic cannot."""
        return self.cause not in (DECAY, _OFFSET)


def repairs(
    loaded: Tensors, suspects: list[str], strays: Tensors, missing: list[str], head_dim: int
) -> Iterator[Repair]:
    """`strays` were stored but not loaded, and `missing` were filled at random."""
    yield from _renamings(loaded, strays, missing)
    for name in suspects:
        stored = strays.get(name, loaded[name])
        if stored.ndim == 2 and stored.T.shape == loaded[name].shape:
            yield Repair(
                "transposed tensor", f"{name} is transposed", "Transpose it.", {name: stored.T}
            )
        for mistake, undo in _DECAY_MISTAKES.get(name, {}).items():
            yield Repair(
                DECAY,
                f"{name} holds {mistake}",
                "Store the source's values as they are.",
                {name: undo(stored)},
            )
    if set(_CONVOLUTIONS) & set(suspects):
        yield from _convolution_orders(loaded)
    if norms := [
        name for name in suspects if "norm" in name and not name.startswith("linear_attn.")
    ]:
        for shift, word in ((1, "low"), (-1, "high")):
            shifted = {name: loaded[name] + shift for name in norms}
            yield Repair(
                _OFFSET,
                f"the norm gains are too {word} by one",
                f"Add {shift} to them.",
                shifted,
            )
    turned = [name for name in suspects if name.startswith(("self_attn.q_", "self_attn.k_"))]
    if turned and head_dim % 2 == 0:
        halves = Change(order=(*range(0, head_dim, 2), *range(1, head_dim, 2)))
        for change in (halves, halves.inverse()):
            detail = "q and k pair their channels the other way from transformers' RoPE"
            permuted = {name: changed(change, loaded[name]) for name in turned}
            yield Repair("RoPE pairing", detail, "Permute their rows within each head.", permuted)
    for first, second in combinations(suspects, 2):
        if loaded[first].shape == loaded[second].shape:
            swapped = {first: loaded[second], second: loaded[first]}
            yield Repair(SWAPPED, f"{first} and {second} are swapped", "Swap them back.", swapped)


def _renamings(loaded: Tensors, strays: Tensors, missing: list[str]) -> Iterator[Repair]:
    fits = {
        name: [
            stray
            for stray in strays
            if stray not in loaded and strays[stray].shape == loaded[name].shape
        ]
        for name in missing
    }
    # All at once first: with only outputs to judge by, mending one of several shows nothing.
    together = {name: found[0] for name, found in fits.items() if found}
    singly = [{name: stray} for name, found in fits.items() for stray in found]
    for renames in ([together] if len(together) > 1 else []) + singly:
        detail = " and ".join(f"{name} is stored as {stray}" for name, stray in renames.items())
        fix = "Rename to " + " and ".join(renames) + ", or convert again."
        if renames.get("linear_attn.o_proj.weight") == "linear_attn.out_proj.weight":
            detail += ", as ai2-olmo-core 3.0.0's converter writes it"
        yield Repair(RENAMED, detail, fix, {name: strays[stray] for name, stray in renames.items()})


def _convolution_orders(loaded: Tensors) -> Iterator[Repair]:
    sizes = [len(loaded[name]) for name in _CONVOLUTIONS]
    fused = torch.cat([loaded[name] for name in _CONVOLUTIONS])
    for order in list(permutations(range(3)))[1:]:
        letters = ", ".join("qkv"[part] for part in order)
        for pieces in (fused.split([sizes[part] for part in order]), fused.chunk(3)):
            if len(pieces) == 3:
                mended = torch.cat([pieces[order.index(part)] for part in range(3)]).split(sizes)
                yield Repair(
                    "misplaced convolution thirds",
                    f"the convolution's parts are in the order {letters}",
                    f"Store q, k and v in that order, with {', '.join(map(str, sizes))} channels.",
                    dict(zip(_CONVOLUTIONS, mended, strict=True)),
                )
