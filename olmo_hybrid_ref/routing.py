"""PyTorch versions of the GPU kernels that move tokens to and from their experts.

The arguments are those of the kernels. A slot is one of a token's `top_k` choices, and has the
number `token * top_k + choice`. `indices` lists the slots, sorted by expert. `bins` has the
cumulative number of slots for each expert.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def gather(x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int) -> Tensor:
    """Return a copy of each slot's token, sorted by expert."""
    return x[indices // top_k]


def scatter(
    x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor, bins: Tensor, top_k: int
) -> Tensor:
    """Return, for each token, the weighted sum of its experts' outputs."""
    return _combine(x, indices, weights, top_k)


def binned_gather(x: Tensor, indices: Tensor, bins: Tensor, capacity: int, top_k: int) -> Tensor:
    """Return one batch of tokens for each expert. `capacity` is ignored, so none is dropped."""
    expert, position = _experts_and_positions(indices, bins)
    binned = x.new_zeros(len(bins), int(position.max()) + 1, x.shape[-1])
    binned[expert, position] = x[indices // top_k]
    return binned


def binned_scatter(x: Tensor, indices: Tensor, weights: Tensor, bins: Tensor, top_k: int) -> Tensor:
    """Like `scatter`, for the batches that `binned_gather` returns."""
    return _combine(x[_experts_and_positions(indices, bins)], indices, weights, top_k)


def _experts_and_positions(indices: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sorted slot's expert, and its position in that expert's batch."""
    order = torch.arange(len(indices), device=bins.device)
    expert = torch.bucketize(order, bins.long(), right=True)
    return expert, order - torch.cat([bins.new_zeros(1), bins])[expert]


def _combine(x: Tensor, indices: Tensor, weights: Tensor, top_k: int) -> Tensor:
    tokens = x.new_zeros(len(indices) // top_k, x.shape[-1])
    return tokens.index_add(0, indices // top_k, x * weights[indices, None])


def permute(inp: Tensor, routing_map: Tensor, **_: object) -> tuple[Tensor, Tensor]:
    """Return the tokens sorted by expert, and their slots, as TransformerEngine does."""
    indices = routing_map.flatten().argsort(stable=True)
    return inp[indices // routing_map.shape[1]], indices


def unpermute(inp: Tensor, row_id_map: Tensor, merging_probs: Tensor, **_: object) -> Tensor:
    """Undo `permute`, and return the weighted sum of each token's experts."""
    weights = merging_probs.flatten().to(inp.dtype)
    return _combine(inp, row_id_map, weights, merging_probs.shape[1])


def grouped_product(
    a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool, **_: object
) -> Tensor:
    """Multiply each expert's rows of `a` by that expert's matrix in `b`."""
    groups = zip(a.split(batch_sizes.tolist()), b if trans_b else b.mT, strict=True)
    return torch.cat([F.linear(tokens, matrix) for tokens, matrix in groups])
