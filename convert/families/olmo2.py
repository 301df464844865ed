"""OLMo 2: post-norm attention with a QK norm over all heads."""

from typing import ClassVar

from ..architecture import Architecture, Layer
from ..hf.config import HfConfig
from ..parts import Attention, Mlp
from . import keys
from .family import Family
from .keys import Config
from .modules import MLP, POST_NORMS, attention


class Olmo2(Family):
    model_type = "olmo2"
    class_name = "Olmo2ForCausalLM"
    defaults: ClassVar[Config] = {
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 2048,
    }
    modules: ClassVar = {Attention.kind: attention(), Mlp.kind: MLP}
    norms: ClassVar = {"post": POST_NORMS}

    def write(self, arch: Architecture) -> Config:
        own = keys.write_rope(arch.parts(Attention)) | keys.write_mlp(arch.parts(Mlp)[0])
        return super().write(arch) | own

    def read_layers(self, config: HfConfig, count: int) -> list[Layer]:
        mixer = keys.read_attention(config, "over all heads")
        return [keys.make_layer(config, mixer, keys.read_mlp(config), "post")] * count
