"""OLMo 3.5: Kimi Delta Attention and softmax attention, with a mixture of experts.

Written by olmo-hybrid (Apache-2.0), with the config keys and tensor names of OLMo-core's
`olmo3moe`. It needs torch and transformers 5.24 or later. On a GPU, in 16-bit types, it uses
flash-linear-attention if that is installed.
"""

from functools import cache as remembered
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import (
    DynamicCache,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
    initialization,
)
from transformers.activations import ACT2FN
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb, eager_attention_forward
from transformers.utils import can_return_tuple
from transformers.utils.output_capturing import capture_outputs

if Version(transformers.__version__) < Version("5.24.0.dev0"):
    raise ImportError("This model needs transformers 5.24 or later.")

LINEAR, SLIDING, FULL = "linear_attention", "sliding_attention", "full_attention"

_CHUNK = 16
# A log-decay that leaves nothing of the state, yet keeps sums and gradients finite.
_FORGET = -1e4


class Olmo3MoeConfig(PreTrainedConfig):
    model_type = "olmo3moe"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]  # noqa: RUF012

    vocab_size: int = 50304
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    layer_types: list[str] | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-5
    use_peri_ln: bool = False
    """A norm before each sublayer, as well as the one after it."""
    embed_scale: float = 1.0
    embed_norm: bool = False
    tie_word_embeddings: bool = False

    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    attention_hidden_size: int | None = 4096
    head_dim: int | None = None
    attention_bias: bool = False
    attention_dropout: float = 0.0
    attention_gate_type: str | None = None
    """None, "elementwise" or "headwise"."""
    use_head_qk_norm: bool = False
    qk_norm_per_head_gains: bool = False
    scalable_softmax: bool = False
    sliding_window: int | None = 4096
    use_rope: bool = True
    rope_parameters: dict | None = None

    linear_num_key_heads: int | None = None
    linear_key_head_dim: int | None = None
    linear_value_head_dim: int | None = None
    linear_conv_kernel_dim: int = 4
    linear_allow_neg_eigval: bool = False
    linear_norm_eps: float = 1e-5

    hidden_act: str = "silu"
    dense_layers_indices: list[int] | None = None
    dense_mlp_intermediate_size: int | None = 11008
    moe_intermediate_size: int = 2048
    shared_expert_intermediate_size: int | None = 2048
    n_routed_experts: int = 64
    num_experts_per_tok: int = 4
    original_num_experts_per_tok: int | None = None
    gating_function: str = "softmax"
    normalize_expert_weights: float | None = 1.0
    restore_weight_scale: bool = True
    latent_moe_dim: int | None = None
    latent_moe_bias: bool = False
    latent_moe_up_proj_input_norm: bool = False

    initializer_range: float = 0.02
    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = 50279
    pad_token_id: int | None = 1

    def __post_init__(self, **kwargs: Any) -> None:
        if self.layer_types is None:
            self.layer_types = [(SLIDING, FULL)[n % 2] for n in range(self.num_hidden_layers)]
        if self.dense_layers_indices is None:
            self.dense_layers_indices = [0]
        width = self.attention_hidden_size or self.hidden_size
        self.head_dim = self.head_dim or width // self.num_attention_heads
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        super().__post_init__(**kwargs)


def kimi_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """S <- diag(exp g) S;  S <- S + beta k (v - k'S);  o = q'S, for a chunk of tokens at a time.

    All are (batch, heads, time, channels), and the state is (batch, heads, key, value). Within a
    chunk, each token's correction depends on the earlier ones through a triangular system.
    """
    outputs = []
    for chunk in zip(*(x.split(_CHUNK, dim=2) for x in (q, k, v, g, beta)), strict=True):
        query, key, value, log_decay, strength = chunk
        causal = torch.ones((key.shape[2],) * 2, dtype=torch.bool, device=key.device).tril()
        # From token j to token i. Summed afresh for each j: differences of sums would lose digits.
        between = (log_decay[..., None, :] * causal.tril(-1)[..., None]).cumsum(2)
        faded_keys = between.exp() * causal[..., None] * key[:, :, None]
        overlap, attention = (faded_keys @ torch.stack([key * strength, query], -1)).unbind(-1)
        from_start = log_decay.cumsum(2).exp()
        errors = strength * (value - (key * from_start) @ state)
        updates = torch.linalg.solve_triangular(overlap, errors, upper=False, unitriangular=True)
        outputs.append((query * from_start) @ state + attention @ updates)
        state = from_start[:, :, -1, :, None] * state + faded_keys[:, :, -1].mT @ updates
    return torch.cat(outputs, dim=2), state


