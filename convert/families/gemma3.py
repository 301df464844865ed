"""Gemma 3's text model: a norm on both sides of each sublayer, and scaled embeddings."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture, LayerSpec
from olmo_hybrid.convert.families import keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.families.keys import FULL, SLIDING, Config
from olmo_hybrid.convert.families.modules import MLP, PRE_NORMS, attention
from olmo_hybrid.convert.parts import Attention, Mlp
from olmo_hybrid.convert.settings import values as v

_ACTIVATION = "hidden_activation"
_USUAL_PERIOD = 6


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
    free_keys = (_ACTIVATION,)
    modules: ClassVar = {Attention.kind: attention(windows=True, norm_shift=-1), Mlp.kind: MLP}
    norms: ClassVar = {
        "peri": (*PRE_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    }
    norm_shift = -1.0
    eps_attributes: ClassVar = {"norm_eps": "eps", "qk_norm_eps": "eps"}
    exact_buffers: ClassVar = {
        "model.embed_tokens.embed_scale": "model.embed_tokens.scalar_embed_scale"
    }
    wrapper_type = "gemma3"
    renamed: ClassVar = {
        r"^language_model\.model\.": "model.",
        r"^language_model\.lm_head\.": "lm_head.",
        r"^model\.language_model\.": "model.",
    }
    unused_tensors = tuple(
        f"{within}{name}."
        for within in ("", "model.")
        for name in ("vision_tower", "multi_modal_projector")
    )

    def write(self, arch: Architecture) -> Config:
        rope, period = keys.write_rope_by_type(arch), _period(arch)
        return {
            **super().write(arch),
            **keys.write_mlp(arch.parts(Mlp)[0], _ACTIVATION),
            **rope,
            "rope_local_base_freq": rope["rope_parameters"][SLIDING]["rope_theta"],
            "layer_types": keys.layer_types(arch),
            **({"sliding_window_pattern": period} if period else {}),
            # transformers makes the sliding mask whether or not a layer uses it.
            "sliding_window": keys.first_window(arch) or self.defaults["sliding_window"],
            "query_pre_attn_scalar": arch.parts(Attention)[0].head_dim,
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
        }

    def read(self, stored: Config) -> Architecture:
        arch = super().read(stored)
        return replace(arch, embed_scale=arch.hidden_size**0.5)

    def read_layers(self, config: HfConfig, count: int) -> list[LayerSpec]:
        for key in (
            "attn_logit_softcapping",
            "final_logit_softcapping",
            "use_bidirectional_attention",
        ):
            config.get(key, v.UNSET, None)
        period = config.get("sliding_window_pattern", v.SIZE, _USUAL_PERIOD)
        types = config.layer_types(keys.full_every(period, count, SLIDING), SLIDING, FULL)
        rope = keys.rope_by_type(config.get("rope_local_base_freq", v.THETA, 10_000.0))
        scalar, mlp = (
            config.get("query_pre_attn_scalar", v.POSITIVE),
            keys.read_mlp(config, _ACTIVATION),
        )
        mixers = {kind: keys.read_attention(config, "per head", kind, rope) for kind in set(types)}
        return [
            keys.make_layer(config, replace(mixers[kind], scaled_by=scalar), mlp, "peri")
            for kind in types
        ]

    def limits(self, arch: Architecture) -> Iterator[str]:
        if arch.hidden_size % arch.parts(Attention)[0].heads:
            yield "n_heads does not divide d_model, which gemma3_text requires"


def _period(arch: Architecture) -> int | None:
    """The `sliding_window_pattern`, which mlx-lm reads in place of `layer_types`."""
    types = keys.layer_types(arch)
    periods = (_USUAL_PERIOD, *range(1, len(types) + 2))
    return next((n for n in periods if keys.full_every(n, len(types), SLIDING) == types), None)
