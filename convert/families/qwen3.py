"""Qwen3: pre-norm attention with a QK norm for each head."""

from typing import ClassVar

from .. import values as v
from ..architecture import Architecture, Attention, Layer
from ..family import Config, Family, first_window, layer_types
from ..hf_config import HfConfig


class Qwen3(Family):
    model_type = "qwen3"
    class_name = "Qwen3ForCausalLM"
    defaults: ClassVar[Config] = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    qk_norm = "per head"

    def claims(self, arch: Architecture) -> bool:
        return arch.parts(Attention)[0].qk_norm != "off"

    def write(self, arch: Architecture) -> Config:
        return super().write(arch) | {
            "layer_types": layer_types(arch, windows=True),
            "use_sliding_window": first_window(arch) is not None,
            "sliding_window": first_window(arch),
        }

    def read_layers(self, config: HfConfig, count: int) -> list[Layer]:
        kinds, usual = ["full_attention"], ["full_attention"] * count
        if config.get("use_sliding_window", v.FLAG) and config.get(
            "sliding_window", v.LENGTH, None
        ):
            kinds.append("sliding_attention")
            first = config.get("max_window_layers", v.whole(1 << 24, least=0))
            usual = [kinds[index >= first] for index in range(count)]
        return self.windowed_layers(config, config.layer_types(usual, *kinds))
