"""A user's own OLMo-core classes, as a training script might define them."""

from dataclasses import dataclass

import torch
from olmo_core.nn.attention.base import SequenceMixer, SequenceMixerConfig
from olmo_core.nn.lm_head import LMHead, LMHeadConfig
from torch import nn


class RunningMean(SequenceMixer):
    def __init__(self, d_model, checkpoint_scale, init_device):
        super().__init__()
        self.scale = checkpoint_scale
        self.w_in = nn.Linear(d_model, d_model, bias=False, device=init_device)
        self.register_buffer("ramp", torch.empty(d_model, device=init_device), persistent=False)

    def reset_parameters(self):
        self.ramp.copy_(torch.linspace(0.5, 1.5, len(self.ramp)))

    def forward(self, x, **_):
        counts = torch.arange(1, x.shape[1] + 1)[:, None]
        return self.w_in(x).cumsum(1) / counts * self.ramp * self.scale

    def init_weights(self, **_):
        nn.init.normal_(self.w_in.weight, std=0.1)

    def apply_tp(self, *_, **__):
        raise NotImplementedError

    apply_cp = num_flops_per_token = apply_tp


@dataclass
class RunningMeanConfig(SequenceMixerConfig):
    # OLMo-core's own fields with this prefix matter only in training. This one must be kept.
    checkpoint_scale: float = 1.0

    def build(self, d_model, *, init_device="cpu", **_):
        return RunningMean(d_model, self.checkpoint_scale, init_device)

    def num_params(self, d_model):
        return d_model**2


class CenteredHead(LMHead):
    """Each of its logits depends on the whole vocabulary."""

    def forward(self, x, **kwargs):
        logits = super().forward(x, **kwargs)
        return logits - logits.mean(-1, keepdim=True)


@dataclass
class CenteredHeadConfig(LMHeadConfig):
    def build(self, *, d_model, vocab_size, init_device="cpu"):
        sizes = {"d_model": d_model, "vocab_size": vocab_size}
        return CenteredHead(**sizes, layer_norm=self.layer_norm, init_device=init_device)
