"""FlexOlmo: OLMo 2 with a mixture of experts for its MLP."""

from typing import ClassVar

from ..architecture import Architecture, Layer
from ..hf.config import HfConfig
from ..parts import Attention, Experts
from . import keys
from .family import Family
from .keys import Config
from .modules import EXPERTS, POST_NORMS, attention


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

    def read_layers(self, config: HfConfig, count: int) -> list[Layer]:
        mixer = keys.read_attention(config, "over all heads")
        experts = keys.read_experts(config, self.loss_recipe)
        return [keys.make_layer(config, mixer, experts, "post")] * count
