"""Small models, described with OLMo-core's own config classes."""

import shutil

from olmo_core.nn import rope as ropes
from olmo_core.nn.attention import (
    AttentionConfig,
    GateConfig,
    GatedDeltaNetConfig,
    KimiDeltaAttentionConfig,
    SlidingWindowAttentionConfig,
)
from olmo_core.nn.ddp.block import OLMoDDPTransformerBlockConfig
from olmo_core.nn.feed_forward import FeedForwardConfig
from olmo_core.nn.layer_norm import LayerNormConfig
from olmo_core.nn.lm_head import LMHeadConfig
from olmo_core.nn.moe import MoEConfig, MoERouterConfig
from olmo_core.nn.moe.moe import LatentMoEConfig
from olmo_core.nn.moe.v2.qwen import build_qwen3_moe_config
from olmo_core.nn.moe.v2.routed_experts import RoutedExpertsConfig
from olmo_core.nn.moe.v2.router import MoERouterConfigV2
from olmo_core.nn.moe.v2.shared_experts import SharedExpertsConfig
from olmo_core.nn.rope import RoPEConfig
from olmo_core.nn.transformer import OLMoDDPModelConfig, TransformerBlockConfig, TransformerConfig

from olmo_hybrid_ref import save_random_checkpoint
from tests.support import TOKENIZER

POST, PRE = "reordered_norm", "default"
NORM = LayerNormConfig(name="rms", eps=1e-6, bias=False)
MLP = FeedForwardConfig(hidden_size=80, bias=False)
YARN = ropes.YaRNRoPEScalingConfig(factor=4.0, old_context_len=64)


def window(*pattern, first=False, last=False):
    return SlidingWindowAttentionConfig(list(pattern), first, last)


def attention(**fields):
    return AttentionConfig(
        **{"n_heads": 4, "bias": False, "rope": RoPEConfig(), "qk_norm": NORM} | fields
    )


def delta_net(**fields):
    return GatedDeltaNetConfig(**{"n_heads": 2, "head_dim": 16} | fields)


def block(mixer, name, **fields):
    fields = {"layer_norm": NORM, "feed_forward": MLP} | fields
    return TransformerBlockConfig(sequence_mixer=mixer, name=name, **fields)


def experts(kind, width=40, mixer=None, name="moe_reordered_norm", **router):
    moe = MoEConfig(
        name=kind, num_experts=4, hidden_size=width, router=MoERouterConfig(**{"top_k": 2} | router)
    )
    return block(mixer or attention(), name, feed_forward=None, feed_forward_moe=moe)


def model(*blocks, by_overrides=False, kind=TransformerConfig, **fields):
    if by_overrides:
        layout = {"block": blocks[0], "block_overrides": dict(enumerate(blocks))}
    else:
        named = {f"b{blocks.index(one)}": one for one in blocks}
        layout = {"block": named, "block_pattern": [f"b{blocks.index(one)}" for one in blocks]}
    fields = {"lm_head": LMHeadConfig(layer_norm=NORM, bias=False)} | fields
    return kind(d_model=64, vocab_size=512, n_layers=len(blocks), **layout, **fields)


def hybrid(gdn=None, attn=None, **fields):
    linear = block(gdn or delta_net(), PRE)
    return model(linear, block(attn or attention(), POST), linear, **fields)


def kda(**fields):
    return KimiDeltaAttentionConfig(**{"n_heads": 2, "head_dim": 16} | fields)


def shared(width):
    sizes = {"d_model": 64, "hidden_size": width, "num_experts": 1}
    return {"shared_experts": SharedExpertsConfig(**sizes, bias=False, dtype="float32")}


def routed(count=8, width=32, latent=None, **router):
    sizes = {"d_model": latent.latent_dim if latent else 64, "hidden_size": width}
    return {
        "routed_experts": RoutedExpertsConfig(
            **sizes, num_experts=count, bias=False, dtype="float32"
        ),
        "routed_experts_router": MoERouterConfigV2(
            d_model=64, num_experts=count, **{"top_k": 2} | router
        ),
        "latent_moe": latent,
    }


