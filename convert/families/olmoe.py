"""OLMoE: pre-norm attention with a QK norm over all heads, and a mixture of experts."""

from collections.abc import Iterator
from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture, LayerSpec
from olmo_hybrid.convert.families import keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.families.keys import Config
from olmo_hybrid.convert.families.modules import EXPERTS, PRE_NORMS, attention
from olmo_hybrid.convert.parts import Attention, Experts
from olmo_hybrid.convert.settings import values as v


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
    modules: ClassVar = {Attention.kind: attention(), Experts.kind: EXPERTS}
    norms: ClassVar = {"pre": PRE_NORMS}

    def write(self, arch: Architecture) -> Config:
        own = keys.write_rope(arch.parts(Attention)) | keys.write_experts(arch.parts(Experts)[0])
        return super().write(arch) | own | {"clip_qkv": None}

    def read_layers(self, config: HfConfig, count: int) -> list[LayerSpec]:
        # OLMo-core clips before the QK norm, and transformers after it.
        config.get("clip_qkv", v.UNSET, None)
        mixer = keys.read_attention(config, "over all heads")
        experts = keys.read_experts(config, self.loss_recipe)
        return [keys.make_layer(config, mixer, experts, "pre")] * count

    def limits(self, arch: Architecture) -> Iterator[str]:
        mixer = arch.parts(Attention)[0]
        if mixer.heads * mixer.head_dim != arch.hidden_size:
            yield "head_dim is not d_model / n_heads, which olmoe's QK norm requires"
