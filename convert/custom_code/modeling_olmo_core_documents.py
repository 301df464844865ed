"""Which tokens of a batch belong together. Written by olmo-hybrid (Apache-2.0).

Callers mark padding and packed documents in several ways. `find_documents` turns all of them into
one `Documents`, which every mixer receives. This work is kept out of `torch.compile`, since it
branches on values and its shapes grow with each generated token.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionCacheLayerMixin

# A cache has no place for document boundaries, so they are kept in this attribute of it.
_LAST_START = "last_document_start"


class Documents(NamedTuple):
    """The padding and the document boundaries in one forward pass.

    Attributes:
        position_ids: (batch, length). The positions for RoPE, which may begin at any offset.
        padding_mask: (batch, length). True for real tokens. `None` if there is no padding.
        starts: (batch, length). True for a real token that must not see anything before it,
            cached or not. A row's first real token need not be marked. `None` if none is marked.
        past_length: The number of tokens in the cache, including padding.
        past_mask: (batch, past_length). True for the cached tokens that are real and belong to the
            last cached document. `None` if all of them do.
    """

    position_ids: Tensor
    padding_mask: Tensor | None = None
    starts: Tensor | None = None
    past_length: int = 0
    past_mask: Tensor | None = None

    def key_mask(self) -> Tensor:
        """Return `past_mask` followed by `padding_mask`, with ones in place of `None`."""
        batch_size, length = self.position_ids.shape
        mask = self.position_ids.new_ones(batch_size, self.past_length + length, dtype=torch.bool)
        if self.past_mask is not None:
            mask[:, : self.past_length] = self.past_mask
        if self.padding_mask is not None:
            mask[:, self.past_length :] = self.padding_mask
        return mask

    @torch.compiler.disable
    def count_earlier_tokens(self) -> Tensor:
        """Return, for each token, the number of real tokens before it in its document."""
        counts = self.key_mask().cumsum(-1)[:, self.past_length :] - 1
        if self.starts is not None:
            counts = counts - (counts * self.starts).cummax(-1).values
        return counts.clamp(min=0)


@torch.compiler.disable
def find_documents(
    inputs_embeds: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    cache: Cache | None,
    seq_idx: Tensor | None,
    cu_seq_lens: Tensor | None,
) -> Documents:
    """Return the documents in a model's inputs, and note in the cache where the last one starts.

    A new document starts where `position_ids` fails to increase, where `seq_idx` changes, at each
    offset in `cu_seq_lens`, and where `attention_mask` changes from one nonzero number to another.
    """
    batch_size, length = inputs_embeds.shape[:2]
    device = inputs_embeds.device
    past_length = _count_cached_tokens(cache)
    is_real = torch.ones(batch_size, length, dtype=torch.bool, device=device)
    starts = torch.zeros_like(is_real)
    past_mask = None

    if attention_mask is not None:
        _check_attention_mask(attention_mask, batch_size, length, past_length)
        attention_mask = attention_mask.to(device)
        is_real = attention_mask[:, -length:] != 0
        starts |= _differs_from_previous(attention_mask[:, -length:], is_real)
        if past_length:
            past_mask = attention_mask[:, :past_length] != 0
    if seq_idx is not None:
        starts |= _differs_from_previous(_per_token(seq_idx, is_real, "seq_idx"), is_real)
    if cu_seq_lens is not None:
        starts |= _starts_from_offsets(cu_seq_lens, is_real)
    if position_ids is not None:
        position_ids = _per_token(position_ids, is_real, "position_ids")
        previous, has_previous = _previous_real_values(position_ids, is_real)
        starts |= has_previous & (position_ids <= previous)
        if past_mask is not None:
            starts |= (position_ids == 0) & past_mask.any(-1, keepdim=True)
        elif past_length != 0:
            starts |= position_ids == 0
    starts &= is_real

    past_length = past_length or 0
    if cache is not None:
        past_mask = _hide_finished_documents(cache, past_mask, starts, past_length)
    documents = Documents(
        position_ids=torch.zeros_like(is_real, dtype=torch.long),
        padding_mask=None if is_real.all() else is_real,
        starts=starts if starts.any() else None,
        past_length=past_length,
        past_mask=None if past_mask is None or past_mask.all() else past_mask,
    )
    if position_ids is None:
        position_ids = documents.count_earlier_tokens()
    return documents._replace(position_ids=position_ids)


def _count_cached_tokens(cache: Cache | None) -> int | None:
    """Return the number of cached tokens, or `None` if the cache has some but cannot count them."""
    if cache is None:
        return 0
    has_state = False
    # A stage of a pipeline fills only its own layers of the cache, so any layer may be empty.
    for layer_idx, layer in enumerate(cache.layers):
        if isinstance(layer, CacheLayerMixin) and (length := int(layer.get_seq_length())):
            return length
        if isinstance(layer, LinearAttentionCacheLayerMixin):
            has_state = has_state or cache.has_previous_state(layer_idx)
    return None if has_state else 0


def _check_attention_mask(
    attention_mask: Tensor, batch_size: int, length: int, past_length: int | None
) -> None:
    shape = tuple(getattr(attention_mask, "shape", ()))
    if past_length is None:
        past_length = max(shape[-1] - length, 0) if shape else 0
    expected = (batch_size, past_length + length)
    if shape != expected:
        raise ValueError(
            f"attention_mask must be a tensor of shape {expected}, with an entry for each cached "
            f"and each new token, but its shape is {shape}. Mark packed documents by position_ids."
        )


def _per_token(values: Tensor, is_real: Tensor, name: str) -> Tensor:
    """Return `values` with one row for each row of the batch."""
    batch_size, length = is_real.shape
    if values.shape not in ((batch_size, length), (1, length), (length,)):
        raise ValueError(
            f"{name} must have the shape {(batch_size, length)}, not {tuple(values.shape)}."
        )
    return values.to(is_real.device).expand(batch_size, length)


def _previous_real_values(values: Tensor, is_real: Tensor) -> tuple[Tensor, Tensor]:
    """Return the value at the last real token before each token, and whether there is one."""
    indices = torch.arange(values.shape[1], device=values.device)
    last_real = torch.where(is_real, indices, -1).cummax(-1).values
    previous = F.pad(last_real[:, :-1], (1, 0), value=-1)
    return values.gather(1, previous.clamp(min=0)), previous >= 0


def _differs_from_previous(document_ids: Tensor, is_real: Tensor) -> Tensor:
    previous, has_previous = _previous_real_values(document_ids, is_real)
    return has_previous & (document_ids != previous)


def _starts_from_offsets(cu_seq_lens: Tensor, is_real: Tensor) -> Tensor:
    """Return the starts for flash attention's offsets, which count through the flattened batch."""
    offsets = cu_seq_lens.to(is_real.device).flatten()
    total = is_real.numel()
    if offsets[0] != 0 or offsets[-1] != total or (offsets.diff() < 0).any():
        raise ValueError(f"cu_seq_lens_q must rise from 0 to the number of tokens, {total}.")
    indices = torch.arange(total, device=is_real.device, dtype=offsets.dtype)
    document_ids = torch.bucketize(indices, offsets, right=True).view_as(is_real)
    return _differs_from_previous(document_ids, is_real)


def _hide_finished_documents(
    cache: Cache, past_mask: Tensor | None, starts: Tensor, past_length: int
) -> Tensor | None:
    """Return `past_mask` without the documents that ended in earlier calls, and note new starts."""
    last_start = getattr(cache, _LAST_START, None) if past_length else None
    if last_start is not None:
        if len(last_start) != len(starts) or (last_start > past_length).any():
            raise ValueError("A cache that holds packed documents cannot be cropped or resized.")
        is_current = torch.arange(past_length, device=starts.device) >= last_start[:, None]
        past_mask = is_current if past_mask is None else past_mask & is_current
    if starts.any():
        indices = past_length + torch.arange(starts.shape[1], device=starts.device)
        new_start = (indices * starts).amax(-1)
        last_start = new_start if last_start is None else last_start.maximum(new_start)
    setattr(cache, _LAST_START, last_start)
    return past_mask