def fused_block(mixer, mlp, **fields):
    return OLMoDDPTransformerBlockConfig(
        sequence_mixer=mixer, layer_norm=NORM, name="moe_fused_v2", **mlp | fields
    )


def fused_model(*blocks, **fields):
    return model(*blocks, kind=OLMoDDPModelConfig, name="moe_fused_v2", **fields)


def olmo35(count=8, top_k=3):
    """The recipe in small. Experts are square, so that a missed transpose keeps its shape."""
    linear = kda(expand_v=2.0, allow_neg_eigval=True)
    full = attention(
        n_kv_heads=2,
        rope=None,
        gate=GateConfig("elementwise"),
        use_head_qk_norm=True,
        qk_norm_per_head_gains=True,
        scalable_softmax=True,
    )
    scaling = {"normalize_expert_weights": 1.0, "restore_weight_scale": True}
    sparse = shared(64) | routed(count, 32, LatentMoEConfig(latent_dim=32), top_k=top_k, **scaling)
    layers = [(linear, shared(96)), (linear, sparse), (full, sparse)]
    blocks = [fused_block(*layer, use_peri_norm=True) for layer in layers]
    return fused_model(*blocks, embed_scale=8.0, embedding_norm=NORM)


def save(config, run, seed=0):
    tokenizer = {"vocab_size": 500, "eos_token_id": 496, "pad_token_id": 499}
    experiment = {
        "model": config.as_config_dict(),
        "dataset": {"tokenizer": tokenizer, "sequence_length": 256},
    }
    save_random_checkpoint(experiment, run / "step1", seed)
    shutil.copytree(TOKENIZER, run / "tokenizer", dirs_exist_ok=True)
    return run / "step1"


def _olmo3(theta):
    sliding = block(attention(rope=RoPEConfig(theta=theta), sliding_window=window(32)), POST)
    return model(
        sliding, sliding, block(attention(rope=RoPEConfig(theta=theta, scaling=YARN)), POST)
    )


def _qwen35(**fields):
    gated = {
        "gate": GateConfig("elementwise"),
        "use_head_qk_norm": True,
        "head_dim": 32,
        "n_kv_heads": 2,
    }
    mixer = attention(**gated | {"rope": RoPEConfig(partial_rotary_factor=0.25)} | fields)
    linear = block(delta_net(n_v_heads=4, expand_v=1.5, allow_neg_eigval=False, norm_eps=1e-6), PRE)
    return model(linear, block(mixer, PRE), linear, tie_word_embeddings=True)


def gemma3(**fields):
    """As OLMo-core builds it. The square root of its hidden size is inexact in 16 bits."""
    sizes = {"d_model": 48, "n_layers": 3, "n_heads": 4, "n_kv_heads": 2, "hidden_size": 80}
    layers = {"head_dim": 16, "local_window_size": 24, "global_layer_interval": 3}
    config = TransformerConfig.gemma3_like(vocab_size=512, **sizes | layers | fields)
    config.block["global"].sequence_mixer.rope.scaling = ropes.PIRoPEScalingConfig(factor=8.0)
    return config


def _qwen3_moe():
    mixer = attention(use_head_qk_norm=True, head_dim=32, n_kv_heads=2, sliding_window=window(24))
    routed = experts("dropless", mixer=mixer, name="moe", normalize_expert_weights=1.0)
    return model(block(mixer, PRE), routed, routed, name="moe")


def _olmo3moe_without_kda():
    def mixer(**fields):
        return attention(gate=GateConfig("headwise"), **fields)

    latent = LatentMoEConfig(
        24, bias=True, up_proj_input_norm_enabled=True, up_proj_input_norm=NORM
    )
    sparse = routed(5, 40, latent, gating_function="sigmoid", original_top_k=4)
    return fused_model(
        fused_block(mixer(rope=RoPEConfig(scaling=YARN)), sparse),
        fused_block(mixer(sliding_window=window(24)), sparse),
        fused_block(mixer(sliding_window=window(24)), shared(80)),
    )


