"""Normalization layers. Written by olmo-hybrid (Apache-2.0)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init

from .configuration_olmo_core import NormSettings


class OlmoCoreRMSNorm(nn.Module):
    """RMS norm over the last dimension, in float32. The weight may have a row for each head."""

    def __init__(self, shape: int | tuple[int, int], eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))
        self.variance_epsilon = eps

    def init_parameters(self, std: float) -> None:
        init.ones_(self.weight)

    def forward(self, hidden_states: Tensor) -> Tensor:
        shape = hidden_states.shape[-1:]
        normalized = F.rms_norm(hidden_states.float(), shape, eps=self.variance_epsilon)
        return (normalized * self.weight).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, eps={self.variance_epsilon}"


NORM_CLASSES = {"rms": OlmoCoreRMSNorm}


def build_norm(settings: NormSettings, shape: int | tuple[int, int]) -> nn.Module:
    """Return the norm that `settings` describes, with a weight of the given shape."""
    return NORM_CLASSES[settings.kind](shape, settings.eps)