@remembered
def _gpu_kernel() -> Any:
    try:
        from fla.ops.kda import chunk_kda  # type: ignore[import-not-found]
    except ImportError:
        return None
    return chunk_kda


class Olmo3MoeRMSNorm(nn.Module):
    def __init__(self, shape: int | tuple[int, int], eps: float) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.ones(shape)), eps

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x.float(), x.shape[-1:], eps=self.variance_epsilon)
        return (normed * self.weight).to(x.dtype)


class Olmo3MoeGatedRMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps, self.activation = nn.Parameter(torch.ones(size)), eps, "sigmoid"

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        normed = F.rms_norm(x.float(), x.shape[-1:], eps=self.eps) * self.weight
        return (normed * ACT2FN[self.activation](gate.float())).to(gate.dtype)


class Olmo3MoeCausalConv1d(nn.Conv1d):
    def __init__(self, channels: int, taps: int) -> None:
        super().__init__(channels, channels, taps, groups=channels, bias=False)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:  # type: ignore[override]
        """`x` is (batch, time, channels), and starts with any earlier tokens that are known."""
        length, taps = positions.shape[1], self.weight[:, 0].float().flip(-1).T
        padded = F.pad(x.float(), (0, 0, len(taps), 0))
        total = torch.zeros_like(padded[:, -length:])
        for lag, tap in enumerate(taps):
            # No tap reaches back past the start of its token's document.
            earlier = padded[:, padded.shape[1] - length - lag :][:, :length]
            total = total + earlier * tap * (positions >= lag)[..., None]
        return F.silu(total).to(x.dtype)


