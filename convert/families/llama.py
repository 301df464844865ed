"""Llama: pre-norm attention without a QK norm."""

from typing import ClassVar

from .. import values as v
from ..architecture import Architecture, Attention, Mlp, Objection
from ..family import Config, Family
from ..hf_config import HfConfig


class Llama(Family):
    model_type = "llama"
    class_name = "LlamaForCausalLM"
    defaults: ClassVar[Config] = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 2048,
        "mlp_bias": False,
    }
    qk_norm = "off"

    def claims(self, arch: Architecture) -> bool:
        return True

    def objections(self, arch: Architecture) -> list[Objection]:
        objections = super().objections(arch)
        if arch.width % arch.parts(Attention)[0].heads:
            objections.append(Objection("n_heads does not divide d_model, which llama requires"))
        return objections

    def write(self, arch: Architecture) -> Config:
        return super().write(arch) | {"mlp_bias": arch.parts(Mlp)[0].bias}

    def read_mlp(self, config: HfConfig) -> Mlp:
        return Mlp(
            config.get("intermediate_size", v.SIZE),
            config.get("mlp_bias", v.FLAG),
            config.activation(),
        )
