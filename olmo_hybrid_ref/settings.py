"""What a built block really computes with, as plain data."""

from typing import Any

import torch
from olmo_core.nn.attention import Attention, GatedDeltaNet
from olmo_core.nn.attention.kda import KimiDeltaAttention
from olmo_core.nn.feed_forward import FeedForward
from olmo_core.nn.moe import MoEBase
from olmo_core.nn.transformer import (
    MoEReorderedNormTransformerBlock,
    PeriNormTransformerBlock,
    ReorderedNormTransformerBlock,
)
from torch import Tensor
from torch.nn import functional as F

Settings = dict[str, Any]

_NORM_ORDERS = {
    ReorderedNormTransformerBlock: "post-norm",
    MoEReorderedNormTransformerBlock: "post-norm",
    PeriNormTransformerBlock: "peri-norm",
}


def is_fused(block: Any) -> bool:
    # By name, since importing the class would slow every other model down.
    return type(block).__name__ == "OLMoDDPTransformerBlock"


def block_settings(block: Any) -> Settings:
    settings = {
        "norm_order": _NORM_ORDERS.get(type(block), "pre-norm"),
        "norm_eps": block.attention_norm.eps,
    }
    settings |= _fused(block) if is_fused(block) else {}
    for part in block.children():
        for kind, read in _PARTS.items():
            settings |= read(part) if isinstance(part, kind) else {}
    return settings


def _attention(mixer: Any) -> Settings:
    reach = mixer.backend.window_size[0]
    return {
        **({} if mixer.q_norm is None else {"qk_norm_eps": mixer.q_norm.eps}),
        "window": None if reach == -1 else reach + 1,
        "rope": mixer.rope and _rope(mixer.rope),
        "score_scale": mixer.backend.scale or mixer.head_dim**-0.5,
        "attention_gate": mixer.gate and str(mixer.gate.granularity),
        "scalable_softmax": getattr(mixer, "scalable_softmax", False),
    }


def _delta_net(mixer: Any) -> Settings:
    return {
        "conv_activation": mixer.q_conv1d.activation,
        "output_norm_eps": mixer.o_norm.eps,
        "negative_eigenvalues": mixer.allow_neg_eigval,
    }


def _kda(mixer: Any) -> Settings:
    return _delta_net(mixer) | {"output_gate": mixer.o_norm.activation}


def _fused(block: Any) -> Settings:
    order = "peri" if block.use_peri_norm else "pre" if block.use_pre_norm else "post"
    settings = {"norm_order": f"{order}-norm", "activation": "silu"}
    if (router := block.routed_experts_router) is None:
        return settings
    # A softmax over the chosen logits is the softmax over all, normalised.
    gating = str(router.gating_function)
    norm = router.normalize_expert_weights or (1.0 if gating == "topk_softmax" else None)
    return settings | {
        "gating_function": gating.removeprefix("topk_"),
        "normalized_routing": norm is not None,
        "routing_norm": norm,
        "restore_weight_scale": router.restore_weight_scale,
        "original_top_k": router.original_top_k,
    }


def _mlp(mlp: Any) -> Settings:
    return {"activation": "silu" if mlp.activation_fn is F.silu else "gelu_pytorch_tanh"}


def _experts(moe: Any) -> Settings:
    return {"activation": "silu", "normalized_routing": bool(moe.router.normalize_expert_weights)}


_PARTS = {
    Attention: _attention,
    GatedDeltaNet: _delta_net,
    KimiDeltaAttention: _kda,
    FeedForward: _mlp,
    MoEBase: _experts,
}


def rotation(cos: Tensor, sin: Tensor) -> dict[str, Any]:
    """RoPE's frequencies and gain, from its tables for position 1 over half of the channels."""
    cos, sin = cos.double(), sin.double()
    return {
        "frequencies": torch.atan2(sin, cos).tolist(),
        "gain": float(torch.hypot(cos, sin).mean()),
    }


def _rope(rope: Any) -> dict[str, Any]:
    tables = rope.get_buffers(2, torch.device("cpu"))
    if tables.freqs_cis is not None:
        return rotation(tables.freqs_cis[1].real, tables.freqs_cis[1].imag)
    return rotation(tables.pos_cos[1].chunk(2)[0], tables.pos_sin[1].chunk(2)[0])
