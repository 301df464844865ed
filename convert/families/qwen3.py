"""Qwen3: pre-norm attention with a QK norm for each head."""

from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture, LayerSpec
from olmo_hybrid.convert.families import keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.families.keys import FULL, SLIDING, Config
from olmo_hybrid.convert.families.modules import MLP, PRE_NORMS, attention
from olmo_hybrid.convert.parts import Attention, Mlp
from olmo_hybrid.convert.settings import values as v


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
    modules: ClassVar = {Attention.kind: attention(windows=True), Mlp.kind: MLP}
    norms: ClassVar = {"pre": PRE_NORMS}

    def write(self, arch: Architecture) -> Config:
        return {
            **super().write(arch),
            **keys.write_rope(arch.parts(Attention)),
            **keys.write_mlp(arch.parts(Mlp)[0]),
            "layer_types": keys.layer_types(arch),
            "use_sliding_window": keys.first_window(arch) is not None,
            "sliding_window": keys.first_window(arch),
        }

    def read_layers(self, config: HfConfig, count: int) -> list[LayerSpec]:
        kinds, usual = [FULL], [FULL] * count
        if config.get("use_sliding_window", v.FLAG) and config.get(
            "sliding_window", v.LENGTH, None
        ):
            kinds.append(SLIDING)
            first = config.get("max_window_layers", v.whole(1 << 24, least=0))
            usual = [kinds[index >= first] for index in range(count)]
        types, mlp = config.layer_types(usual, *kinds), keys.read_mlp(config)
        mixers = {kind: keys.read_attention(config, "per head", kind) for kind in set(types)}
        return [keys.make_layer(config, mixers[kind], mlp, "pre") for kind in types]
