"""The kinds of mixer and MLP, one in each file."""

from .attention import Attention
from .delta_net import DeltaNet
from .experts import Experts
from .mlp import Mlp
from .part import Mixer, Part

PARTS: tuple[type[Part], ...] = (Attention, DeltaNet, Mlp, Experts)
ROLES = {part.kind: "mixer" if issubclass(part, Mixer) else "mlp" for part in PARTS}

__all__ = ["PARTS", "ROLES", "Attention", "DeltaNet", "Experts", "Mixer", "Mlp", "Part"]
