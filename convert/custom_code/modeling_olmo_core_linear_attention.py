"""Linear attention with the delta rule: GatedDeltaNet and Kimi Delta Attention (KDA).

Written by olmo-hybrid (Apache-2.0).

Each head has a state matrix S, from keys to values. Each token does three things with it:

    S = decay * S                                   forget
    S = S + outer(key, beta * (value - key @ S))    correct what S gives for this key
    output = query @ S                              read

GatedDeltaNet has one decay for each head. KDA has one for each key channel, which is a row of S.
On a GPU, in 16-bit types, the kernels of flash-linear-attention are used if it is installed.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedConfig, initialization
from transformers.activations import ACT2FN

from .configuration_olmo_core import DeltaRuleSettings
from .modeling_olmo_core_documents import Documents

# The tokens of a chunk are handled together by matrix products. A decay for each channel makes a
# long chunk more costly. Both sizes must be powers of two.
HEAD_DECAY_CHUNK_SIZE = 32
CHANNEL_DECAY_CHUNK_SIZE = 16
# The chunks of a segment are prepared together. A short segment stays in the processor's cache.
SEGMENT_SIZE = 256
# A log-decay below this counts as a decay of exactly zero. Float32 cannot see the difference in a
# sum, and products of such decays are denormal numbers, which are very slow on many CPUs.
MIN_LOG_DECAY = -40.0
# The log-decay of a document's first token. It is finite, so that it can be multiplied by zero.
FORGET_EVERYTHING = 2 * MIN_LOG_DECAY
FLA_MAX_KEY_HEAD_DIM = 256


def recompute_in_backward(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`, and keep only its arguments for the backward pass."""
    if torch.is_grad_enabled() and any(torch.is_tensor(arg) and arg.requires_grad for arg in args):
        return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)
    return function(*args)


def to_decay(log_decay: Tensor) -> Tensor:
    """Return `exp(log_decay)`, or zero where that is negligible."""
    # `exp` has a slow path for very negative numbers, and `exp2` has none.
    return torch.exp2(F.threshold(log_decay, MIN_LOG_DECAY, -math.inf) * math.log2(math.e))


