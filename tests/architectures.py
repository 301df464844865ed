"""Small models, described with OLMo-core's own config classes."""

import shutil

from olmo_core.nn import rope as ropes
from olmo_core.nn.attention import (
    AttentionConfig,
    GateConfig,
    GatedDeltaNetConfig,
    SlidingWindowAttentionConfig,
)
from olmo_core.nn.feed_forward import FeedForwardConfig
from olmo_core.nn.layer_norm import LayerNormConfig
from olmo_core.nn.lm_head import LMHeadConfig
from olmo_core.nn.moe import MoEConfig, MoERouterConfig
from olmo_core.nn.rope import RoPEConfig
from olmo_core.nn.transformer import TransformerBlockConfig, TransformerConfig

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


def model(*blocks, by_overrides=False, **fields):
    if by_overrides:
        layout = {"block": blocks[0], "block_overrides": dict(enumerate(blocks))}
    else:
        named = {f"b{blocks.index(one)}": one for one in blocks}
        layout = {"block": named, "block_pattern": [f"b{blocks.index(one)}" for one in blocks]}
    fields = {"lm_head": LMHeadConfig(layer_norm=NORM, bias=False)} | fields
    return TransformerConfig(d_model=64, vocab_size=512, n_layers=len(blocks), **layout, **fields)


def hybrid(gdn=None, attn=None, **fields):
    linear = block(gdn or delta_net(), PRE)
    return model(linear, block(attn or attention(), POST), linear, **fields)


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


def _gemma3(**fields):
    """As OLMo-core builds it, at a width whose root no 16-bit type holds."""
    sizes = {"d_model": 48, "n_layers": 3, "n_heads": 4, "n_kv_heads": 2, "hidden_size": 80}
    layers = {"head_dim": 16, "local_window_size": 24, "global_layer_interval": 3}
    config = TransformerConfig.gemma3_like(vocab_size=512, **sizes | layers | fields)
    config.block["global"].sequence_mixer.rope.scaling = ropes.PIRoPEScalingConfig(factor=8.0)
    return config


def _qwen3_moe():
    mixer = attention(use_head_qk_norm=True, head_dim=32, n_kv_heads=2, sliding_window=window(24))
    routed = experts("dropless", mixer=mixer, name="moe", normalize_expert_weights=1.0)
    return model(block(mixer, PRE), routed, routed, name="moe")


_LLAMA31 = RoPEConfig(scaling=ropes.StepwiseRoPEScalingConfig(factor=8.0, old_context_len=64))
_COMPLEX = RoPEConfig(name="complex", theta=10_000)

# With the plain layout, each must survive a round trip bit for bit.
PLAIN = {
    "olmo_hybrid": hybrid(),
    "olmo_hybrid/nope": hybrid(
        delta_net(conv_size=3, expand_v=1.25), attention(rope=None, bias=True, dropout=0.1)
    ),
    "olmo_hybrid_custom": model(
        block(delta_net(norm_eps=1e-3), POST),
        block(attention(sliding_window=window(20)), PRE),
        block(delta_net(norm_eps=1e-3), PRE),
        block(attention(sliding_window=window(70)), POST),
    ),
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
    "gemma3_text": _gemma3(tie_word_embeddings=True),
}
REARRANGED = {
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


def draw(rng):
    """Mostly hybrids that convert, now and then with a setting that may not."""

    def rarely(usual, *others):
        return rng.choice(others) if rng.random() < 0.04 else usual

    gain = rng.choice([1.0, 1.0, 1.2])
    scaling = rng.choice(
        [
            None,
            ropes.ABFRoPEScalingConfig(gain, 2_000_000),
            ropes.PIRoPEScalingConfig(gain, 3.0),
            ropes.StepwiseRoPEScalingConfig(gain, 8.0, 0.1, 0.2, 128),
            YARN.replace(old_context_len=rng.choice([16, 512, 65_536, 1 << 24])),
        ]
    )
    rotary = RoPEConfig(
        theta=rng.choice([100, 10_000, 500_000]),
        scaling=scaling,
        no_global_rope=rarely(False, True),
        partial_rotary_factor=rarely(1.0, 0.5),
    )
    norm = NORM.replace(
        name=rng.choice(["rms", "qwen_rms", "fused_rms"]), eps=rng.choice([1e-5, 1e-6])
    )
    heads = rng.choice([2, 4])
    full = attention(
        name=rng.choice(["default", "fused_v2"]),
        n_heads=heads,
        n_kv_heads=rng.choice([None, 1, 2]),
        head_dim=rng.choice([None, 8, 24]),
        bias=rng.choice([None, False]),
        rope=rng.choice(
            [None, rotary, rotary, rotary, rotary.replace(name="complex", scaling=None)]
        ),
        qk_norm=rarely(norm, None, NORM.replace(eps=1e-3)),
        use_head_qk_norm=rarely(None, True),
        clip_qkv=rarely(None, 0.5),
        gate=rarely(None, GateConfig(), GateConfig("elementwise")),
        sliding_window=rng.choice(
            [None] * 4 + [window(16, -1, 40, first=rng.random() < 0.5, last=True)]
        ),
    )
    linear = delta_net(
        n_heads=heads,
        n_v_heads=rng.choice([None, 2 * heads]),
        head_dim=rng.choice([None, 12]),
        expand_v=rng.choice([0.5, 1.0, 1.5, 2.0]),
        conv_size=rng.choice([1, 2, 4, 7]),
        allow_neg_eigval=rng.random() < 0.5,
        conv_bias=rarely(False, True),
        norm_eps=rarely(1e-5, 1e-2),
    )
    mlp = MLP.replace(bias=rarely(False, True), activation=rarely("silu", "gelu_tanh"))
    shared = {
        "layer_norm": norm,
        "feed_forward": mlp,
        "attention_residual_alpha": rarely(None, 0.5),
    }
    kinds = [
        block(linear, rng.choice([PRE, PRE, PRE, POST]), **shared),
        block(full, rarely(POST, PRE, "peri_norm", "default_scaled"), **shared),
    ]
    blocks = kinds + rng.choices(kinds, k=rng.randrange(3))
    rng.shuffle(blocks)
    return model(
        *blocks,
        by_overrides=rng.random() < 0.5,
        lm_head=LMHeadConfig(layer_norm=rarely(norm, NORM.replace(eps=1e-2)), bias=False),
        tie_word_embeddings=rng.random() < 0.3,
        embed_scale=rarely(None, 2.0),
    )
