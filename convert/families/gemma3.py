"""Gemma 3's text model: a norm on both sides of each sublayer, and scaled embeddings."""

from dataclasses import replace
from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture
from olmo_hybrid.convert.families import keys, rope_keys
from olmo_hybrid.convert.families.family import Family, Loading
from olmo_hybrid.convert.families.hf_config import Config, HfConfig
from olmo_hybrid.convert.families.keys import (
    ATTENTION_KEYS,
    MLP_KEYS,
)
from olmo_hybrid.convert.families.modules import (
    MLP,
    WeightTable,
    attention,
)
from olmo_hybrid.convert.families.registry import register
from olmo_hybrid.convert.parts import Attention, Mlp
from olmo_hybrid.convert.parts.attention import PER_HEAD
from olmo_hybrid.convert.parts.part import FULL, SLIDING
from olmo_hybrid.convert.settings import values

_ACTIVATION = "hidden_activation"
_DEFAULT_WINDOW_PATTERN = 6
_MLP_KEYS = replace(MLP_KEYS, renamed={"activation": _ACTIVATION})
_ATTENTION_KEYS = replace(ATTENTION_KEYS, features=("query_pre_attn_scalar",))


@register
class Gemma3(Family):
    model_type = "gemma3_text"
    class_name = "Gemma3ForCausalLM"
    # The multimodal models' configs leave out every size that has its default.
    defaults: ClassVar[Config] = {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        _ACTIVATION: "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000.0,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    weights = WeightTable(
        modules={Attention.kind: attention(windows=True, norm_shift=-1), Mlp.kind: MLP},
        norms={
            "peri": {
                "mixer": ("input_layernorm", "post_attention_layernorm"),
                "mlp": ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
            }
        },
        norm_shift=-1.0,
    )
    loading = Loading(
        wrapper_type="gemma3",
        renamed={
            r"^language_model\.model\.": "model.",
            r"^language_model\.lm_head\.": "lm_head.",
            r"^model\.language_model\.": "model.",
        },
        unused_tensors=(
            "vision_tower.",
            "multi_modal_projector.",
            "model.vision_tower.",
            "model.multi_modal_projector.",
        ),
        eps_attributes={"norm_eps": "eps", "qk_norm_eps": "eps"},
        exact_buffers={"model.embed_tokens.embed_scale": "model.embed_tokens.scalar_embed_scale"},
    )
    free_keys = (_ACTIVATION,)

    def write(self, arch: Architecture) -> Config:
        rope = rope_keys.write_rope_by_type(arch)
        config = {
            **keys.write_model(self, arch),
            **_MLP_KEYS.write(arch.parts(Mlp)[0]),
            **rope,
            "rope_local_base_freq": rope["rope_parameters"][SLIDING]["rope_theta"],
            "layer_types": keys.layer_types(arch),
            # transformers makes the sliding mask whether or not a layer uses it.
            "sliding_window": keys.first_window(arch) or self.defaults["sliding_window"],
            "query_pre_attn_scalar": arch.parts(Attention)[0].head_dim,
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
        }
        window_pattern = _window_pattern(config["layer_types"])
        if window_pattern:
            config["sliding_window_pattern"] = window_pattern
        return config

    def read(self, stored: Config) -> Architecture:
        config = HfConfig(stored, self.defaults)
        config.require_unset("attn_logit_softcapping")
        config.require_unset("final_logit_softcapping")
        config.require_unset("use_bidirectional_attention")
        period = config.get("sliding_window_pattern", values.SIZE, _DEFAULT_WINDOW_PATTERN)
        default_types = keys.full_attention_every(period, config.num_layers, SLIDING)
        sliding_theta = config.get("rope_local_base_freq", values.THETA, 10_000.0)
        read_rope = rope_keys.rope_reader_by_type(sliding_theta)
        mlp = _MLP_KEYS.read(config)
        layers = []
        for layer_type in config.layer_types(default_types, SLIDING, FULL):
            mixer = keys.read_attention(config, PER_HEAD, layer_type, read_rope, _ATTENTION_KEYS)
            layers.append(keys.make_layer(config, "peri", mixer, mlp))
        arch = keys.read_model(config, layers)
        return replace(arch, embed_scale=arch.hidden_size**0.5)

    def unmet_requirements(self, arch: Architecture) -> list[str]:
        if arch.hidden_size % arch.parts(Attention)[0].num_heads:
            return ["n_heads does not divide d_model, which gemma3_text requires"]
        return []


def _window_pattern(layer_types: list[str]) -> int | None:
    """Return the `sliding_window_pattern`, which mlx-lm reads in place of `layer_types`."""
    num_layers = len(layer_types)
    for period in (_DEFAULT_WINDOW_PATTERN, *range(1, num_layers + 2)):
        if keys.full_attention_every(period, num_layers, SLIDING) == layer_types:
            return period
    return None
