"""FlexOlmo: OLMo 2 with a mixture of experts for its MLP."""

from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture, LayerSpec
from olmo_hybrid.convert.families import keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.families.keys import Config
from olmo_hybrid.convert.families.modules import EXPERTS, POST_NORMS, attention
from olmo_hybrid.convert.parts import Attention, Experts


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
    modules: ClassVar = {Attention.kind: attention(), Experts.kind: EXPERTS}
    norms: ClassVar = {"post": POST_NORMS}

    def write(self, arch: Architecture) -> Config:
        own = keys.write_rope(arch.parts(Attention)) | keys.write_experts(arch.parts(Experts)[0])
        return super().write(arch) | own

    def read_layers(self, config: HfConfig, count: int) -> list[LayerSpec]:
        mixer = keys.read_attention(config, "over all heads")
        experts = keys.read_experts(config, self.loss_recipe)
        return [keys.make_layer(config, mixer, experts, "post")] * count