class Olmo3MoeKimiDeltaAttention(nn.Module):
    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__()
        self.layer_idx, self.heads = layer_idx, config.linear_num_key_heads
        self.allow_neg_eigval, self.taps = (
            config.linear_allow_neg_eigval,
            config.linear_conv_kernel_dim,
        )
        width, value_dim = config.hidden_size, config.linear_value_head_dim
        keys, values = self.heads * config.linear_key_head_dim, self.heads * value_dim
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(width, n, bias=False) for n in (keys, keys, values)
        )
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            Olmo3MoeCausalConv1d(n, self.taps) for n in (keys, keys, values)
        )
        self.f_proj_1 = nn.Linear(width, value_dim, bias=False)
        self.f_proj_2 = nn.Linear(value_dim, keys, bias=False)
        self.A_log = nn.Parameter(torch.zeros(self.heads))
        self.dt_bias = nn.Parameter(torch.zeros(keys))
        self.beta_proj = nn.Linear(width, self.heads, bias=False)
        self.g_proj_1 = nn.Linear(width, value_dim, bias=False)
        self.g_proj_2 = nn.Linear(value_dim, values)
        self.o_norm = Olmo3MoeGatedRMSNorm(value_dim, config.linear_norm_eps)
        self.o_proj = nn.Linear(values, width, bias=False)

    def forward(
        self, x: Tensor, attention_mask: Tensor | None, position_ids: Tensor, cache: Any, **_: Any
    ) -> tuple[Tensor, None]:
        def by_head(values: Tensor) -> Tensor:
            return values.float().unflatten(-1, (self.heads, -1))

        real = x.new_ones(()) if attention_mask is None else attention_mask[..., None].to(x.dtype)
        projected = [project(x) * real for project in (self.q_proj, self.k_proj, self.v_proj)]
        state = None if cache is None else cache.get_recurrent_state(self.layer_idx)
        if cache is not None:
            sizes, joined = [part.shape[-1] for part in projected], torch.cat(projected, -1).mT
            joined = cache.update_conv_state(joined, self.layer_idx, conv_kernel_size=self.taps)
            projected = joined.mT.split(sizes, -1)
        convolutions = (self.q_conv1d, self.k_conv1d, self.v_conv1d)
        q, k, v = (
            by_head(conv(part, position_ids))
            for conv, part in zip(convolutions, projected, strict=True)
        )
        q, k = (part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for part in (q, k))

        rates = F.softplus(self.f_proj_2(self.f_proj_1(x)).float() + self.dt_bias.float()) * real
        g = -self.A_log.float().exp()[:, None] * by_head(rates)
        beta = self.beta_proj(x).float().sigmoid() * (2 if self.allow_neg_eigval else 1) * real
        # Padding has position 0 too, and must not clear what came before it.
        starts = (position_ids == 0)[..., None] & (real > 0)
        with torch.autocast(x.device.type, enabled=False):
            output, state = self._recur(q, k, v, g, beta, starts, state, x.dtype)
        if cache is not None:
            cache.update_recurrent_state(state, self.layer_idx)
        gate = self.g_proj_2(self.g_proj_1(x)).unflatten(-1, (self.heads, -1))
        return self.o_proj(self.o_norm(output, gate).flatten(-2)), None

    def _recur(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        starts: Tensor,
        state: Tensor | None,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        # The GPU kernel computes in TF32, and cannot start afresh in mid-row.
        if q.is_cuda and dtype != torch.float32 and _gpu_kernel() and not starts[:, 1:].any():
            q, k, v = (part.to(dtype) for part in (q, k, v))
            return _gpu_kernel()(q, k, v, g, beta, initial_state=state, output_final_state=True)
        if state is None:
            state = q.new_zeros(len(q), self.heads, q.shape[-1], v.shape[-1])
        parts = (
            q * q.shape[-1] ** -0.5,
            k,
            v,
            g.masked_fill(starts[..., None], _FORGET),
            beta[..., None],
        )
        q, k, v, g, beta = (part.transpose(1, 2) for part in parts)
        output, state = kimi_delta_rule(q, k, v, g, beta, state)
        return output.transpose(1, 2), state


class Olmo3MoeAttention(nn.Module):
    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__()
        width, heads, kv_heads = (
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
        )
        self.config, self.layer_idx, self.is_causal = config, layer_idx, True
        self.head_dim, self.scaling = config.head_dim, config.head_dim**-0.5
        self.num_key_value_groups, self.gate_type = heads // kv_heads, config.attention_gate_type
        slides = config.layer_types[layer_idx] == SLIDING
        self.sliding_window = config.sliding_window if slides else None

        def norm(count: int) -> Olmo3MoeRMSNorm:
            per_head = (count, self.head_dim) if config.qk_norm_per_head_gains else self.head_dim
            shape = per_head if config.use_head_qk_norm else count * self.head_dim
            return Olmo3MoeRMSNorm(shape, config.rms_norm_eps)

        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(width, count * self.head_dim, config.attention_bias)
            for count in (heads, kv_heads, kv_heads)
        )
        self.q_norm, self.k_norm = norm(heads), norm(kv_heads)
        self.ssmax_scale = nn.Parameter(torch.ones(heads)) if config.scalable_softmax else None
        gates = {None: 0, "headwise": heads, "elementwise": heads * self.head_dim}[self.gate_type]
        self.g_proj = nn.Linear(width, gates, config.attention_bias) if gates else None
        self.o_proj = nn.Linear(heads * self.head_dim, width, config.attention_bias)

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor,
        cache: Any,
        position_embeddings: tuple[Tensor, Tensor] | None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        def by_head(values: Tensor, norm: nn.Module | None = None) -> Tensor:
            shape = (*x.shape[:-1], -1, self.head_dim)
            if norm:
                values = norm(values.view(shape) if self.config.use_head_qk_norm else values)
            return values.view(shape).transpose(1, 2)

        q, k = by_head(self.q_proj(x), self.q_norm), by_head(self.k_proj(x), self.k_norm)
        v = by_head(self.v_proj(x))
        if position_embeddings is not None:
            q, k = (part.to(v.dtype) for part in apply_rotary_pos_emb(q, k, *position_embeddings))
        if self.ssmax_scale is not None:
            # Sharper as there are more tokens to choose from.
            seen = (position_ids + 1).float().log()[:, None, :, None]
            q = (q * seen * self.ssmax_scale[:, None, None]).to(v.dtype)
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, eager_attention_forward
        )
        dropout = self.config.attention_dropout if self.training else 0.0
        output, weights = attend(
            self, q, k, v, attention_mask, dropout=dropout, scaling=self.scaling, **kwargs
        )
        if self.g_proj is not None:
            gate = self.g_proj(x).float().sigmoid().view(*output.shape[:-1], -1)
            output = (output * gate).to(output.dtype)
        return self.o_proj(output.flatten(-2)), weights


