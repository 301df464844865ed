"""FlexOlmo: OLMo 2 with a mixture of experts for its MLP."""

from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture
from olmo_hybrid.convert.families import keys, rope_keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import Config, HfConfig
from olmo_hybrid.convert.families.keys import OLMOE_EXPERTS_KEYS
from olmo_hybrid.convert.families.modules import EXPERTS, POST_NORMS, WeightTable, attention
from olmo_hybrid.convert.families.registry import register
from olmo_hybrid.convert.parts import Attention, Experts
from olmo_hybrid.convert.parts.attention import OVER_ALL_HEADS


@register
class FlexOlmo(Family):
    model_type = "flex_olmo"
    class_name = "FlexOlmoForCausalLM"
    defaults: ClassVar[Config] = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 500_000.0,
        "max_position_embeddings": 4096,
        "num_experts_per_tok": 5,
        "norm_topk_prob": False,
    }
    weights = WeightTable(
        modules={Attention.kind: attention(), Experts.kind: EXPERTS},
        norms={"post": POST_NORMS},
    )

    def write(self, arch: Architecture) -> Config:
        return {
            **keys.write_model(self, arch),
            **rope_keys.write_rope(arch.parts(Attention)),
            **keys.write_experts(arch.parts(Experts)[0], OLMOE_EXPERTS_KEYS),
        }

    def read(self, stored: Config) -> Architecture:
        config = HfConfig(stored, self.defaults)
        mixer = keys.read_attention(config, OVER_ALL_HEADS)
        experts = keys.read_experts(config, OLMOE_EXPERTS_KEYS, self.loss_recipe)
        layer = keys.make_layer(config, "post", mixer, experts)
        return keys.read_model(config, [layer] * config.num_layers)
