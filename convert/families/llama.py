"""Llama: pre-norm attention without a QK norm."""

from collections.abc import Iterator
from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture, LayerSpec
from olmo_hybrid.convert.families import keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.families.keys import Config
from olmo_hybrid.convert.families.modules import MLP, PRE_NORMS, attention
from olmo_hybrid.convert.parts import Attention, Mlp
from olmo_hybrid.convert.settings import values as v


class Llama(Family):
    model_type = "llama"
    class_name = "LlamaForCausalLM"
    defaults: ClassVar[Config] = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 2048,
        "mlp_bias": False,
    }
    modules: ClassVar = {Attention.kind: attention(qk_norm=False), Mlp.kind: MLP}
    norms: ClassVar = {"pre": PRE_NORMS}

    def write(self, arch: Architecture) -> Config:
        mlp = arch.parts(Mlp)[0]
        own = keys.write_rope(arch.parts(Attention)) | keys.write_mlp(mlp) | {"mlp_bias": mlp.bias}
        return super().write(arch) | own

    def read_layers(self, config: HfConfig, count: int) -> list[LayerSpec]:
        mlp = keys.read_mlp(config, bias=config.get("mlp_bias", v.FLAG))
        return [keys.make_layer(config, keys.read_attention(config, "off"), mlp, "pre")] * count

    def limits(self, arch: Architecture) -> Iterator[str]:
        if arch.hidden_size % arch.parts(Attention)[0].heads:
            yield "n_heads does not divide d_model, which llama requires"
