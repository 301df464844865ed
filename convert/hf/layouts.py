"""Recognize folders that look like a transformers model but hold something else."""

import re
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor
from olmo_hybrid.checkpoint.storage.folders import Folder
from olmo_hybrid.convert.hf.files import ADAPTER

_LORA_TENSOR = re.compile(r"\.lora_(embedding_)?[AaBb]\b")
_MERGE = (
    "Merge it into its base model (merge_and_unload in PEFT, or mlx_lm.fuse), "
    "and pass the merged model."
)
_USE_ORIGINAL = "Use the transformers model that it was converted from."


def lone_adapter_error(folder: Folder) -> Refusal:
    """Return the error for a folder that has an adapter and no model."""
    return Refusal(
        "unmerged_adapter",
        f"{folder} holds a LoRA or other adapter ({ADAPTER}), not a model.",
        _MERGE,
    )


def refuse_mlx_quantization(folder: Folder, config: dict[str, Any]) -> None:
    """Refuse a model that mlx-lm has quantized."""
    quantization = config.get("quantization")
    if isinstance(quantization, dict) and "group_size" in quantization:
        raise Refusal("mlx_layout", f"{folder} was quantized by mlx-lm.", _USE_ORIGINAL)


def refuse_other_layouts(folder: Folder, tensors: dict[str, StoredTensor]) -> None:
    """Refuse unmerged LoRA weights, and the tensors that mlx-lm rearranges as it converts.

    mlx-lm leaves a model without experts or convolutions as it is, and such a model is accepted.
    """
    for name, tensor in tensors.items():
        if _LORA_TENSOR.search(name):
            raise Refusal(
                "unmerged_adapter",
                f"{folder} holds a LoRA adapter's weights ({shorten(name)}).",
                _MERGE,
            )
        has_stacked_experts = ".switch_mlp." in name
        # torch stores a depthwise kernel as (channels, 1, kernel_size), and MLX swaps the last two.
        has_swapped_axes = (
            name.endswith("conv1d.weight")
            and len(tensor.shape) == 3
            and tensor.shape[1] > tensor.shape[2] == 1
        )
        if has_stacked_experts or has_swapped_axes:
            raise Refusal(
                "mlx_layout",
                f"{folder} is in mlx-lm's layout, which transformers cannot load: "
                f"{shorten(name)} is {list(tensor.shape)}.",
                _USE_ORIGINAL,
            )
