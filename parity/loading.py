"""Load an export with transformers' own `from_pretrained`, running no code from its folder."""

import re
from collections import Counter
from typing import Any

import torch
import transformers

from olmo_hybrid.checkpoint.documents import MAX_BYTES
from olmo_hybrid.checkpoint.errors import Refusal, brief
from olmo_hybrid.checkpoint.tensors import StoredTensor
from olmo_hybrid.convert.families import CUSTOM
from olmo_hybrid.convert.hf_model import HfModel

from .report import Report


class LoadFailure(Exception):
    """The export cannot be run to its end."""

    def __init__(self, message: str, layer: int | None = None) -> None:
        super().__init__(message)
        self.layer = layer


def layer_of(name: str) -> int | None:
    found = re.search(r"\b(?:layers|blocks)\.([0-9]{1,9})\b", name)
    return int(found[1]) if found else None


def main_dtype(tensors: dict[str, StoredTensor]) -> str:
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype.name] += tensor.nbytes
    return max(sizes, key=lambda name: sizes[name], default="float32")


def load_export(export: HfModel, tensors: dict[str, StoredTensor], report: Report) -> Any:
    """The model with its weights memory-mapped as they are stored. Key faults go in the report."""
    model_class = _model_class(export, report)
    try:
        config = model_class.config_class.from_pretrained(export.folder.path)
        # A config may name kernels on the Hub, which loading would fetch and run.
        choices = {"attn_implementation": "sdpa", "experts_implementation": "eager"}
        with torch.device("meta"):
            needed = model_class._from_config(config, **choices).num_parameters()
        if needed > 2 * sum(tensor.nbytes // tensor.dtype.itemsize for tensor in tensors.values()):
            raise LoadFailure(
                f"its config needs {needed:,} parameters, far more than its files hold"
            )
        model, info = model_class.from_pretrained(
            export.folder.path,
            config=config,
            dtype=getattr(torch, main_dtype(tensors)),
            use_safetensors=True,
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **choices,
        )
    except Exception as error:
        raise LoadFailure(f"transformers cannot load it: {brief(error, 300)}") from None

    report.ran.add("load")
    faults = {
        "is missing, so transformers fills it at random": info["missing_keys"],
        "is not a tensor of this model, so transformers ignores it": info["unexpected_keys"],
        "has the wrong shape": [name for name, *_ in info["mismatched_keys"]],
    }
    for fault, names in faults.items():
        for name in sorted(names):
            report.fail("load", layer_of(name), name, f"{name} {fault}")
    return model.eval().requires_grad_(False)


def _model_class(export: HfModel, report: Report) -> Any:
    if export.family is not CUSTOM:
        return getattr(transformers, export.family.class_name)

    from olmo_hybrid.convert.custom_code import modeling_olmo_hybrid_custom as ours

    # Users will run the folder's code, and what is checked here is ours, so they must be the same.
    for file, code in CUSTOM.code_files().items():
        try:
            same = export.folder.read_whole(file, MAX_BYTES).splitlines() == code.splitlines()
        except Refusal:
            same = False
        if not same or export.config.get("auto_map") != CUSTOM.auto_map:
            report.fail(
                "load", None, file, f"{file} or the config's auto_map is not what convert writes"
            )
    return ours.OlmoHybridCustomForCausalLM