class Olmo3MoeDenseMLP(nn.Module):
    def __init__(self, width: int, hidden: int, activation: str) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down_proj, self.act_fn = nn.Linear(hidden, width, bias=False), ACT2FN[activation]

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Olmo3MoeRouter(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.gate = nn.Linear(config.hidden_size, config.n_routed_experts, bias=False)
        self.top_k, self.gating_function = config.num_experts_per_tok, config.gating_function
        self.normalize_expert_weights = config.normalize_expert_weights
        self.restore_weight_scale = config.restore_weight_scale
        self.original_num_experts_per_tok = config.original_num_experts_per_tok

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the indices of each token's experts."""
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x.float(), self.gate.weight.float())
        scores = (
            logits.softmax(-1) if self.gating_function == "softmax" else logits.sigmoid() + 1e-7
        )
        weights, chosen = scores.topk(self.top_k, dim=-1)
        if self.normalize_expert_weights is not None:
            weights = weights / weights.norm(self.normalize_expert_weights, -1, keepdim=True)
        scale = ((self.original_num_experts_per_tok or self.top_k) / self.top_k) ** 0.5
        return weights * (scale * self.top_k if self.restore_weight_scale else scale), chosen


class Olmo3MoeSparseMLP(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, latent, shared = (
            config.hidden_size,
            config.latent_moe_dim,
            config.shared_expert_intermediate_size,
        )
        self.router = Olmo3MoeRouter(config)
        self.experts = nn.ModuleList(
            Olmo3MoeDenseMLP(latent or width, config.moe_intermediate_size, config.hidden_act)
            for _ in range(config.n_routed_experts)
        )
        self.shared_expert = Olmo3MoeDenseMLP(width, shared, config.hidden_act) if shared else None
        self.latent_down_proj = nn.Linear(width, latent, config.latent_moe_bias) if latent else None
        normed = latent and config.latent_moe_up_proj_input_norm
        self.latent_up_proj_input_norm = (
            Olmo3MoeRMSNorm(latent, config.rms_norm_eps) if normed else None
        )
        self.latent_up_proj = nn.Linear(latent, width, config.latent_moe_bias) if latent else None

    def forward(self, x: Tensor) -> Tensor:
        weights, chosen = (part.flatten() for part in self.router(x))
        inputs = _through(self.latent_down_proj, x).flatten(0, -2)
        counts = chosen.bincount(minlength=len(self.experts)).tolist()
        total = torch.zeros_like(inputs, dtype=torch.float32)
        for expert, slots in zip(self.experts, chosen.argsort().split(counts), strict=True):
            # In training, an idle expert still needs its zero gradient, or data parallelism stalls.
            if len(slots) or self.training:
                tokens = slots // self.router.top_k
                total.index_add_(0, tokens, expert(inputs[tokens]) * weights[slots, None])
        routed = total.to(x.dtype).view(*x.shape[:-1], -1)
        routed = _through(self.latent_up_proj, _through(self.latent_up_proj_input_norm, routed))
        return routed if self.shared_expert is None else routed + self.shared_expert(x)


class Olmo3MoeDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__()
        is_linear = config.layer_types[layer_idx] == LINEAR
        self.self_attn = (Olmo3MoeKimiDeltaAttention if is_linear else Olmo3MoeAttention)(
            config, layer_idx
        )
        self.mlp = (
            Olmo3MoeDenseMLP(
                config.hidden_size, config.dense_mlp_intermediate_size, config.hidden_act
            )
            if layer_idx in config.dense_layers_indices
            else Olmo3MoeSparseMLP(config)
        )

        def norm(wanted: bool = True) -> Any:
            return Olmo3MoeRMSNorm(config.hidden_size, config.rms_norm_eps) if wanted else None

        self.pre_attention_layernorm, self.post_attention_layernorm = (
            norm(config.use_peri_ln),
            norm(),
        )
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = (
            norm(config.use_peri_ln),
            norm(),
        )

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        mixed, _ = self.self_attn(_through(self.pre_attention_layernorm, x), **kwargs)
        x = x + self.post_attention_layernorm(mixed)
        return x + self.post_feedforward_layernorm(
            self.mlp(_through(self.pre_feedforward_layernorm, x))
        )


def _through(module: nn.Module | None, x: Tensor) -> Tensor:
    return x if module is None else module(x)


class Olmo3MoePreTrainedModel(PreTrainedModel):
    config: Olmo3MoeConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _is_stateful = True
    _no_split_modules = ["Olmo3MoeDecoderLayer"]  # noqa: RUF012
    _skip_keys_device_placement = ["cache"]  # noqa: RUF012
    _can_record_outputs = {"hidden_states": Olmo3MoeDecoderLayer, "attentions": Olmo3MoeAttention}  # noqa: RUF012

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Olmo3MoeKimiDeltaAttention):
            initialization.copy_(module.A_log, torch.empty_like(module.A_log).uniform_(1, 16).log())
            initialization.zeros_(module.dt_bias)
        elif isinstance(module, Olmo3MoeAttention) and module.ssmax_scale is not None:
            initialization.ones_(module.ssmax_scale)


