"""The kinds of mixer and MLP that a layer can have."""

from olmo_hybrid.convert.parts.attention import Attention
from olmo_hybrid.convert.parts.delta_net import DeltaNet, Kda
from olmo_hybrid.convert.parts.experts import Experts
from olmo_hybrid.convert.parts.fused_experts import FusedExperts
from olmo_hybrid.convert.parts.mlp import FusedMlp, Mlp
from olmo_hybrid.convert.parts.part import Mixer, Part
from olmo_hybrid.convert.settings.setting import Setting, declared_settings

PARTS: tuple[type[Part], ...] = (Attention, DeltaNet, Kda, Mlp, FusedMlp, Experts, FusedExperts)
ROLES = {part.kind: part.role for part in PARTS}


def setting_for_parity(parity_key: str) -> Setting | None:
    """Return the declaration of the setting that parity reports under this name, if any."""
    for part in PARTS:
        for declared in declared_settings(part).values():
            if declared.parity_key == parity_key:
                return declared
    return None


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
    "setting_for_parity",
]
