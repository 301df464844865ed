"""Llama: pre-norm attention without a QK norm."""

from dataclasses import replace
from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture
from olmo_hybrid.convert.families import keys, rope_keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import Config, HfConfig
from olmo_hybrid.convert.families.keys import (
    MLP_KEYS,
)
from olmo_hybrid.convert.families.modules import (
    MLP,
    PRE_NORMS,
    WeightTable,
    attention,
)
from olmo_hybrid.convert.families.registry import register
from olmo_hybrid.convert.parts import Attention, Mlp

_MLP_KEYS = replace(MLP_KEYS, renamed={"bias": "mlp_bias"})


@register
class Llama(Family):
    model_type = "llama"
    class_name = "LlamaForCausalLM"
    defaults: ClassVar[Config] = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 2048,
        "mlp_bias": False,
    }
    weights = WeightTable(
        modules={Attention.kind: attention(qk_norm=False), Mlp.kind: MLP},
        norms={"pre": PRE_NORMS},
    )

    def write(self, arch: Architecture) -> Config:
        return {
            **keys.write_model(self, arch),
            **rope_keys.write_rope(arch.parts(Attention)),
            **_MLP_KEYS.write(arch.parts(Mlp)[0]),
        }

    def read(self, stored: Config) -> Architecture:
        config = HfConfig(stored, self.defaults)
        mixer = keys.read_attention(config, qk_norm=None)
        layer = keys.make_layer(config, "pre", mixer, _MLP_KEYS.read(config))
        return keys.read_model(config, [layer] * config.num_layers)

    def unmet_requirements(self, arch: Architecture) -> list[str]:
        if arch.hidden_size % arch.parts(Attention)[0].num_heads:
            return ["n_heads does not divide d_model, which llama requires"]
        return []