class Olmo3MoeModel(Olmo3MoePreTrainedModel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width, eps = config.hidden_size, config.rms_norm_eps
        self.embed_tokens = nn.Embedding(config.vocab_size, width, config.pad_token_id)
        self.embed_norm = Olmo3MoeRMSNorm(width, eps) if config.embed_norm else None
        self.layers = nn.ModuleList(
            Olmo3MoeDecoderLayer(config, n) for n in range(config.num_hidden_layers)
        )
        self.norm = Olmo3MoeRMSNorm(width, eps)
        self.post_init()

    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """`inputs_embeds` are rows of the table, before they are scaled and normed."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give either input_ids or inputs_embeds.")
        if attention_mask is not None and getattr(attention_mask, "ndim", None) != 2:
            raise ValueError("The attention_mask should have one entry for each token.")
        config: Any = self.config
        rows = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        x = _through(self.embed_norm, rows * config.embed_scale)
        cache = past_key_values if cache is None else cache
        if cache is None and (
            config.use_cache and not self.training if use_cache is None else use_cache
        ):
            cache = DynamicCache(config=config)

        length = x.shape[1]
        if position_ids is None and attention_mask is not None:
            position_ids = (attention_mask.long().cumsum(-1) - 1).clamp(min=0)[:, -length:]
        elif position_ids is None:
            seen = 0 if cache is None else cache.get_seq_length()
            position_ids = torch.arange(seen, seen + length, device=x.device)[None]
        shared: dict[str, Any] = {"position_ids": position_ids, "cache": cache}
        makers: dict[str, Any] = {
            FULL: create_causal_mask,
            SLIDING: create_sliding_window_causal_mask,
        }
        by_type = {
            kind: {
                "attention_mask": makers[kind](
                    config=config, inputs_embeds=x, attention_mask=attention_mask, **shared
                ),
                "position_embeddings": self._rotation(kind, position_ids),
            }
            for kind in set(config.layer_types) - {LINEAR}
        }
        by_type[LINEAR] = {
            "attention_mask": None if attention_mask is None else attention_mask[:, -length:]
        }
        for layer, kind in zip(self.layers, config.layer_types, strict=True):
            x = layer(x, **by_type[kind], **shared, **kwargs)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(x), cache=cache)

    def _rotation(self, layer_type: str, position_ids: Tensor) -> tuple[Tensor, Tensor] | None:
        """In float32, whatever the model is cast to."""
        config: Any = self.config
        if not config.use_rope:
            return None
        parameters = config.rope_parameters.get(layer_type, config.rope_parameters)
        if parameters["rope_type"] == "default":
            channels = torch.arange(0, config.head_dim, 2, dtype=torch.float32)
            frequencies, gain = 1 / parameters["rope_theta"] ** (channels / config.head_dim), 1.0
        else:
            own = layer_type if layer_type in config.rope_parameters else None
            frequencies, gain = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, layer_type=own)
        angles = position_ids[..., None] * frequencies.to(position_ids.device).repeat(2)
        return angles.cos() * gain, angles.sin() * gain


class Olmo3MoeForCausalLM(Olmo3MoePreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = Olmo3MoeModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        base = self.model(
            input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, **kwargs
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits, loss = self.lm_head(base.last_hidden_state[:, kept]), None
        if labels is not None:
            loss = self.loss_function(
                logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs
            )
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            cache=base.cache,
            hidden_states=base.hidden_states,
            attentions=base.attentions,
        )
