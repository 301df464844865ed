"""OLMo 2: post-norm attention with a QK norm over all heads."""

from typing import ClassVar

from ..architecture import Architecture
from ..family import Config, Family


class Olmo2(Family):
    model_type = "olmo2"
    class_name = "Olmo2ForCausalLM"
    defaults: ClassVar[Config] = {
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 2048,
    }
    post_norm = True

    def claims(self, arch: Architecture) -> bool:
        return arch.layers[0].post_norm
