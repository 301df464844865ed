"""Qwen3: pre-norm attention with a QK norm for each head."""

from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture
from olmo_hybrid.convert.families import keys, rope_keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import Config, HfConfig
from olmo_hybrid.convert.families.keys import MLP_KEYS
from olmo_hybrid.convert.families.modules import MLP, PRE_NORMS, WeightTable, attention
from olmo_hybrid.convert.families.registry import register
from olmo_hybrid.convert.parts import Attention, Mlp
from olmo_hybrid.convert.parts.attention import PER_HEAD
from olmo_hybrid.convert.parts.part import FULL, SLIDING
from olmo_hybrid.convert.settings import values


@register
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
    weights = WeightTable(
        modules={Attention.kind: attention(windows=True), Mlp.kind: MLP},
        norms={"pre": PRE_NORMS},
    )

    def write(self, arch: Architecture) -> Config:
        return {
            **keys.write_model(self, arch),
            **rope_keys.write_rope(arch.parts(Attention)),
            **MLP_KEYS.write(arch.parts(Mlp)[0]),
            "layer_types": keys.layer_types(arch),
            "use_sliding_window": keys.first_window(arch) is not None,
            "sliding_window": keys.first_window(arch),
        }

    def read(self, stored: Config) -> Architecture:
        config = HfConfig(stored, self.defaults)
        if uses_sliding_window(config):
            first_sliding = config.get("max_window_layers", values.INDEX)
            default_types = [
                FULL if index < first_sliding else SLIDING for index in range(config.num_layers)
            ]
            layer_types = config.layer_types(default_types, FULL, SLIDING)
        else:
            layer_types = config.layer_types([FULL] * config.num_layers, FULL)
        mlp = MLP_KEYS.read(config)
        layers = []
        for layer_type in layer_types:
            mixer = keys.read_attention(config, PER_HEAD, layer_type)
            layers.append(keys.make_layer(config, "pre", mixer, mlp))
        return keys.read_model(config, layers)


def uses_sliding_window(config: HfConfig) -> bool:
    """Return whether a Qwen3 config both turns the sliding window on and gives its size."""
    if not config.get("use_sliding_window", values.FLAG):
        return False
    return config.get("sliding_window", values.LENGTH, None) is not None
