"""Read the settings of a block from OLMo-core's built modules, independently of the converter."""

from typing import Any

import torch
from olmo_core.nn.attention import Attention, GatedDeltaNet
from olmo_core.nn.attention.kda import KimiDeltaAttention
from olmo_core.nn.feed_forward import FeedForward
from olmo_core.nn.moe import MoEBase
from olmo_core.nn.transformer import (
    LayerNormScaledTransformerBlock,
    MoEHybridReorderedNormTransformerBlock,
    MoEHybridTransformerBlock,
    MoEReorderedNormTransformerBlock,
    MoETransformerBlock,
    PeriNormTransformerBlock,
    ReorderedNormTransformerBlock,
    TransformerBlock,
)
from torch import Tensor
from torch.nn import functional as F

from olmo_hybrid_ref.config_classes import is_from_olmo_core

Settings = dict[str, Any]

_NORM_ORDERS = {
    TransformerBlock: "pre-norm",
    LayerNormScaledTransformerBlock: "pre-norm",
    MoETransformerBlock: "pre-norm",
    MoEHybridTransformerBlock: "pre-norm",
    MoEHybridReorderedNormTransformerBlock: "post-norm",
    ReorderedNormTransformerBlock: "post-norm",
    MoEReorderedNormTransformerBlock: "post-norm",
    PeriNormTransformerBlock: "peri-norm",
}


def is_fused(block: Any) -> bool:
    """Return whether a block is an `OLMoDDPTransformerBlock`, the block of OLMo 3.5."""
    # Compare the name, because the class is slow to import.
    return any(base.__name__ == "OLMoDDPTransformerBlock" for base in type(block).__mro__)


def block_settings(block: Any) -> Settings:
    """Return the settings that a block computes with, such as its norm order, as plain data."""
    settings: Settings = {}
    if type(block) in _NORM_ORDERS:
        settings["norm_order"] = _NORM_ORDERS[type(block)]
    # Nemotron's blocks have only one norm, and nGPT's have none.
    norm = getattr(block, "attention_norm", getattr(block, "norm", None))
    if norm is not None and hasattr(norm, "eps"):
        settings["norm_eps"] = norm.eps
    if is_fused(block):
        settings |= _fused(block)
    for part in block.children():
        for part_class, read_settings in _PARTS.items():
            # A user's subclass may not compute with the attributes that it inherits.
            if isinstance(part, part_class) and is_from_olmo_core(type(part)):
                settings |= read_settings(part)
    return settings


def _attention(mixer: Any) -> Settings:
    settings: Settings = {}
    if mixer.q_norm is not None:
        settings["qk_norm_eps"] = mixer.q_norm.eps
    # OLMo-core counts only the earlier tokens in a window, and uses -1 for no window.
    earlier_tokens = mixer.backend.window_size[0]
    return settings | {
        "window": None if earlier_tokens == -1 else earlier_tokens + 1,
        "rope": None if mixer.rope is None else _rope(mixer.rope),
        "score_scale": mixer.backend.scale or mixer.head_dim**-0.5,
        "attention_gate": None if mixer.gate is None else str(mixer.gate.granularity),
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
    if block.use_peri_norm:
        norm_order = "peri-norm"
    elif block.use_pre_norm:
        norm_order = "pre-norm"
    else:
        norm_order = "post-norm"
    settings = {"norm_order": norm_order, "activation": "silu"}
    router = block.routed_experts_router
    if router is None:
        return settings
    # A softmax over the chosen logits equals a softmax over all logits that is then normalized.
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
    norm = moe.router.normalize_expert_weights
    return {"activation": "silu", "normalized_routing": bool(norm), "routing_norm": norm}


_PARTS = {
    Attention: _attention,
    GatedDeltaNet: _delta_net,
    KimiDeltaAttention: _kda,
    FeedForward: _mlp,
    MoEBase: _experts,
}


def rotation(cos: Tensor, sin: Tensor) -> dict[str, Any]:
    """Return RoPE's frequencies and scale from `cos` and `sin` of position 1, one per frequency."""
    cos = cos.double()
    sin = sin.double()
    return {
        "frequencies": torch.atan2(sin, cos).tolist(),
        "gain": float(torch.hypot(cos, sin).mean()),
    }


def _rope(rope: Any) -> dict[str, Any]:
    buffers = rope.get_buffers(2, torch.device("cpu"))
    if buffers.freqs_cis is not None:
        return rotation(buffers.freqs_cis[1].real, buffers.freqs_cis[1].imag)
    return rotation(buffers.pos_cos[1].chunk(2)[0], buffers.pos_sin[1].chunk(2)[0])
