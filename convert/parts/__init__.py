"""The kinds of mixer and MLP, one in each file."""

from .attention import Attention
from .delta_net import DeltaNet
from .experts import Experts
from .fused_experts import FusedExperts
from .fused_mlp import FusedMlp
from .kda import Kda
from .mlp import Mlp
from .part import Mixer, Part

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
