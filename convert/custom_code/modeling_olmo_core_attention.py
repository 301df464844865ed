"""Softmax attention and rotary position embeddings. Written by olmo-hybrid (Apache-2.0)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig
from transformers import initialization as init
from transformers.cache_utils import Cache
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .configuration_olmo_core import AttentionSettings, OlmoCoreBaseConfig
from .modeling_olmo_core_documents import Documents
from .modeling_olmo_core_norms import build_norm


class OlmoCoreRotaryEmbedding(nn.Module):
    """The cosines and sines of one layer's RoPE, in float32."""

    def __init__(self, config: OlmoCoreBaseConfig, settings: AttentionSettings) -> None:
        super().__init__()
        self.rope_parameters = {"rope_type": "default", **(settings.rope_parameters or {})}
        self.rope_type = self.rope_parameters["rope_type"]
        if self.rope_type != "default" and self.rope_type not in ROPE_INIT_FUNCTIONS:
            raise ValueError(f"transformers has no RoPE of type {self.rope_type!r}.")
        if self.rope_parameters.get("rope_theta") is None:
            raise ValueError("rope_parameters needs a rope_theta.")
        # transformers computes the frequencies from a config, and each layer may have its own.
        self.rope_config = PreTrainedConfig()
        self.rope_config.update(
            {
                "rope_parameters": self.rope_parameters,
                "max_position_embeddings": config.max_position_embeddings,
                "hidden_size": config.hidden_size,
                "num_attention_heads": settings.num_heads,
                "head_dim": settings.head_dim,
            }
        )
        # This is not a buffer, since `model.to(torch.bfloat16)` would round a buffer.
        self.inv_freq, self.attention_scaling = self._compute_frequencies()

    def _compute_frequencies(self, seq_len: int | None = None) -> tuple[Tensor, float]:
        # The model may be under construction on the meta device.
        with torch.device("cpu"):
            if self.rope_type != "default":
                return ROPE_INIT_FUNCTIONS[self.rope_type](self.rope_config, seq_len=seq_len)
            fraction = self.rope_parameters.get("partial_rotary_factor", 1.0)
            rotary_dim = int(self.rope_config.head_dim * fraction)
            exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
            return 1.0 / self.rope_parameters["rope_theta"] ** exponents, 1.0

    def forward(self, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines, each of shape (batch, length, rotary_dim)."""
        inv_freq, scaling = self.inv_freq, self.attention_scaling
        if self.rope_type in ("dynamic", "longrope"):
            inv_freq, scaling = self._compute_frequencies(int(position_ids.max()) + 1)
        inv_freq = inv_freq.to(position_ids.device, non_blocking=True)
        angles = position_ids[..., None] * inv_freq.repeat(2)
        return angles.cos() * scaling, angles.sin() * scaling


def apply_rotary_embedding(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first `rotary_dim` channels of `states`, which is (batch, heads, length, dim)."""
    rotary_dim = cos.shape[-1]
    rotated = states[..., :rotary_dim]
    first_half, second_half = rotated.chunk(2, dim=-1)
    quarter_turn = torch.cat([-second_half, first_half], dim=-1)
    rotated = (rotated * cos[:, None] + quarter_turn * sin[:, None]).to(states.dtype)
    if rotary_dim == states.shape[-1]:
        return rotated
    return torch.cat([rotated, states[..., rotary_dim:]], dim=-1)


def eager_attention_forward(
    module: "OlmoCoreAttention",
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Return the output, (batch, length, heads, head_dim), and the attention weights."""
    key = key.repeat_interleave(module.num_key_value_groups, dim=1)
    value = value.repeat_interleave(module.num_key_value_groups, dim=1)
    scores = query @ key.mT * scaling
    if attention_mask is not None:
        scores = scores + attention_mask
    weights = scores.softmax(-1, dtype=torch.float32).to(value.dtype)
    weights = F.dropout(weights, dropout, training=module.training)
    return (weights @ value).transpose(1, 2).contiguous(), weights


class OlmoCoreAttention(nn.Module):
    """Grouped-query attention, with optional QK norm, RoPE, window, scalable softmax and gate."""

    def __init__(
        self, config: OlmoCoreBaseConfig, settings: AttentionSettings, layer_idx: int
    ) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer_idx
        self.is_causal = True
        self.head_dim = settings.head_dim
        self.num_key_value_groups = settings.num_heads // settings.num_key_value_heads
        self.scaling = (settings.query_pre_attn_scalar or settings.head_dim) ** -0.5
        self.sliding_window = settings.sliding_window
        self.qk_norm_per_head = settings.qk_norm_per_head
        self.gate_type = settings.gate

        query_size = settings.num_heads * settings.head_dim
        key_size = settings.num_key_value_heads * settings.head_dim
        self.q_proj = nn.Linear(config.hidden_size, query_size, bias=settings.bias)
        self.k_proj = nn.Linear(config.hidden_size, key_size, bias=settings.bias)
        self.v_proj = nn.Linear(config.hidden_size, key_size, bias=settings.bias)
        self.q_norm = _build_qk_norm(settings, settings.num_heads)
        self.k_norm = _build_qk_norm(settings, settings.num_key_value_heads)
        self.rotary_emb = None
        if settings.rope_parameters is not None:
            # trf-ignore: TRF050 (in OLMo-core, each layer may have a RoPE of its own)
            self.rotary_emb = OlmoCoreRotaryEmbedding(config, settings)
        self.ssmax_scale = None
        if settings.scalable_softmax:
            self.ssmax_scale = nn.Parameter(torch.ones(settings.num_heads))
        self.g_proj = None
        if settings.gate is not None:
            gate_size = settings.num_heads if settings.gate == "headwise" else query_size
            self.g_proj = nn.Linear(config.hidden_size, gate_size, bias=settings.bias)
        self.o_proj = nn.Linear(query_size, config.hidden_size, bias=settings.bias)

    def init_parameters(self, std: float) -> None:
        if self.ssmax_scale is not None:
            init.ones_(self.ssmax_scale)

    def forward(
        self,
        hidden_states: Tensor,
        documents: Documents,
        attention_mask: Any = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output and, in eager mode, the attention weights."""
        query = self._split_heads(self.q_proj(hidden_states), self.q_norm)
        key = self._split_heads(self.k_proj(hidden_states), self.k_norm)
        value = self._split_heads(self.v_proj(hidden_states))
        if self.rotary_emb is not None:
            cos, sin = self.rotary_emb(documents.position_ids)
            query = apply_rotary_embedding(query, cos, sin)
            key = apply_rotary_embedding(key, cos, sin)
        if self.ssmax_scale is not None:
            # Scalable softmax sharpens attention as the document gets longer.
            log_length = (documents.count_earlier_tokens() + 1).float().log()
            scale = log_length[:, None, :, None] * self.ssmax_scale[:, None, None]
            query = (query * scale).to(value.dtype)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)

        attention_function = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, eager_attention_forward
        )
        output, weights = attention_function(
            self,
            query,
            key,
            value,
            attention_mask,
            dropout=self.config.attention_dropout if self.training else 0.0,
            scaling=self.scaling,
            sliding_window=self.sliding_window,
            **kwargs,
        )
        if self.g_proj is not None:
            gate = self.g_proj(hidden_states).float().sigmoid().view(*output.shape[:-1], -1)
            output = (output * gate).to(output.dtype)
        return self.o_proj(output.flatten(-2)), weights

    def _split_heads(self, states: Tensor, norm: nn.Module | None = None) -> Tensor:
        """Apply the QK norm, and return the states as (batch, heads, length, head_dim)."""
        if norm is not None and not self.qk_norm_per_head:
            states = norm(states)
        states = states.unflatten(-1, (-1, self.head_dim))
        if norm is not None and self.qk_norm_per_head:
            states = norm(states)
        return states.transpose(1, 2)


def _build_qk_norm(settings: AttentionSettings, num_heads: int) -> nn.Module | None:
    if settings.qk_norm is None:
        return None
    if settings.qk_norm_per_head_weights:
        return build_norm(settings.qk_norm, (num_heads, settings.head_dim))
    if settings.qk_norm_per_head:
        return build_norm(settings.qk_norm, settings.head_dim)
    return build_norm(settings.qk_norm, num_heads * settings.head_dim)
