"""Olmo 3: OLMo 2 with sliding windows, and a RoPE for each type of layer."""

from typing import ClassVar

from .. import values as v
from ..architecture import Architecture, Attention, Layer
from ..family import (
    Config,
    first_window,
    full_every,
    layer_types,
    rope_in_both_spellings,
    rope_parameters,
)
from ..hf_config import HfConfig
from ..rope import Rope
from .olmo2 import Olmo2

_LAYER_TYPES = {"full_attention", "sliding_attention"}


class Olmo3(Olmo2):
    model_type = "olmo3"
    class_name = "Olmo3ForCausalLM"
    defaults: ClassVar[Config] = Olmo2.defaults | {"rope_theta": 500_000.0, "sliding_window": 4096}

    def claims(self, arch: Architecture) -> bool:
        return super().claims(arch) and first_window(arch) is not None

    def notes(self, arch: Architecture) -> list[str]:
        full, sliding = _rope_by_type(arch)
        notes = super().notes(arch)
        if sliding != {"rope_type": "default", "rope_theta": full["rope_theta"]}:
            notes.append(
                "The sliding layers have their own RoPE settings. vLLM and mlx-lm give those "
                "layers the top-level rope_theta, unscaled. Use transformers."
            )
        elif full["rope_type"] != "default":
            notes.append(
                "transformers before 5.13 also scales RoPE on the sliding layers. Use a later one."
            )
        return notes

    def write(self, arch: Architecture) -> Config:
        windows = {
            "layer_types": layer_types(arch, windows=True),
            "sliding_window": first_window(arch),
        }
        return super().write(arch) | windows

    def write_rope(self, arch: Architecture) -> Config:
        # The top-level keys reach only full layers, and a flat `rope_parameters` is lost.
        full, sliding = _rope_by_type(arch)
        nested = {"full_attention": full, "sliding_attention": sliding}
        return rope_in_both_spellings(full) | {"rope_parameters": nested}

    def as_meant(self, stored: Config, rope_theta: str | None) -> tuple[Config, list[str]]:
        """Releases before 5.13 had one theta for all layers, and saved it flat or at the top."""
        stored, notes = super().as_meant(stored, rope_theta)
        config = self.view(stored)
        if config.get("rope_parameters", v.OBJECT, {}).keys() & _LAYER_TYPES:
            return stored, notes
        flat = config.flat_rope_parameters()
        full = {"rope_type": flat.get("type", "default")} | flat
        sliding = {"rope_type": "default", "rope_theta": full["rope_theta"]}
        nested = {"full_attention": full, "sliding_attention": sliding}
        meant = stored | {"rope_parameters": nested, "rope_scaling": None}
        if full["rope_theta"] != self.defaults["rope_theta"] or (
            full["rope_type"] != "default" and not stored.get("rope_scaling")
        ):
            notes.append(
                "The config has the older, single set of RoPE settings. It is read as Olmo 3 "
                "means it: that theta in every layer, and scaling in the full-attention ones. "
                "transformers 5.24 loses part of it, so parity with the original folder fails."
            )
        return meant, notes

    def read_layers(self, config: HfConfig, count: int) -> list[Layer]:
        types = config.layer_types(
            full_every(4, count, "sliding_attention"), "sliding_attention", "full_attention"
        )
        return self.windowed_layers(config, types)

    def read_rope(self, config: HfConfig, head_dim: int, sliding: bool) -> Rope | None:
        nested = HfConfig(config.get("rope_parameters", v.OBJECT, {}), {}, "rope_parameters.")
        if sliding:
            given = {"rope_theta": self.defaults["rope_theta"]} | nested.get(
                "sliding_attention", v.OBJECT, {}
            )
        else:
            given = {"rope_theta": config.get("rope_theta", v.THETA)}
            given |= nested.get("full_attention", v.OBJECT, {"rope_type": "default"})
            given |= config.get("rope_scaling", v.OBJECT, {})
        return config.rope(given, head_dim)


def _rope_by_type(arch: Architecture) -> tuple[Config, Config]:
    layers = arch.parts(Attention)
    sliding = [attention for attention in layers if attention.window]
    full = [attention for attention in layers if not attention.window]
    return rope_parameters(full or sliding), rope_parameters(sliding)
