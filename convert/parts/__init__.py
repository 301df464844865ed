"""The kinds of mixer and MLP, one in each file."""

from olmo_hybrid.convert.parts.attention import Attention
from olmo_hybrid.convert.parts.delta_net import DeltaNet
from olmo_hybrid.convert.parts.experts import Experts
from olmo_hybrid.convert.parts.fused_experts import FusedExperts
from olmo_hybrid.convert.parts.fused_mlp import FusedMlp
from olmo_hybrid.convert.parts.kda import Kda
from olmo_hybrid.convert.parts.mlp import Mlp
from olmo_hybrid.convert.parts.part import Mixer, Part

PARTS: tuple[type[Part], ...] = (Attention, DeltaNet, Kda, Mlp, FusedMlp, Experts, FusedExperts)
ROLES = {part.kind: "mixer" if issubclass(part, Mixer) else "mlp" for part in PARTS}

__all__ = [
    "PARTS",
    "ROLES",
    "Attention",
    "DeltaNet",
    "Experts",
    "FusedExperts",
    "FusedMlp",
    "Kda",
    "Mixer",
    "Mlp",
    "Part",
]
