"""The known ways in which a layer's tensors go wrong, each with the repair that undoes it."""

from collections.abc import Iterator, Mapping
from itertools import combinations, permutations
from typing import NamedTuple

import torch
from torch import Tensor

from olmo_hybrid.convert.families.family import NORM_GAIN
from olmo_hybrid.convert.parts.attention import TURNED_BY_ROPE
from olmo_hybrid.convert.weights.transforms import Permute
from olmo_hybrid.parity.checks.weights import transformed

Tensors = Mapping[str, Tensor]
"""By their names within the layer."""

DECAY = "A_log or dt_bias mishandled"
SWAPPED = "swapped tensors"
RENAMED = "renamed tensor"
_OFFSET = "norm offset"

_DECAY_MISTAKES = {
    "A_log": {"exp(A_log)": torch.log, "-exp(A_log)": lambda x: (-x).log(), "-A_log": torch.neg},
    "dt_bias": {"softplus(dt_bias)": lambda x: x.expm1().log(), "-dt_bias": torch.neg},
}


class Evidence(NamedTuple):
    """All by names within the layer."""

    loaded: Tensors
    roles: dict[str, str]
    """What each is in OLMo-core's terms, which are the same in every family."""
    strays: Tensors
    """Stored but not loaded."""
    missing: list[str]
    """Filled at random."""
    head_dim: int


class Repair(NamedTuple):
    cause: str
    detail: str
    fix: str
    tensors: Tensors

    @property
    def is_exact(self) -> bool:
        """Moving values about restores them exactly, where undoing arithmetic cannot."""
        return self.cause not in (DECAY, _OFFSET)


def repairs(evidence: Evidence, suspects: list[str]) -> Iterator[Repair]:
    loaded, roles, strays, missing, head_dim = evidence

    def having(*starts: str) -> list[str]:
        return [name for name in suspects if roles.get(name, "").startswith(starts)]

    yield from _renamings(loaded, strays, missing)
    for name in suspects:
        stored = strays.get(name, loaded[name])
        if stored.ndim == 2 and stored.T.shape == loaded[name].shape:
            yield Repair(
                "transposed tensor", f"{name} is transposed", "Transpose it.", {name: stored.T}
            )
        for mistake, undo in _DECAY_MISTAKES.get(roles.get(name, ""), {}).items():
            yield Repair(
                DECAY,
                f"{name} holds {mistake}",
                "Store the source's values as they are.",
                {name: undo(stored)},
            )
    convolutions = [name for name in loaded if roles.get(name, "").endswith("_conv1d.weight")]
    if len(convolutions) == 3 and set(convolutions) & set(suspects):
        yield from _convolution_orders(loaded, convolutions)
    if norms := having(NORM_GAIN, "q_norm.", "k_norm."):
        for shift, word in ((1, "low"), (-1, "high")):
            shifted = {name: loaded[name] + shift for name in norms}
            yield Repair(
                _OFFSET,
                f"the norm gains are too {word} by one",
                f"Add {shift} to them.",
                shifted,
            )
    if (turned := having(*TURNED_BY_ROPE)) and head_dim and head_dim % 2 == 0:
        halves = Permute.pairs_to_halves(head_dim, head_dim)
        for change in (halves, halves.inverse()):
            detail = "q and k pair their channels the other way from transformers' RoPE"
            permuted = {name: transformed(change, loaded[name]) for name in turned}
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


def _convolution_orders(loaded: Tensors, names: list[str]) -> Iterator[Repair]:
    sizes = [len(loaded[name]) for name in names]
    fused = torch.cat([loaded[name] for name in names])
    for order in list(permutations(range(3)))[1:]:
        letters = ", ".join("qkv"[part] for part in order)
        for pieces in (fused.split([sizes[part] for part in order]), fused.chunk(3)):
            if len(pieces) == 3:
                mended = torch.cat([pieces[order.index(part)] for part in range(3)]).split(sizes)
                yield Repair(
                    "misplaced convolution thirds",
                    f"the convolution's parts are in the order {letters}",
                    f"Store q, k and v in that order, with {', '.join(map(str, sizes))} channels.",
                    dict(zip(names, mended, strict=True)),
                )
