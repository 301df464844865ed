"""OLMoE: pre-norm attention with a QK norm over all heads, and a mixture of experts."""

from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture
from olmo_hybrid.convert.families import keys, rope_keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import Config, HfConfig
from olmo_hybrid.convert.families.keys import OLMOE_EXPERTS_KEYS
from olmo_hybrid.convert.families.modules import EXPERTS, PRE_NORMS, WeightTable, attention
from olmo_hybrid.convert.families.registry import register
from olmo_hybrid.convert.parts import Attention, Experts
from olmo_hybrid.convert.parts.attention import OVER_ALL_HEADS


@register
class Olmoe(Family):
    model_type = "olmoe"
    class_name = "OlmoeForCausalLM"
    defaults: ClassVar[Config] = {
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 4096,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    }
    weights = WeightTable(
        modules={Attention.kind: attention(), Experts.kind: EXPERTS},
        norms={"pre": PRE_NORMS},
    )

    def write(self, arch: Architecture) -> Config:
        return {
            **keys.write_model(self, arch),
            **rope_keys.write_rope(arch.parts(Attention)),
            **keys.write_experts(arch.parts(Experts)[0], OLMOE_EXPERTS_KEYS),
            "clip_qkv": None,
        }

    def read(self, stored: Config) -> Architecture:
        config = HfConfig(stored, self.defaults)
        # OLMo-core clips before the QK norm, and transformers after it.
        config.require_unset("clip_qkv")
        mixer = keys.read_attention(config, OVER_ALL_HEADS)
        experts = keys.read_experts(config, OLMOE_EXPERTS_KEYS, self.loss_recipe)
        layer = keys.make_layer(config, "pre", mixer, experts)
        return keys.read_model(config, [layer] * config.num_layers)

    def unmet_requirements(self, arch: Architecture) -> list[str]:
        mixer = arch.parts(Attention)[0]
        if mixer.num_heads * mixer.head_dim != arch.hidden_size:
            return ["head_dim is not d_model / n_heads, which olmoe's QK norm requires"]
        return []
