"""Write an architecture as an OLMo-core model config."""

import math
from typing import Any

from olmo_hybrid.checkpoint.model_config import CLASS, CLASSES

from . import rope
from .architecture import Architecture, Attention, DeltaNet, Experts, Layer

Section = dict[str, Any]


def write_native(arch: Architecture) -> Section:
    blocks: dict[str, Section] = {}
    order = []
    for layer in arch.layers:
        block = _block(layer)
        kind = (
            "gdn"
            if isinstance(layer.mixer, DeltaNet)
            else "sliding"
            if layer.mixer.window
            else "attn"
        )
        name = next((name for name, known in blocks.items() if known == block), None)
        name = name or (f"{kind}_{len(blocks)}" if kind in blocks else kind)
        blocks[name] = block
        order.append(name)
    if len(blocks) == 1:
        layout: Section = {"block": blocks[order[0]]}
    else:
        count = len(order)
        period = next(n for n in range(1, count + 1) if order[:n] * (count // n) == order)
        layout = {"block": blocks, "block_pattern": order[:period]}
    return _section(
        "Transformer",
        name="moe" if arch.parts(Experts) else "default",
        d_model=arch.width,
        vocab_size=arch.vocab,
        n_layers=len(arch.layers),
        lm_head=_section("LMHead", layer_norm=_norm(arch.final_eps), bias=False),
        tie_word_embeddings=arch.tied,
        **layout,
    )


def _section(kind: str, **fields: Any) -> Section:
    return {CLASS: CLASSES[kind]} | {
        name: value for name, value in fields.items() if value is not None
    }


def _norm(eps: float) -> Section:
    return _section("LayerNorm", name="rms", eps=eps, bias=False)


def _block(layer: Layer) -> Section:
    mixer, mlp = layer.mixer, layer.mlp
    if isinstance(mlp, Experts):
        name = "moe_reordered_norm" if layer.post_norm else "moe"
        router = _section("MoERouter", top_k=mlp.top_k, normalize_expert_weights=mlp.normalize)
        moe = _section(
            "MoE", name="dropless", num_experts=mlp.count, hidden_size=mlp.width, router=router
        )
        feed_forward = {"feed_forward_moe": moe}
    else:
        name = "reordered_norm" if layer.post_norm else "default"
        dense = _section(
            "FeedForward", hidden_size=mlp.width, bias=mlp.bias, activation=mlp.activation
        )
        feed_forward = {"feed_forward": dense}
    return _section(
        "TransformerBlock",
        name=name,
        sequence_mixer=_delta_net(mixer) if isinstance(mixer, DeltaNet) else _attention(mixer),
        layer_norm=_norm(layer.eps),
        **feed_forward,
    )


def _delta_net(mixer: DeltaNet) -> Section:
    expansion = mixer.value_dim / mixer.key_dim
    # OLMo-core truncates the product, which can fall just short of the whole number.
    if int(mixer.key_dim * expansion) < mixer.value_dim:
        expansion = math.nextafter(expansion, math.inf)
    return _section(
        "GatedDeltaNet",
        type="gated_delta_net",
        n_heads=mixer.key_heads,
        n_v_heads=mixer.value_heads,
        head_dim=mixer.key_dim,
        expand_v=expansion,
        allow_neg_eigval=mixer.negative_eigenvalues,
        conv_size=mixer.conv_size,
        norm_eps=mixer.eps,
    )


def _attention(mixer: Attention) -> Section:
    window = _section(
        "SlidingWindowAttention",
        pattern=[mixer.window],
        force_full_attention_on_first_layer=False,
        force_full_attention_on_last_layer=False,
    )
    return _section(
        "Attention",
        type="attention",
        n_heads=mixer.heads,
        n_kv_heads=mixer.kv_heads,
        head_dim=mixer.head_dim,
        bias=mixer.bias,
        qk_norm=None if mixer.qk_norm == "off" else _norm(mixer.qk_eps),
        use_head_qk_norm=mixer.qk_norm == "per head",
        gate=_section("Gate", granularity="elementwise") if mixer.gated else None,
        sliding_window=window if mixer.window else None,
        rope=mixer.rope and rope.to_native(mixer.rope),
    )
