"""flash-attn's two functions in PyTorch, so that transformers' code around them runs on a CPU."""

from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import modeling_flash_attention_utils as flash_utils


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    """Attend over tensors of shape (batch, length, heads, head_dim)."""
    # flash-attn aligns the last query with the last key.
    query_positions = torch.arange(k.shape[1] - q.shape[1], k.shape[1])
    distances = query_positions[:, None] - torch.arange(k.shape[1])
    visible = torch.ones_like(distances, dtype=torch.bool)
    if causal:
        visible &= distances >= 0
    if window_size[0] >= 0:
        visible &= distances <= window_size[0]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    output = scaled_dot_product_attention(
        q, k, v, visible, dropout_p, scale=softmax_scale, enable_gqa=True
    )
    return output.transpose(1, 2).contiguous()


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
):
    """Attend within each sequence, over tensors of shape (tokens, heads, head_dim)."""
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
    assert cu_seqlens_q.diff().max() <= max_seqlen_q and cu_seqlens_k.diff().max() <= max_seqlen_k
    outputs = []
    for queries, keys in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        inputs = q[None, slice(*queries)], k[None, slice(*keys)], v[None, slice(*keys)]
        outputs.append(flash_attn_func(*inputs, dropout_p, softmax_scale, causal, window_size)[0])
    return torch.cat(outputs)


def use_fake_flash_attention(model, monkeypatch):
    """Switch a loaded model to `flash_attention_2`, with the functions above as its kernels."""
    assert model._supports_flash_attn
    functions = (
        flash_attn_func,
        flash_attn_varlen_func,
        None,
        flash_utils._pad_input,
        flash_utils._unpad_input,
    )
    monkeypatch.setattr(flash_utils, "_lazy_imports", lambda *args, **kwargs: functions)
    monkeypatch.setattr(flash_utils, "_loaded_implementation", None)
    # `set_attn_implementation` would look for a GPU.
    model.config._attn_implementation = "flash_attention_2"
