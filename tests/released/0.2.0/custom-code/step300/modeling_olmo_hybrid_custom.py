"""OLMo Hybrid with a norm order and a window for each layer, and any GatedDeltaNet epsilon.

Written by olmo-hybrid (Apache-2.0). Needs transformers 5.24 or later.
"""

from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import nn
from transformers import OlmoHybridConfig, conversion_mapping
from transformers.models.olmo_hybrid import modeling_olmo_hybrid as stock

# Earlier releases pass the cache to layers under another name, which would be ignored here.
if Version(transformers.__version__) < Version("5.24.0.dev0"):
    raise ImportError("This model needs transformers 5.24 or later.")


class OlmoHybridCustomConfig(OlmoHybridConfig):
    model_type = "olmo_hybrid_custom"

    layer_norm_order: list[str] | None = None
    """For each layer, "pre" or "post"."""
    layer_windows: list[int] | None = None
    """For each layer, how many tokens its attention sees, or -1 for all."""
    linear_norm_eps: float = 1e-5


class OlmoHybridCustomAttention(stock.OlmoHybridAttention):
    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        window = config.layer_windows[layer_idx]
        self.sliding_window = None if window == -1 else window

    def forward(
        self, hidden_states: Any, attention_mask: Any, cache: Any = None, **kwargs: Any
    ) -> Any:
        if self.sliding_window is not None:
            past = 0 if cache is None else cache.get_seq_length(self.layer_idx)
            attention_mask = self._narrow(attention_mask, past, hidden_states)
        return super().forward(hidden_states, attention_mask=attention_mask, cache=cache, **kwargs)

    def _narrow(self, mask: Any, past: Any, hidden_states: torch.Tensor) -> torch.Tensor:
        length, device = hidden_states.shape[1], hidden_states.device
        queries = past + torch.arange(length, device=device)
        keys = torch.arange(past + length if mask is None else mask.shape[-1], device=device)
        distance = (queries[:, None] - keys)[None, None]
        visible = (distance >= 0) & (distance < self.sliding_window)
        if mask is None:
            mask = hidden_states.new_zeros(visible.shape)
        if mask.dtype == torch.bool:
            return mask & visible
        return torch.where(visible, mask, torch.finfo(mask.dtype).min)


class OlmoHybridCustomLayer(stock.GradientCheckpointingLayer):
    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__()
        self.is_linear = config.layer_types[layer_idx] == "linear_attention"
        if self.is_linear:
            self.linear_attn = stock.OlmoHybridGatedDeltaNet(config, layer_idx)
            self.linear_attn.o_norm.variance_epsilon = config.linear_norm_eps
        else:
            self.self_attn = OlmoHybridCustomAttention(config, layer_idx)
        self.mlp = stock.OlmoHybridMLP(config)
        self.is_post_norm = config.layer_norm_order[layer_idx] == "post"
        first, second = (
            stock.OlmoHybridRMSNorm(config.hidden_size, config.rms_norm_eps) for _ in "12"
        )
        if self.is_post_norm:
            self.post_attention_layernorm, self.post_feedforward_layernorm = first, second
        else:
            self.input_layernorm, self.post_attention_layernorm = first, second

    def forward(
        self,
        hidden_states: Any,
        position_embeddings: Any = None,
        position_ids: Any = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        def mix(x: torch.Tensor) -> Any:
            if self.is_linear:
                return self.linear_attn(hidden_states=x, **kwargs)
            positions = {"position_embeddings": position_embeddings, "position_ids": position_ids}
            return self.self_attn(hidden_states=x, **positions, **kwargs)[0]

        x = hidden_states
        if self.is_post_norm:
            x = x + self.post_attention_layernorm(mix(x))
            return x + self.post_feedforward_layernorm(self.mlp(x))
        x = x + mix(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class _Custom(stock.OlmoHybridPreTrainedModel):
    config_class = OlmoHybridCustomConfig
    # Flash attention takes no mask, so it would not see the windows.
    _supports_flash_attn = False
    _no_split_modules = ["OlmoHybridCustomLayer"]  # noqa: RUF012
    _can_record_outputs = {  # noqa: RUF012
        "hidden_states": OlmoHybridCustomLayer,
        "attentions": OlmoHybridCustomAttention,
    }


class OlmoHybridCustomModel(_Custom, stock.OlmoHybridModel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(
            OlmoHybridCustomLayer(config, i) for i in range(config.num_hidden_layers)
        )
        self.post_init()


class OlmoHybridCustomForCausalLM(_Custom, stock.OlmoHybridForCausalLM):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = OlmoHybridCustomModel(config)
        self.post_init()


# The files keep three convolutions, as the stock model's do, and loading fuses them. The stock
# mapping's renamings are left out: saving would apply them backwards.
conversion_mapping.register_checkpoint_conversion_mapping(
    OlmoHybridCustomConfig.model_type,
    [
        step
        for step in conversion_mapping.get_checkpoint_conversion_mapping("olmo_hybrid")
        if isinstance(step, conversion_mapping.WeightConverter)
    ],
    overwrite=True,
)
