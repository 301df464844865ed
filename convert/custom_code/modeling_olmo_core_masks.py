"""Attention masks for padded and packed rows. Written by olmo-hybrid (Apache-2.0).

transformers' `create_causal_mask` separates packed documents only without a cache and without
padding, and it knows one window for the whole model. So this calls the mask interface directly.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache
from transformers.masking_utils import (
    ALL_MASK_ATTENTION_FUNCTIONS,
    causal_mask_function,
    sliding_window_causal_mask_function,
)
from transformers.utils.generic import is_flash_attention_requested

from .modeling_olmo_core_documents import Documents


@torch.compiler.disable
def create_attention_arguments(
    config: PreTrainedConfig,
    hidden_states: Tensor,
    documents: Documents,
    cache: Cache | None,
    layer_idx: int,
    sliding_window: int | None,
) -> dict[str, Any]:
    """Return the arguments that tell a layer's attention function which tokens it may see."""
    batch_size, length = hidden_states.shape[:2]
    kv_length, kv_offset = (length, 0) if cache is None else cache.get_mask_sizes(length, layer_idx)
    has_hidden_keys = documents.padding_mask is not None or documents.past_mask is not None
    is_packed = documents.starts is not None
    is_static = cache is not None and cache.is_compileable

    implementation = config._attn_implementation
    if implementation not in ALL_MASK_ATTENTION_FUNCTIONS:
        if has_hidden_keys or is_packed:
            raise ValueError(
                f"The attention implementation {implementation!r} takes no mask, so it cannot "
                "handle padding or packed documents. Use attn_implementation='sdpa'."
            )
        return {"attention_mask": None}
    if is_packed and is_flash_attention_requested(config):
        if kv_length != length:
            raise ValueError(
                "Flash attention cannot add packed documents to a static cache or a cache that is "
                "in use. Use attn_implementation='sdpa'."
            )
        return _flash_attention_offsets(documents)

    needs_first_keys = is_packed or (has_hidden_keys and sliding_window is not None)
    mask_function: Callable[..., Any]
    if needs_first_keys:
        first_keys = _first_visible_keys(documents, sliding_window)
        if (first_keys < kv_offset).any():
            raise ValueError(
                "The cache has dropped tokens that the sliding window needs, because padding "
                "follows real tokens. Pad only on the left, and start with an empty cache."
            )
        mask_function = _range_mask_function(first_keys, documents.past_length)
    elif sliding_window is not None:
        mask_function = sliding_window_causal_mask_function(sliding_window)
    else:
        mask_function = causal_mask_function
    mask = ALL_MASK_ATTENTION_FUNCTIONS[implementation](
        batch_size=batch_size,
        q_length=length,
        kv_length=kv_length,
        q_offset=documents.past_length,
        kv_offset=kv_offset,
        mask_function=mask_function,
        # A static cache has empty slots, which the mask must hide.
        attention_mask=documents.key_mask() if has_hidden_keys or is_static else None,
        allow_is_causal_skip=not needs_first_keys and not is_static,
        local_size=sliding_window,
        dtype=hidden_states.dtype,
        device=hidden_states.device,
        config=config,
    )
    return {"attention_mask": mask}


def _first_visible_keys(documents: Documents, sliding_window: int | None) -> Tensor:
    """Return the index of the first key that each token sees. A window counts only real tokens."""
    num_earlier = documents.count_earlier_tokens()
    if sliding_window is not None:
        num_earlier = num_earlier.clamp(max=sliding_window - 1)
    counts = documents.key_mask().cumsum(-1)
    first_keys = torch.searchsorted(counts, counts[:, documents.past_length :] - num_earlier)
    if documents.padding_mask is not None:
        # Padding needs no keys at all.
        first_keys = first_keys.masked_fill(~documents.padding_mask, counts.shape[1])
    return first_keys


def _range_mask_function(first_keys: Tensor, past_length: int) -> Callable[..., Tensor]:
    """Return a mask function by which each token sees the keys from `first_keys` up to itself."""
    first_keys = F.pad(first_keys, (past_length, 0))

    def is_visible(batch_idx: Tensor, head_idx: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx >= first_keys[batch_idx, q_idx]) & (kv_idx <= q_idx)

    return is_visible


def _flash_attention_offsets(documents: Documents) -> dict[str, Any]:
    """Return where each document, and each run of padding, starts in the flattened batch."""
    is_real = documents.key_mask()
    follows_real = F.pad(is_real[:, :-1], (1, 0), value=False)
    starts_document = is_real & (documents.count_earlier_tokens() == 0)
    if (is_real & ~follows_real & ~starts_document).any():
        raise ValueError(
            "Flash attention cannot skip padding inside a packed document. "
            "Move the padding to the end of the row, or use attn_implementation='sdpa'."
        )
    is_boundary = starts_document | (~is_real & follows_real)
    is_boundary[:, 0] = True
    offsets = is_boundary.flatten().nonzero().flatten()
    offsets = F.pad(offsets, (0, 1), value=is_boundary.numel()).int()
    max_length = int(offsets.diff().max())
    return {
        "attention_mask": None,
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": max_length,
        "max_length_k": max_length,
    }