def normalize_query_and_key(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Give each key the length 1, and each query the length `1 / sqrt(head_dim)`."""
    query_scale = torch.rsqrt(query.square().sum(-1, keepdim=True) + 1e-6)
    key_scale = torch.rsqrt(key.square().sum(-1, keepdim=True) + 1e-6)
    return query * (query_scale * query.shape[-1] ** -0.5), key * key_scale


def delta_rule_step(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply the delta rule to one token. The arguments are those of `chunked_delta_rule`."""
    query, key = normalize_query_and_key(query, key)
    state = state * to_decay(log_decay).mT
    correction = beta * (value - key @ state)
    state = torch.addcmul(state, key.mT, correction)
    return query @ state, state


def decayed_scores(query: Tensor, key: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """Return the query-key and key-key products within each chunk, with the decay in between.

    Entry (i, j) is `sum(x[i] * key[j] * decay[j + 1] * ... * decay[i])` for j < i, and zero
    otherwise. Log-decays are only ever added. The usual difference of two running sums loses most
    of its digits when a head forgets fast.
    """
    index = torch.arange(key.shape[-2], device=key.device)
    row, column = index[:, None], index[None, :]

    if log_decay.shape[-1] == 1:
        # All channels share the decay, so it can be applied after the product.
        earlier = column < row
        decay = to_decay((log_decay * earlier).cumsum(-2)) * earlier
        return (query @ key.mT) * decay, (key @ key.mT) * decay

    # Cut the chunk into blocks of 2, 4, 8... tokens. For exactly one block size, j is in the first
    # half of a block and i is in the second half. Their decay is then the decay from j to the
    # middle, times the decay from the middle to i, and each factor belongs to one token.
    query_key = key_key = key.new_zeros(())
    for level in range(int(math.log2(key.shape[-2]))):
        half = 2**level
        middle = row // (2 * half) * (2 * half) + half
        up_to_middle = (row < column) & (column < middle)
        from_middle = (middle <= column) & (column <= row)
        decay = to_decay((up_to_middle | from_middle).to(key.dtype) @ log_decay)
        decayed_key = key * decay
        pairs = ((middle <= row) & (middle - half <= column) & (column < middle)).to(key.dtype)
        query_key = torch.addcmul(query_key, (query * decay) @ decayed_key.mT, pairs)
        key_key = torch.addcmul(key_key, decayed_key @ decayed_key.mT, pairs)
    return query_key, key_key


def split_into_chunks(tensor: Tensor, chunk_size: int) -> Tensor:
    """Turn (batch, heads, length, dim) into (chunks, batch * heads, chunk_size, dim)."""
    # A token of zeros neither decays nor changes the state.
    if tensor.shape[2] % chunk_size:
        tensor = F.pad(tensor, (0, 0, 0, -tensor.shape[2] % chunk_size))
    chunks = tensor.unflatten(2, (-1, chunk_size)).movedim(2, 0)
    return chunks.contiguous().flatten(1, 2)


def delta_rule_segment(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply the delta rule to a few chunks. The arguments are those of `chunked_delta_rule`."""
    batch_size, num_heads, length, _ = value.shape
    chunk_size = HEAD_DECAY_CHUNK_SIZE if log_decay.shape[-1] == 1 else CHANNEL_DECAY_CHUNK_SIZE
    query = split_into_chunks(query, chunk_size)
    key = split_into_chunks(key, chunk_size)
    value = split_into_chunks(value, chunk_size)
    log_decay = split_into_chunks(log_decay, chunk_size).clamp(min=FORGET_EVERYTHING)
    beta = split_into_chunks(beta, chunk_size)
    query, key = normalize_query_and_key(query, key)

    # Whatever does not depend on the state is computed for all chunks at once.
    query_key, key_key = decayed_scores(query, key, log_decay)
    attention = query_key + torch.diag_embed((query * key).sum(-1))
    # A token's correction depends on the corrections before it, which is a triangular system.
    errors_to_corrections = torch.linalg.solve_triangular(
        beta * key_key, torch.diag_embed(beta.squeeze(-1)), upper=False, unitriangular=True
    )
    ones = log_decay.new_ones(chunk_size, chunk_size)
    decay_from_start = to_decay(ones.tril() @ log_decay)
    decay_to_end = to_decay(ones.triu(1) @ log_decay)
    # What a token reads has decayed since the chunk's start. What it writes decays until the end.
    chunks = zip(
        query * decay_from_start,
        key * decay_from_start,
        key * decay_to_end,
        value,
        attention,
        errors_to_corrections,
        decay_from_start[:, :, -1, :, None],
        strict=True,
    )

    state = state.flatten(0, 1)
    outputs = []
    for start_query, start_key, end_key, chunk_value, scores, solution, chunk_decay in chunks:
        errors = torch.baddbmm(chunk_value, start_key, state, alpha=-1)
        corrections = torch.bmm(solution, errors)
        outputs.append(torch.bmm(start_query, state).baddbmm_(scores, corrections))
        state = (chunk_decay * state).baddbmm_(end_key.mT, corrections)
    output = torch.cat(outputs, dim=1)[:, :length]
    return output.unflatten(0, (batch_size, num_heads)), state.unflatten(0, (batch_size, num_heads))


def chunked_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply the delta rule to a sequence, and return the outputs and the last state.

    Args:
        query: (batch, heads, length, key_head_dim), not yet normalized.
        key: The same shape, not yet normalized.
        value: (batch, heads, length, value_head_dim).
        log_decay: (batch, heads, length, 1 or key_head_dim), at most zero.
        beta: (batch, heads, length, 1).
        state: (batch, heads, key_head_dim, value_head_dim), before the first token.
    """
    segments = [
        tensor.split(SEGMENT_SIZE, dim=2) for tensor in (query, key, value, log_decay, beta)
    ]
    outputs = []
    for segment in zip(*segments, strict=True):
        output, state = recompute_in_backward(delta_rule_segment, *segment, state)
        outputs.append(output)
    return torch.cat(outputs, dim=2), state


def torch_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    starts: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Apply the delta rule in float32, and return the outputs and the last state.

    The arguments are those of `chunked_delta_rule`, but with the length before the heads. `starts`
    is (batch, length), and marks the tokens that begin with an empty state.
    """
    if starts is not None:
        log_decay = log_decay.masked_fill(starts[:, :, None, None], FORGET_EVERYTHING)
    inputs = [tensor.float().transpose(1, 2) for tensor in (query, key, value, log_decay, beta)]
    rule: Callable[..., Any] = delta_rule_step if query.shape[1] == 1 else chunked_delta_rule
    with torch.autocast(query.device.type, enabled=False):
        output, state = rule(*inputs, state)
    return output.transpose(1, 2), state


@functools.cache
def import_fla_kernels() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """Return flash-linear-attention's kernels for GatedDeltaNet and KDA, if it is installed."""
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # type: ignore[import-not-found]
        from fla.ops.kda import chunk_kda  # type: ignore[import-not-found]
    except ImportError:
        return None
    return chunk_gated_delta_rule, chunk_kda


def can_use_fla(key: Tensor, dtype: torch.dtype) -> bool:
    """Return whether flash-linear-attention should handle these keys of a model in `dtype`."""
    # Its kernels round float32 input to TF32, which moves the logits by more than 1e-3.
    is_16_bit = dtype in (torch.bfloat16, torch.float16)
    fits = key.shape[1] > 1 and key.shape[-1] <= FLA_MAX_KEY_HEAD_DIM
    return key.is_cuda and is_16_bit and fits and import_fla_kernels() is not None


def fla_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    starts: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Compute `torch_delta_rule` with the kernels of flash-linear-attention."""
    kernels = import_fla_kernels()
    if kernels is None:
        raise ImportError("flash-linear-attention is not installed.")
    chunk_gated_delta_rule, chunk_kda = kernels
    if log_decay.shape[-1] == 1:
        kernel, log_decay = chunk_gated_delta_rule, log_decay.squeeze(-1)
    else:
        kernel = chunk_kda
    kernel = functools.partial(kernel, output_final_state=True, use_qk_l2norm_in_kernel=True)
    inputs = [query, key, value, log_decay, beta.squeeze(-1)]
    if starts is None:
        return kernel(*inputs, initial_state=state)

    # The kernels take packed documents as one long row, with a state for each document.
    boundaries = starts.clone()
    boundaries[:, 0] = True
    cu_seqlens = F.pad(boundaries.flatten(), (0, 1), value=True).nonzero().squeeze(-1)
    document_ids = boundaries.flatten().cumsum(0).view_as(starts) - 1
    initial_states = state.new_zeros(len(cu_seqlens) - 1, *state.shape[1:])
    initial_states[document_ids[:, 0]] = state.masked_fill(starts[:, 0, None, None, None], 0)
    output, final_states = kernel(
        *(tensor.flatten(0, 1)[None] for tensor in inputs),
        initial_state=initial_states,
        cu_seqlens=cu_seqlens,
    )
    return output.reshape(value.shape), final_states[document_ids[:, -1]]


def take_tokens(tensor: Tensor, indices: Tensor) -> Tensor:
    """Return the tokens at `indices` (batch, count) from each row of `tensor`."""
    rows = torch.arange(tensor.shape[0], device=tensor.device)
    return tensor[rows[:, None], indices]


def causal_conv1d(
    inputs: Tensor, weight: Tensor, document_ids: Tensor | None, activation: str
) -> Tensor:
    """Convolve and activate in float32. The first `kernel_size` inputs are only earlier context."""
    kernel_size = weight.shape[-1]
    weights = weight.squeeze(1).T.float().contiguous().unbind()
    output = inputs[:, kernel_size:] * weights[-1]
    for lag in range(1, kernel_size):
        earlier = slice(kernel_size - lag, -lag)
        if document_ids is None:
            output.addcmul_(inputs[:, earlier], weights[-1 - lag])
        else:
            same_document = document_ids[:, earlier] == document_ids[:, kernel_size:]
            output.addcmul_(inputs[:, earlier] * weights[-1 - lag], same_document)
    return ACT2FN[activation](output)


def last_real_tokens(tensor: Tensor, padding_mask: Tensor | None, count: int) -> Tensor:
    """Return the last `count` real tokens of rows that begin with `count` tokens of context."""
    if padding_mask is None:
        return tensor[:, -count:]
    indices = padding_mask.sum(1, keepdim=True) + torch.arange(count, device=tensor.device)
    return take_tokens(tensor, indices)


class OlmoCoreCausalConv1d(nn.Conv1d):
    """A short convolution of each channel over time, which never reads across two documents."""

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__(channels, channels, kernel_size, groups=channels, bias=False)

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        state: Tensor | None,
        starts: Tensor | None,
        padding_mask: Tensor | None,
        activation: str,
    ) -> tuple[Tensor, Tensor]:
        """Return the activated output in float32, and the next state.

        Args:
            hidden_states: (batch, length, channels).
            state: The `kernel_size` inputs before these, with zeros for any of another document.
            starts: (batch, length), true at the first token of a document.
            padding_mask: (batch, length), true for real tokens. All padding must be on the right.
            activation: The name of the function that follows the convolution.
        """
        batch_size, _, channels = hidden_states.shape
        size = self.kernel_size[0]
        if state is None:
            state = hidden_states.new_zeros(batch_size, size, channels)
        inputs = torch.cat([state.to(hidden_states.dtype), hidden_states], dim=1)
        document_ids = None if starts is None else F.pad(starts.cumsum(1), (size, 0))[..., None]
        output = recompute_in_backward(causal_conv1d, inputs, self.weight, document_ids, activation)

        state = last_real_tokens(inputs, padding_mask, size)
        if document_ids is not None:
            state_ids = last_real_tokens(document_ids, padding_mask, size)
            state = state * (state_ids == state_ids[:, -1:])
        return output, state


def gated_rms_norm(
    hidden_states: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str
) -> Tensor:
    """Normalize and gate in float32. The result has the gate's type."""
    normed = F.rms_norm(hidden_states.float(), weight.shape, weight.float(), eps)
    return (normed * ACT2FN[activation](gate.float())).to(gate.dtype)


class OlmoCoreRMSNormGated(nn.Module):
    """An RMS norm whose output is multiplied by an activated gate."""

    def __init__(self, hidden_size: int, eps: float, activation: str) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size))
        self.variance_epsilon = eps
        self.activation = activation

    def init_parameters(self, std: float) -> None:
        initialization.ones_(self.weight)

    def forward(self, hidden_states: Tensor, gate: Tensor) -> Tensor:
        return recompute_in_backward(
            gated_rms_norm, hidden_states, gate, self.weight, self.variance_epsilon, self.activation
        )


class OlmoCoreLinearAttention(nn.Module):
    """What GatedDeltaNet and KDA share. They differ in how they compute their three gates."""

    A_log: nn.Parameter
    dt_bias: nn.Parameter
    o_norm: OlmoCoreRMSNormGated

    def __init__(
        self, config: PreTrainedConfig, settings: DeltaRuleSettings, layer_idx: int
    ) -> None:
        super().__init__()
        self.layer_idx = layer_idx
        self.hidden_size = config.hidden_size
        self.num_key_heads = settings.num_key_heads
        self.num_value_heads = settings.num_value_heads
        self.key_head_dim = settings.key_head_dim
        self.value_head_dim = settings.value_head_dim
        self.key_dim = self.num_key_heads * self.key_head_dim
        self.value_dim = self.num_value_heads * self.value_head_dim
        self.allow_neg_eigval = settings.allow_neg_eigval
        self.activation = settings.conv_activation

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.q_conv1d = OlmoCoreCausalConv1d(self.key_dim, settings.conv_size)
        self.k_conv1d = OlmoCoreCausalConv1d(self.key_dim, settings.conv_size)
        self.v_conv1d = OlmoCoreCausalConv1d(self.value_dim, settings.conv_size)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def init_parameters(self, std: float) -> None:
        """Draw decay rates between 1 and 16, and time steps between 0.001 and 0.1."""
        rates = torch.empty_like(self.A_log, dtype=torch.float32).uniform_(1, 16)
        initialization.copy_(self.A_log, rates.log())
        log_steps = torch.empty_like(self.dt_bias, dtype=torch.float32)
        steps = log_steps.uniform_(math.log(0.001), math.log(0.1)).exp()
        # This is the inverse of softplus.
        initialization.copy_(self.dt_bias, steps.expm1().log())

    def project_gates(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits of the decay, of beta and of the output gate."""
        raise NotImplementedError

    def forward(
        self, hidden_states: Tensor, documents: Documents, cache: Cache | None = None, **kwargs: Any
    ) -> Tensor:
        starts, padding_mask = documents.starts, documents.padding_mask
        if padding_mask is None:
            return self.mix(hidden_states, starts, padding_mask, cache)

        # Padding may hold anything, and multiplying by zero would not remove an overflow.
        hidden_states = hidden_states.masked_fill(~padding_mask[..., None], 0)
        # Move all padding to the right, so that it is never between the tokens of a convolution.
        order = (~padding_mask).argsort(dim=1, stable=True)
        if starts is not None:
            starts = take_tokens(starts, order)
        padding_mask = take_tokens(padding_mask, order)
        output = self.mix(take_tokens(hidden_states, order), starts, padding_mask, cache)
        return take_tokens(output, order.argsort(dim=1))

    def mix(
        self,
        hidden_states: Tensor,
        starts: Tensor | None,
        padding_mask: Tensor | None,
        cache: Cache | None,
    ) -> Tensor:
        """Compute the layer's output for rows that have padding only on the right."""
        # Read this first: once the convolution is updated, the cache reports a previous state.
        state = None if cache is None else cache.get_recurrent_state(self.layer_idx)
        query, key, value = self.project_and_convolve(hidden_states, starts, padding_mask, cache)
        decay_logits, beta_logits, output_gate = self.project_gates(hidden_states)

        decay_rate = self.A_log.float().exp()[:, None]
        time_step = F.softplus(decay_logits.float() + self.dt_bias.float())
        log_decay = -decay_rate * time_step.unflatten(-1, (len(decay_rate), -1))
        beta = beta_logits.float().sigmoid()[..., None]
        if self.allow_neg_eigval:
            beta = beta * 2
        if padding_mask is not None:
            log_decay = log_decay * padding_mask[:, :, None, None]
            beta = beta * padding_mask[:, :, None, None]

        query = self.repeat_for_value_heads(query)
        key = self.repeat_for_value_heads(key)
        log_decay = self.repeat_for_value_heads(log_decay)
        beta = self.repeat_for_value_heads(beta)
        if state is None:
            head_dims = (self.key_head_dim, self.value_head_dim)
            state = beta.new_zeros(len(hidden_states), self.num_value_heads, *head_dims)
        elif torch.is_grad_enabled():
            # The cache overwrites its tensor, and the backward pass needs the old values.
            state = state.clone()

        dtype = output_gate.dtype
        if can_use_fla(key, dtype):
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
            output, state = fla_delta_rule(query, key, value, log_decay, beta, state, starts)
        else:
            output, state = torch_delta_rule(query, key, value, log_decay, beta, state, starts)
        if cache is not None:
            cache.update_recurrent_state(state, self.layer_idx)

        output = self.o_norm(output, output_gate.unflatten(-1, (-1, self.value_head_dim)))
        return self.o_proj(output.flatten(-2))

    def project_and_convolve(
        self,
        hidden_states: Tensor,
        starts: Tensor | None,
        padding_mask: Tensor | None,
        cache: Cache | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return queries, keys and values as (batch, length, heads, head_dim), in float32."""
        query = self.q_proj(hidden_states)
        key = self.k_proj(hidden_states)
        value = self.v_proj(hidden_states)

        # The cache holds the three states side by side, as (batch, channels, kernel_size).
        query_state = key_state = value_state = None
        if cache is not None and (cached := cache.get_conv_state(self.layer_idx)) is not None:
            sizes = [query.shape[-1], key.shape[-1], value.shape[-1]]
            # A cache that records its past also has older windows.
            cached = cached[..., -self.q_conv1d.kernel_size[0] :]
            query_state, key_state, value_state = cached.mT.split(sizes, dim=-1)
        query, query_state = self.q_conv1d(
            query, query_state, starts, padding_mask, self.activation
        )
        key, key_state = self.k_conv1d(key, key_state, starts, padding_mask, self.activation)
        value, value_state = self.v_conv1d(
            value, value_state, starts, padding_mask, self.activation
        )
        if cache is not None:
            # A full window of new inputs replaces the cached one.
            window = torch.cat([query_state, key_state, value_state], dim=-1).mT
            cache.update_conv_state(window, self.layer_idx, conv_kernel_size=window.shape[-1])

        return (
            query.unflatten(-1, (-1, self.key_head_dim)),
            key.unflatten(-1, (-1, self.key_head_dim)),
            value.unflatten(-1, (-1, self.value_head_dim)),
        )

    def repeat_for_value_heads(self, tensor: Tensor) -> Tensor:
        """Repeat each head of (batch, length, heads, dim) for the value heads that share it."""
        repeats = self.num_value_heads // tensor.shape[2]
        return tensor if repeats == 1 else tensor.repeat_interleave(repeats, dim=2)


class OlmoCoreGatedDeltaNet(OlmoCoreLinearAttention):
    """GatedDeltaNet (https://arxiv.org/abs/2412.06464), which has one decay for each head."""

    def __init__(
        self, config: PreTrainedConfig, settings: DeltaRuleSettings, layer_idx: int
    ) -> None:
        super().__init__(config, settings, layer_idx)
        self.a_proj = nn.Linear(self.hidden_size, self.num_value_heads, bias=False)
        self.b_proj = nn.Linear(self.hidden_size, self.num_value_heads, bias=False)
        self.g_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.A_log = nn.Parameter(torch.zeros(self.num_value_heads))
        self.dt_bias = nn.Parameter(torch.zeros(self.num_value_heads))
        self.o_norm = OlmoCoreRMSNormGated(self.value_head_dim, settings.norm_eps, "silu")

    def project_gates(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.a_proj(hidden_states), self.b_proj(hidden_states), self.g_proj(hidden_states)


class OlmoCoreKimiDeltaAttention(OlmoCoreLinearAttention):
    """KDA (https://arxiv.org/abs/2510.26692), which has one decay for each key channel."""

    def __init__(
        self, config: PreTrainedConfig, settings: DeltaRuleSettings, layer_idx: int
    ) -> None:
        super().__init__(config, settings, layer_idx)
        self.f_proj_1 = nn.Linear(self.hidden_size, self.value_head_dim, bias=False)
        self.f_proj_2 = nn.Linear(self.value_head_dim, self.key_dim, bias=False)
        self.beta_proj = nn.Linear(self.hidden_size, self.num_key_heads, bias=False)
        self.g_proj_1 = nn.Linear(self.hidden_size, self.value_head_dim, bias=False)
        self.g_proj_2 = nn.Linear(self.value_head_dim, self.value_dim, bias=True)
        self.A_log = nn.Parameter(torch.zeros(self.num_key_heads))
        self.dt_bias = nn.Parameter(torch.zeros(self.key_dim))
        self.o_norm = OlmoCoreRMSNormGated(self.value_head_dim, settings.norm_eps, "sigmoid")

    def project_gates(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        decay_logits = self.f_proj_2(self.f_proj_1(hidden_states))
        output_gate = self.g_proj_2(self.g_proj_1(hidden_states))
        return decay_logits, self.beta_proj(hidden_states), output_gate
