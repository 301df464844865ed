"""Treat an OLMo-core model in the caller's memory like a checkpoint, without changing it."""

import copy
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from olmo_core.nn.attention.backend import AttentionBackend, TorchAttentionBackend
from olmo_core.nn.layer_norm import CuTeRMSNorm, FusedRMSNorm, RMSNorm
from olmo_core.nn.transformer import Transformer
from torch import Tensor, nn

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.dtypes import DTYPES
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor
from olmo_hybrid.checkpoint.storage.folders import LocalFolder
from olmo_hybrid_ref import delta_net
from olmo_hybrid_ref.patches import use_kernels
from olmo_hybrid_ref.settings import is_fused


class MemoryTensor(StoredTensor):
    """A torch tensor on any device, which is read like a stored one."""

    def __init__(self, name: str, values: Tensor) -> None:
        self._values = torch.atleast_1d(values.detach())
        dtype = DTYPES.get(str(values.dtype).removeprefix("torch."), DTYPES["float32"])
        # It has no chunks and no files. The folder only sets the size of each read.
        super().__init__(name, (0,), dtype, [], LocalFolder(Path()))
        self.shape = tuple(self._values.shape)
        self.row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        self.nbytes = self.shape[0] * self.row_bytes

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._values[start:stop].to("cpu", torch.float32).numpy().astype(self.dtype)


def object_tensors(model: Any) -> dict[str, StoredTensor]:
    """Return a model's weights by name, or refuse a model that cannot be the original."""
    if not isinstance(model, Transformer):
        raise Refusal(
            "invalid_original",
            f"The original is a {type(model).__name__}, which is not an OLMo-core Transformer.",
            "Give a checkpoint, an export's folder or a model that OLMo-core built.",
        )
    state = model.state_dict()
    is_one_stage = model.embeddings is None or model.lm_head is None
    if is_one_stage or any(value.is_meta or type(value) is not Tensor for value in state.values()):
        raise Refusal(
            "invalid_original",
            "The original's weights are sharded, quantized or not yet initialized.",
            "Save it as a checkpoint, and give that.",
        )
    return {name: MemoryTensor(name, value) for name, value in state.items()}


def copy_without_weights(model: Transformer, kernels: str) -> Transformer:
    """Return what `build_model` would build on the meta device for this model's config."""
    replacements = {
        id(weight): nn.Parameter(weight.detach().to("meta")) for weight in model.parameters()
    }
    # After a training step, modules keep auxiliary losses, which cannot be copied with their graph.
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                replacements[id(value)] = value.detach().clone()  # type: ignore[assignment]
    copied = copy.deepcopy(model, replacements)
    _replace_children(copied, kernels)
    use_kernels(copied, kernels, fused=any(map(is_fused, copied.blocks.values())))
    return copied.float().eval().requires_grad_(False)


def _replace_children(parent: nn.Module, kernels: str) -> None:
    for name, child in list(parent.named_children()):
        replacement = _portable_module(child, kernels)
        setattr(parent, name, replacement)
        _replace_children(replacement, kernels)


def _portable_module(module: Any, kernels: str) -> nn.Module:
    """Return a module that computes the same without GPU kernels or activation checkpointing."""
    module = getattr(module, "_checkpoint_wrapped_module", module)
    if isinstance(module, AttentionBackend):
        return TorchAttentionBackend(
            head_dim=module.head_dim,
            n_heads=module.n_heads,
            n_kv_heads=module.n_kv_heads,
            scale=module.scale,
            window_size=module.window_size,
        )
    if getattr(module, "kv_cache_manager", None) is not None:
        # The model has been used for generation.
        module.kv_cache_manager = None
    if isinstance(module, FusedRMSNorm | CuTeRMSNorm):
        module.__class__ = RMSNorm  # type: ignore[assignment]
    if type(module).__name__ == "FusedRMSNormGated" and kernels == "torch":
        return delta_net.GatedRmsNorm(len(module.weight), module.eps, module.activation, "meta")
    return module
