"""Run the original model: OLMo-core's own modules, with PyTorch versions of its GPU kernels."""

from olmo_hybrid_ref.model import load_model, save_random_checkpoint
from olmo_hybrid_ref.patches import torch_kernels
from olmo_hybrid_ref.reference import Reference, Rounding

__all__ = ["Reference", "Rounding", "load_model", "save_random_checkpoint", "torch_kernels"]
