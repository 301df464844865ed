"""Olmo 3: OLMo 2 with sliding windows, and a RoPE for each type of layer."""

from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture
from olmo_hybrid.convert.families import keys, rope_keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import Config, HfConfig
from olmo_hybrid.convert.families.keys import MLP_KEYS
from olmo_hybrid.convert.families.modules import MLP, POST_NORMS, WeightTable, attention
from olmo_hybrid.convert.families.olmo2 import Olmo2
from olmo_hybrid.convert.families.registry import register
from olmo_hybrid.convert.parts import Attention, Mlp
from olmo_hybrid.convert.parts.attention import OVER_ALL_HEADS
from olmo_hybrid.convert.parts.part import FULL, SLIDING
from olmo_hybrid.convert.settings import values


@register
class Olmo3(Family):
    model_type = "olmo3"
    class_name = "Olmo3ForCausalLM"
    defaults: ClassVar[Config] = Olmo2.defaults | {"rope_theta": 500_000.0, "sliding_window": 4096}
    weights = WeightTable(
        modules={Attention.kind: attention(windows=True), Mlp.kind: MLP},
        norms={"post": POST_NORMS},
    )

    def write(self, arch: Architecture) -> Config:
        return {
            **keys.write_model(self, arch),
            **rope_keys.write_rope_by_type(arch),
            **MLP_KEYS.write(arch.parts(Mlp)[0]),
            "layer_types": keys.layer_types(arch),
            "sliding_window": keys.first_window(arch),
        }

    def read(self, stored: Config) -> Architecture:
        config = HfConfig(stored, self.defaults)
        default_types = keys.full_attention_every(4, config.num_layers, SLIDING)
        read_rope = rope_keys.rope_reader_by_type(self.defaults["rope_theta"])
        mlp = MLP_KEYS.read(config)
        layers = []
        for layer_type in config.layer_types(default_types, SLIDING, FULL):
            mixer = keys.read_attention(config, OVER_ALL_HEADS, layer_type, read_rope)
            layers.append(keys.make_layer(config, "post", mixer, mlp))
        return keys.read_model(config, layers)

    def unmet_requirements(self, arch: Architecture) -> list[str]:
        if keys.first_window(arch) is None:
            return ["no layer has a sliding window, which makes it an olmo2"]
        return []

    def resolve_config(self, stored: Config, rope_theta: str | None) -> tuple[Config, list[str]]:
        """Expand the one set of RoPE settings that transformers saved before version 5.13."""
        stored, notes = super().resolve_config(stored, rope_theta)
        config = HfConfig(stored, self.defaults)
        parameters = config.get("rope_parameters", values.OBJECT, {})
        if FULL in parameters or SLIDING in parameters:
            return stored, notes
        flat = rope_keys.flat_rope_parameters(config)
        full = {"rope_type": flat.get("type", "default")} | flat
        sliding = {"rope_type": "default", "rope_theta": full["rope_theta"]}
        loses_theta = full["rope_theta"] != self.defaults["rope_theta"]
        loses_scaling = full["rope_type"] != "default" and not stored.get("rope_scaling")
        if loses_theta or loses_scaling:
            notes.append(
                "The config has the older, single set of RoPE settings. It is read as Olmo 3 "
                "means it: that theta in every layer, and scaling in the full-attention ones. "
                "transformers 5.24 loses part of it, so parity with the original folder fails."
            )
        by_type = {FULL: full, SLIDING: sliding}
        return stored | {"rope_parameters": by_type, "rope_scaling": None}, notes
