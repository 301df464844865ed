"""Attention masks made a few rows at a time, since a whole one grows with the length squared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

MOST_ENTRIES = 1 << 22
"""A mask of up to this size is made whole."""

_FEWEST_ROWS = 128

Rows = Callable[[int, int], Tensor]
"""Takes a first query and an end, and gives their rows. Keys past the rows' end are hidden."""


@dataclass
class RowMask:
    """Only `scaled_dot_product_attention` takes it, and then runs on some queries at a time."""

    rows: Rows

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return NotImplemented
        (query, key, value), options = args, dict(kwargs)
        mask, length = options.pop("attn_mask"), query.shape[-2]
        # Small results that were kept one by one would pin the heap between the masks.
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        height = max(_FEWEST_ROWS, MOST_ENTRIES // key.shape[-2])
        for start in range(0, length, height):
            rows = mask.rows(start, stop := min(start + height, length))
            visible = rows if rows.dtype == torch.bool else rows > torch.finfo(rows.dtype).min
            seen = visible.flatten(0, -2).view(torch.uint8).amax(0).nonzero()
            keys = slice(int(seen[0]), int(seen[-1]) + 1) if len(seen) else slice(1)
            parts = (query[..., start:stop, :], key[..., keys, :], value[..., keys, :])
            output[..., start:stop, :] = func(*parts, attn_mask=rows[..., keys], **options)
        return output


def mask_of(rows: Rows, queries: int, keys: int) -> Any:
    return rows(0, queries) if queries * keys <= MOST_ENTRIES else RowMask(rows)


def window_rows(window: int, device: Any) -> Rows:
    """Each query sees itself and the tokens before it, `window` in all."""

    def rows(start: int, stop: int) -> Tensor:
        every = torch.ones(1, 1, stop - start, stop, dtype=torch.bool, device=device)
        return every.tril_(start).triu_(start - window + 1)

    return rows