def _mixed():
    """Every kind of part and every norm order, with sizes that differ from layer to layer."""
    partial = attention(qk_norm=None, rope=RoPEConfig(partial_rotary_factor=0.5, scaling=YARN))
    sparse = shared(48) | routed(4, 40, gating_function="sigmoid", normalize_expert_weights=2.0)
    return fused_model(
        fused_block(delta_net(n_v_heads=4), sparse, use_pre_norm=True),
        fused_block(partial, routed(6, 24, LatentMoEConfig(latent_dim=32)), use_peri_norm=True),
        fused_block(kda(), shared(80)),
        embed_scale=2.0,
    )


def _qwen3_moe_fused():
    heads = {"num_attention_heads": 4, "attention_head_dim": 32, "attention_rotary_dim": 32}
    sparse = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
    return build_qwen3_moe_config(
        **{"vocab_size": 512, "d_model": 64, "n_layers": 2} | heads | sparse,
        shared_expert_intermediate_size=None,
        layer_types=["full_attention"] * 2,
        attention_output_gate=False,
    )


_LLAMA31 = RoPEConfig(scaling=ropes.StepwiseRoPEScalingConfig(factor=8.0, old_context_len=64))
_COMPLEX = RoPEConfig(name="complex", theta=10_000)

# With the plain layout, each must survive a round trip bit for bit.
PLAIN = {
    "olmo_hybrid": hybrid(),
    "olmo_hybrid/nope": hybrid(
        delta_net(conv_size=3, expand_v=1.25), attention(rope=None, bias=True, dropout=0.1)
    ),
    "olmo_core": model(
        block(delta_net(norm_eps=1e-3), POST),
        block(attention(sliding_window=window(20)), PRE),
        block(delta_net(norm_eps=1e-3), PRE),
        block(attention(sliding_window=window(70)), POST),
    ),
    "olmo_core/mixed": _mixed(),
    "olmo2": model(*[block(attention(n_kv_heads=2), POST)] * 2),
    "olmo3": _olmo3(500_000),
    "olmo3/other-theta": _olmo3(10_000),
    "flex_olmo": model(*[experts("dropless")] * 2, name="moe"),
    "flex_olmo/square": model(
        *[experts("dropless", 64, normalize_expert_weights=1.0)] * 2, name="moe"
    ),
    "llama": model(
        *[block(attention(qk_norm=None, n_kv_heads=1, rope=_LLAMA31), PRE)] * 2,
        tie_word_embeddings=True,
    ),
    "llama/biases": model(
        *[
            block(
                attention(qk_norm=None, bias=True),
                PRE,
                feed_forward=FeedForwardConfig(80, activation="gelu_tanh"),
            )
        ]
        * 2
    ),
    "qwen3": model(
        *[block(attention(use_head_qk_norm=True, head_dim=32, sliding_window=window(-1, 24)), PRE)]
        * 2
    ),
    "qwen3_5_text": _qwen35(),
    "olmoe": model(
        *[experts("dropless", mixer=attention(n_kv_heads=2), name="moe")] * 2, name="moe"
    ),
    "qwen3_moe": _qwen3_moe(),
    "gemma3_text": gemma3(tie_word_embeddings=True),
    "olmo3moe": olmo35(),
    "olmo3moe/no-kda": _olmo3moe_without_kda(),
}
REARRANGED = {
    "qwen3_moe/fused": _qwen3_moe_fused(),
    "olmo_hybrid/complex": hybrid(
        attn=attention(name="fused_v2", rope=_COMPLEX, bias=True, n_kv_heads=2)
    ),
    "flex_olmo/capacity": model(*[experts("default")] * 2, name="moe"),
    "flex_olmo/capacity-square": model(*[experts("default", 64, top_k=1)] * 2, name="moe"),
    "qwen3/complex": model(*[block(attention(use_head_qk_norm=True, rope=_COMPLEX), PRE)] * 2),
    "qwen3_5_text/complex": _qwen35(
        name="fused_v2", bias=True, rope=_COMPLEX.replace(partial_rotary_factor=0.5)
    ),
}
