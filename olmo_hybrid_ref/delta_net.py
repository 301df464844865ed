"""PyTorch versions of the flash-linear-attention kernels that GatedDeltaNet and KDA call."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

_L2_EPS = 1e-6
_TOKENS_PER_CHECKPOINT = 32


class GatedRmsNorm(nn.Module):
    """Replaces `fla.modules.FusedRMSNormGated`: an RMS norm times an activated gate."""

    def __init__(
        self,
        size: int,
        eps: float,
        activation: str = "swish",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.activation = activation
        self.weight = nn.Parameter(torch.ones(size, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        activated_gate = {"swish": F.silu, "sigmoid": F.sigmoid}[self.activation](gate)
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps) * activated_gate


def causal_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    cu_seqlens: Any = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Apply a depthwise causal convolution, as `causal_conv1d` does.

    `x` has the shape (batch, time, channels), and `weight` has (channels, kernel_size). The last
    column of `weight` multiplies the current token.
    """
    _require_one_document(cu_seqlens)
    seq_len = x.shape[1]
    kernel_size = weight.shape[1]
    padded = F.pad(x, (0, 0, kernel_size - 1, 0))
    columns = weight.T.contiguous()
    output = torch.zeros_like(x) if bias is None else bias.expand_as(x).clone()
    for offset in range(kernel_size):
        output.addcmul_(padded[:, offset : offset + seq_len], columns[offset])
    if activation:
        output = F.silu(output)
    return output, None


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool,
    cu_seqlens: Any = None,
) -> tuple[Tensor, None]:
    """Compute the gated delta rule one token at a time. The fast kernels work in chunks instead.

    `g` is the log of the decay, for each head or for each key channel. For each token:

        state = exp(g) * state
        state = state + beta * k @ (v - k.T @ state)
        output = q.T @ state / sqrt(key_dim)
    """
    _require_one_document(cu_seqlens)
    if use_qk_l2norm_in_kernel:
        q = _l2_normalize(q)
        k = _l2_normalize(k)
    batch_size, seq_len, num_heads, key_dim = k.shape

    def time_first(x: Tensor) -> Tensor:
        return x.transpose(0, 1).reshape(seq_len, batch_size * num_heads, 1, -1)

    inputs = [time_first(x) for x in (q / key_dim**0.5, k, v, g.exp(), beta)]
    state = v.new_zeros(batch_size * num_heads, key_dim, v.shape[-1])
    if torch.is_grad_enabled():
        # Autograd would keep the state of every token. This keeps a few, and recomputes the rest.
        pieces = []
        for chunk in zip(*(x.split(_TOKENS_PER_CHECKPOINT) for x in inputs), strict=True):
            piece, state = checkpoint(
                _recurrence, state, *chunk, use_reentrant=False, preserve_rng_state=False
            )
            pieces.append(piece)
        output = torch.cat(pieces)
    else:
        output, _ = _recurrence(state, *inputs)
    output = output.reshape(seq_len, batch_size, num_heads, -1)
    return output.transpose(0, 1).contiguous(), None


def _recurrence(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output of each token, and the last state. The inputs have time first."""
    outputs = []
    for query, key, value, decay, strength in zip(*inputs, strict=True):
        # Training needs the state of every step. Inference is much faster in place.
        if torch.is_grad_enabled():
            state = state * decay.mT
            state = torch.addcmul(state, key.mT, strength * (value - key @ state))
        else:
            state.mul_(decay.mT)
            state.addcmul_(key.mT, strength * (value - key @ state))
        outputs.append(query @ state)
    return torch.stack(outputs), state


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
    """Compute Kimi Delta Attention: the gated delta rule with a decay for each key channel."""
    if use_gate_in_kernel:
        g = -A_log.float().exp()[:, None] * F.softplus(g.float() + dt_bias.view(g.shape[-2:]))
    output, _ = gated_delta_rule(
        q.float(), k.float(), v.float(), g, beta, use_qk_l2norm_in_kernel, cu_seqlens
    )
    return output.to(v.dtype), None


def _l2_normalize(x: Tensor) -> Tensor:
    return x / (x.square().sum(-1, keepdim=True) + _L2_EPS).sqrt()


def _require_one_document(cu_seqlens: Any) -> None:
    if cu_seqlens is not None:
        raise NotImplementedError("The PyTorch kernels do not keep packed documents apart.")
