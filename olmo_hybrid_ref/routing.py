"""PyTorch versions of the Triton kernels that move tokens to and from their experts.

`indices` lists (token, choice) slots, numbered `token * top_k + choice`, sorted by expert.
`bins` holds the running total of slots for each expert.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def gather(x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int) -> Tensor:
    return x[indices // top_k]


def scatter(
    x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor, bins: Tensor, top_k: int
) -> Tensor:
    return _combine(x, indices, weights, top_k)


def binned_gather(x: Tensor, indices: Tensor, bins: Tensor, capacity: int, top_k: int) -> Tensor:
    """Every expert gets room for the busiest one's tokens, so that none is dropped."""
    expert, place = _places(indices, bins)
    binned = x.new_zeros(len(bins), int(place.max()) + 1, x.shape[-1])
    binned[expert, place] = x[indices // top_k]
    return binned


def binned_scatter(x: Tensor, indices: Tensor, weights: Tensor, bins: Tensor, top_k: int) -> Tensor:
    return _combine(x[_places(indices, bins)], indices, weights, top_k)


def _places(indices: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    """For each sorted slot, its expert and its place in that expert's queue."""
    order = torch.arange(len(indices), device=bins.device)
    expert = torch.bucketize(order, bins.long(), right=True)
    return expert, order - torch.cat([bins.new_zeros(1), bins])[expert]


def _combine(x: Tensor, indices: Tensor, weights: Tensor, top_k: int) -> Tensor:
    tokens = x.new_zeros(len(indices) // top_k, x.shape[-1])
    return tokens.index_add(0, indices // top_k, x * weights[indices, None])


def permute(inp: Tensor, routing_map: Tensor, **_: object) -> tuple[Tensor, Tensor]:
    """TransformerEngine's, for the fused blocks: tokens sorted by expert, and their slots."""
    indices = routing_map.flatten().argsort(stable=True)
    return inp[indices // routing_map.shape[1]], indices


def unpermute(inp: Tensor, row_id_map: Tensor, merging_probs: Tensor, **_: object) -> Tensor:
    weights = merging_probs.flatten().to(inp.dtype)
    return _combine(inp, row_id_map, weights, merging_probs.shape[1])


def grouped_product(
    a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool, **_: object
) -> Tensor:
    groups = zip(a.split(batch_sizes.tolist()), b if trans_b else b.mT, strict=True)
    return torch.cat([F.linear(tokens, matrix) for tokens, matrix in groups])
