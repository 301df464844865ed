"""What a built block really computes with, as plain data."""

from typing import Any

import torch
from olmo_core.nn.attention import GatedDeltaNet
from olmo_core.nn.transformer import MoEReorderedNormTransformerBlock, ReorderedNormTransformerBlock
from torch import Tensor
from torch.nn import functional as F


def block_settings(block: Any) -> dict[str, Any]:
    post_norm = isinstance(block, ReorderedNormTransformerBlock | MoEReorderedNormTransformerBlock)
    activation = block.feed_forward.activation_fn if hasattr(block, "feed_forward") else F.silu
    mixer = block.attention
    settings = {
        "norm_order": "post-norm" if post_norm else "pre-norm",
        "norm_eps": block.attention_norm.eps,
        "activation": "silu" if activation is F.silu else "gelu_pytorch_tanh",
    }
    if isinstance(mixer, GatedDeltaNet):
        return settings | {
            "conv_activation": mixer.q_conv1d.activation,
            "output_norm_eps": mixer.o_norm.eps,
            "negative_eigenvalues": mixer.allow_neg_eigval,
        }
    if mixer.q_norm is not None:
        settings["qk_norm_eps"] = mixer.q_norm.eps
    reach = mixer.backend.window_size[0]
    return settings | {
        "window": None if reach == -1 else reach + 1,
        "rope": mixer.rope and _rope(mixer.rope),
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
