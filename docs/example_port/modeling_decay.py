"""The model with the decay mixer, ported to transformers."""

import torch
from torch import nn
from torch.nn import functional as F
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class DecayConfig(PreTrainedConfig):
    model_type = "decay"


class DecayMixer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.in_proj = nn.Linear(config.hidden_size, 3 * config.state_size, bias=False)
        self.out_proj = nn.Linear(config.state_size, config.hidden_size, bias=False)

    def forward(self, hidden_states, attention_mask):
        values, decays, gates = self.in_proj(hidden_states).chunk(3, dim=-1)
        decays = decays.sigmoid()
        if attention_mask is not None:
            # A decay of one leaves the state as it is, so padding has no effect.
            decays = decays.masked_fill(attention_mask[..., None] == 0, 1)
        state = torch.zeros_like(values[:, 0])
        states = []
        for value, decay in zip(values.unbind(1), decays.unbind(1), strict=True):
            state = decay * state + (1 - decay) * value
            states.append(state)
        return self.out_proj(torch.stack(states, dim=1) * F.gelu(gates))


class DecayMLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, hidden_states):
        return self.down_proj(F.silu(self.gate_proj(hidden_states)) * self.up_proj(hidden_states))


class DecayLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.mixer_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mixer = DecayMixer(config)
        self.mlp_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = DecayMLP(config)

    def forward(self, hidden_states, attention_mask):
        hidden_states = hidden_states + self.mixer(self.mixer_norm(hidden_states), attention_mask)
        return hidden_states + self.mlp(self.mlp_norm(hidden_states))


class DecayForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = DecayConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(DecayLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, **kwargs):
        hidden_states = self.embed_tokens(input_ids)
        for layer in self.layers:
            hidden_states = layer(hidden_states, attention_mask)
        return CausalLMOutput(logits=self.lm_head(self.norm(hidden_states)))
