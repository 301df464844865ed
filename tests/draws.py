"""Seeded random architectures."""

from olmo_core.nn import rope as ropes
from olmo_core.nn.attention import GateConfig
from olmo_core.nn.lm_head import LMHeadConfig
from olmo_core.nn.moe.moe import LatentMoEConfig
from olmo_core.nn.rope import RoPEConfig

from tests.architectures import (
    MLP,
    NORM,
    POST,
    PRE,
    YARN,
    attention,
    block,
    delta_net,
    fused_block,
    fused_model,
    kda,
    model,
    routed,
    shared,
    window,
)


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
        clip_qkv=0.5 if rng.random() < 0.12 else None,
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
    common = {
        "layer_norm": norm,
        "feed_forward": mlp,
        "attention_residual_alpha": rarely(None, 0.5),
    }
    kinds = [
        block(linear, rng.choice([PRE, PRE, PRE, POST]), **common),
        block(full, rarely(POST, PRE, "peri_norm", "default_scaled"), **common),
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


def draw_fused(rng):
    """Mostly models that `olmo3moe` expresses, now and then with a setting that it may not."""

    def rarely(usual, *others):
        return rng.choice(others) if rng.random() < 0.04 else usual

    def either():
        return rng.random() < 0.5

    per_head = either()
    full = attention(
        n_kv_heads=rng.choice([None, 1, 2]),
        head_dim=rng.choice([None, 8, 24]),
        rope=rng.choice([None, RoPEConfig(theta=100), RoPEConfig(scaling=YARN)]),
        qk_norm=rarely(NORM, None),
        use_head_qk_norm=per_head,
        qk_norm_per_head_gains=per_head and either(),
        gate=rng.choice([None, GateConfig("headwise"), GateConfig("elementwise")]),
        clip_qkv=rarely(None, 0.5),
        **rng.choice([{}, {"scalable_softmax": True}, {"sliding_window": window(16, -1, 16)}]),
    )
    linear = kda(
        n_heads=rng.choice([1, 2, 4]),
        head_dim=rng.choice([None, 12]),
        expand_v=rng.choice([0.5, 1.0, 2.0]),
        conv_size=rng.choice([1, 2, 4, 7]),
        allow_neg_eigval=either(),
        conv_bias=rarely(False, True),
        norm_eps=rng.choice([1e-5, 1e-2]),
    )
    normed = either()
    latent = LatentMoEConfig(
        latent_dim=rng.choice([24, 40]),
        bias=either(),
        up_proj_input_norm_enabled=normed,
        up_proj_input_norm=rarely(NORM, None) if normed else None,
    )
    sparse = routed(
        rng.choice([4, 7]),
        rng.choice([24, 40, 64]),
        rng.choice([None, latent]),
        top_k=rng.choice([1, 2, 3]),
        gating_function=rng.choice(["softmax", "sigmoid", "topk_softmax"]),
        normalize_expert_weights=rng.choice([None, 1.0, 2.0]),
        restore_weight_scale=either(),
        original_top_k=rng.choice([None, None, 4]),
        expert_weight_scale=rarely(None, 2.5),
    ) | rng.choice([{}, shared(48), shared(64)])
    dense, order = shared(rng.choice([64, 96])), {"use_peri_norm": either()}
    mixers = [full, *rng.choices(rng.choice([[full], [linear], [full, linear]]), k=2)]
    mlps = [sparse, *rng.choices([sparse, dense], k=2)]
    for parts in (mixers, mlps):
        rng.shuffle(parts)
    return fused_model(
        *(fused_block(mixer, mlp, **order) for mixer, mlp in zip(mixers, mlps, strict=True)),
        by_overrides=either(),
        embed_scale=rng.choice([None, 8.0, 2.5]),
        embedding_norm=rng.choice([None, NORM]),
    )
