"""A new mixer for OLMo-core: a gated moving average. It has only what inference needs."""

from dataclasses import dataclass

import torch
from olmo_core.nn.attention.base import SequenceMixer, SequenceMixerConfig
from torch import nn
from torch.nn import functional as F


class DecayMixer(SequenceMixer):
    def __init__(self, d_model, state_size, init_device):
        super().__init__()
        self.w_value = nn.Linear(d_model, state_size, bias=False, device=init_device)
        self.w_decay = nn.Linear(d_model, state_size, bias=False, device=init_device)
        self.w_gate = nn.Linear(d_model, state_size, bias=False, device=init_device)
        self.w_out = nn.Linear(state_size, d_model, bias=False, device=init_device)

    def forward(self, x, **kwargs):
        values = self.w_value(x)
        decays = self.w_decay(x).sigmoid()
        state = torch.zeros_like(values[:, 0])
        states = []
        for value, decay in zip(values.unbind(1), decays.unbind(1), strict=True):
            state = decay * state + (1 - decay) * value
            states.append(state)
        return self.w_out(torch.stack(states, dim=1) * F.silu(self.w_gate(x)))


@SequenceMixerConfig.register("decay")
@dataclass
class DecayMixerConfig(SequenceMixerConfig[DecayMixer]):
    state_size: int = 96

    def num_params(self, d_model):
        return 4 * d_model * self.state_size

    def build(self, d_model, *, layer_idx, n_layers, init_device="cpu", cache=None):
        return DecayMixer(d_model, self.state_size, init_device)
