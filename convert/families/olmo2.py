"""OLMo 2: post-norm attention with a QK norm over all heads."""

from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture
from olmo_hybrid.convert.families import keys, rope_keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import Config, HfConfig
from olmo_hybrid.convert.families.keys import MLP_KEYS
from olmo_hybrid.convert.families.modules import MLP, POST_NORMS, WeightTable, attention
from olmo_hybrid.convert.families.registry import register
from olmo_hybrid.convert.parts import Attention, Mlp
from olmo_hybrid.convert.parts.attention import OVER_ALL_HEADS


@register
class Olmo2(Family):
    model_type = "olmo2"
    class_name = "Olmo2ForCausalLM"
    defaults: ClassVar[Config] = {
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 2048,
    }
    weights = WeightTable(
        modules={Attention.kind: attention(), Mlp.kind: MLP},
        norms={"post": POST_NORMS},
    )

    def write(self, arch: Architecture) -> Config:
        return {
            **keys.write_model(self, arch),
            **rope_keys.write_rope(arch.parts(Attention)),
            **MLP_KEYS.write(arch.parts(Mlp)[0]),
        }

    def read(self, stored: Config) -> Architecture:
        config = HfConfig(stored, self.defaults)
        mixer = keys.read_attention(config, OVER_ALL_HEADS)
        layer = keys.make_layer(config, "post", mixer, MLP_KEYS.read(config))
        return keys.read_model(config, [layer] * config.num_layers)
