"""Load an export with transformers' own `from_pretrained`, running no code from its folder."""

from typing import Any

import torch
import transformers

from olmo_hybrid.checkpoint.tensors import StoredTensor
from olmo_hybrid.convert.families import CUSTOM
from olmo_hybrid.convert.hf_model import HfModel, layer_of

from .checks.precision import main_dtype
from .failures import ExportFailure, blaming_export, out_of_memory
from .report import Report


def load_export(
    export: HfModel, tensors: dict[str, StoredTensor], report: Report, *, complete: bool
) -> Any:
    """The model with its weights memory-mapped as they are stored. Key faults go in the report.

    `complete` says that every tensor is stored, in its right shape.
    """
    model_class = _model_class(export)
    with blaming_export("transformers cannot load it"):
        config = model_class.config_class.from_pretrained(export.folder.path)
        # A config may name kernels on the Hub, which loading would fetch and run.
        choices = {"attn_implementation": "sdpa", "experts_implementation": "eager"}
        with torch.device("meta"):
            needed = model_class._from_config(config, **choices).num_parameters()
        if needed > 2 * sum(tensor.nbytes // tensor.dtype.itemsize for tensor in tensors.values()):
            raise ExportFailure(
                f"its config needs {needed:,} parameters, far more than its files hold"
            )
        try:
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
        except RuntimeError as error:
            # transformers hides why it could not fuse tensors. If they fit, only memory is left.
            if complete and "automatic conversion of the weights" in str(error):
                raise out_of_memory() from None
            raise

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


def _model_class(export: HfModel) -> Any:
    if export.family is not CUSTOM:
        return getattr(transformers, export.family.class_name)

    from olmo_hybrid.convert.custom_code import modeling_olmo_hybrid_custom as ours

    return ours.OlmoHybridCustomForCausalLM
