"""OLMo 2: post-norm attention with a QK norm over all heads."""

from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture, LayerSpec
from olmo_hybrid.convert.families import keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.families.keys import Config
from olmo_hybrid.convert.families.modules import MLP, POST_NORMS, attention
from olmo_hybrid.convert.parts import Attention, Mlp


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

    def read_layers(self, config: HfConfig, count: int) -> list[LayerSpec]:
        mixer = keys.read_attention(config, "over all heads")
        return [keys.make_layer(config, mixer, keys.read_mlp(config), "post")] * count
