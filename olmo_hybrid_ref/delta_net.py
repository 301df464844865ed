"""PyTorch versions of the flash-linear-attention kernels that GatedDeltaNet and KDA call."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_L2_EPS = 1e-6


class GatedRmsNorm(nn.Module):
    def __init__(
        self,
        size: int,
        eps: float,
        activation: str = "swish",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.eps, self.activation = eps, activation
        self.weight = nn.Parameter(torch.ones(size, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        opened = {"swish": F.silu, "sigmoid": F.sigmoid}[self.activation](gate)
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps) * opened


def causal_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    cu_seqlens: Any = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """`x` is (batch, time, channels) and `weight` (channels, taps); the last tap is the present."""
    _one_document(cu_seqlens)
    length, taps = x.shape[1], weight.shape[1]
    padded, by_tap = F.pad(x, (0, 0, taps - 1, 0)), weight.T.contiguous()
    y = torch.zeros_like(x) if bias is None else bias.expand_as(x).clone()
    for tap in range(taps):
        y.addcmul_(padded[:, tap : tap + length], by_tap[tap])
    return (F.silu(y) if activation else y), None


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool,
    cu_seqlens: Any = None,
) -> tuple[Tensor, None]:
    """The recurrence itself, token by token, where every fast version works in chunks.

    `g` is one log-decay for each head, or for each key channel.
    S <- exp(g) S;  S <- S + beta k (v - k'S);  o = q'S / sqrt(key size)
    """
    _one_document(cu_seqlens)
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + _L2_EPS).sqrt() for x in (q, k))
    batch, length, heads, key_size = k.shape

    def by_time(x: Tensor) -> Tensor:
        return x.transpose(0, 1).reshape(length, batch * heads, 1, -1)

    state = v.new_zeros(batch * heads, key_size, v.shape[-1])
    outputs = []
    steps = (by_time(x) for x in (q / key_size**0.5, k, v, g.exp(), beta))
    for query, key, value, decay, strength in zip(*steps, strict=True):
        # Training needs every step's state; inference is much faster on just one.
        state = state * decay.mT if torch.is_grad_enabled() else state.mul_(decay.mT)
        correction = strength * (value - key @ state)
        update = torch.addcmul if torch.is_grad_enabled() else Tensor.addcmul_
        state = update(state, key.mT, correction)
        outputs.append(query @ state)
    return torch.stack(outputs).reshape(length, batch, heads, -1).transpose(0, 1).contiguous(), None


def kimi_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    use_qk_l2norm_in_kernel: bool,
    use_gate_in_kernel: bool,
    cu_seqlens: Any = None,
    use_experimental_kernels: bool = False,
) -> tuple[Tensor, None]:
    if use_gate_in_kernel:
        g = -A_log.float().exp()[:, None] * F.softplus(g.float() + dt_bias.view(g.shape[-2:]))
    output, _ = gated_delta_rule(
        q.float(), k.float(), v.float(), g, beta, use_qk_l2norm_in_kernel, cu_seqlens
    )
    return output.to(v.dtype), None


def _one_document(cu_seqlens: Any) -> None:
    if cu_seqlens is not None:
        raise NotImplementedError("The PyTorch kernels do not keep packed documents apart.")
