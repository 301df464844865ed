"""Run the original model: OLMo-core's own modules, with PyTorch versions of its GPU kernels."""

from .kernels import torch_kernels
from .model import load_model, save_random_checkpoint
from .reference import Reference, Rounding

__all__ = ["Reference", "Rounding", "load_model", "save_random_checkpoint", "torch_kernels"]
