"""Lazy attention masks. A full mask needs memory that grows with the square of the length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_FULL_MASK_SIZE = 1 << 22
"""A mask with more elements than this is built some rows at a time."""

_MIN_ROWS = 128

MaskRows = Callable[[int, int], Tensor]
"""A function that returns a mask's rows from `start` up to `stop`. It may omit later keys."""


@dataclass
class RowMask:
    """A lazy mask. Given one, `scaled_dot_product_attention` runs on some queries at a time."""

    rows: MaskRows

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return NotImplemented
        query, key, value = args
        options = dict(kwargs)
        lazy_mask = options.pop("attn_mask")
        num_queries = query.shape[-2]
        # Allocate the output once. Many small results between the masks would fragment the heap.
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        rows_per_step = max(_MIN_ROWS, MAX_FULL_MASK_SIZE // key.shape[-2])
        for start in range(0, num_queries, rows_per_step):
            stop = min(start + rows_per_step, num_queries)
            mask = lazy_mask.rows(start, stop)
            keys = _visible_keys(mask)
            output[..., start:stop, :] = func(
                query[..., start:stop, :],
                key[..., keys, :],
                value[..., keys, :],
                attn_mask=mask[..., keys],
                **options,
            )
        return output


def _visible_keys(mask: Tensor) -> slice:
    """Return the range of keys that any query in a boolean or additive mask can see."""
    visible = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
    indices = visible.flatten(0, -2).view(torch.uint8).amax(0).nonzero()
    if len(indices) == 0:
        return slice(1)
    return slice(int(indices[0]), int(indices[-1]) + 1)


def mask_of(rows: MaskRows, queries: int, keys: int) -> Any:
    """Return the full mask for these numbers of queries and keys, or a `RowMask` if it is large."""
    return rows(0, queries) if queries * keys <= MAX_FULL_MASK_SIZE else RowMask(rows)


def window_rows(window: int, device: Any) -> MaskRows:
    """Return the rows of a mask in which a query sees the last `window` tokens, with itself."""

    def rows(start: int, stop: int) -> Tensor:
        mask = torch.ones(1, 1, stop - start, stop, dtype=torch.bool, device=device)
        return mask.tril_(start).triu_(start - window + 1)

    return rows
