"""Load a folder with its own modeling files, as its users will."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, main_dtype
from olmo_hybrid.convert.hf.model import HfFolder
from olmo_hybrid.parity.failures import errors_blame_model
from olmo_hybrid.parity.results import CheckResult
from olmo_hybrid.parity.runners.transformers.loading import check_loading_info

CLASS_KEY = "AutoModelForCausalLM"
# A larger model stays mapped as it is stored, and is upcast one layer at a time.
_MOST_VALUES_IN_FLOAT32 = 400_000_000


def load_port(
    port: HfFolder, stored: dict[str, StoredTensor], device: str
) -> tuple[Any, CheckResult]:
    """Load a port by running its own code. Return the model and the load check.

    Args:
        port: The port's folder.
        stored: The tensors in its files.
        device: Where to put the model.
    """
    targets = port.config["auto_map"]
    if not (isinstance(targets, dict) and isinstance(targets.get(CLASS_KEY), str)):
        raise Refusal(
            "invalid_auto_map",
            f"The auto_map in {port.folder} names no {CLASS_KEY}.",
            "Add your class to it.",
        )
    # transformers reads "org/repo--module.Class" as code in that repo.
    elsewhere = [target for target in targets.values() if "--" in str(target)]
    if elsewhere:
        raise Refusal(
            "code_in_other_repo",
            f"The auto_map in {port.folder} names code in another repo ({shorten(elsewhere[0])}).",
            "Copy that code into the folder.",
        )
    num_parameters = sum(tensor.nbytes // tensor.dtype.itemsize for tensor in stored.values())
    dtype = "float32" if num_parameters <= _MOST_VALUES_IN_FLOAT32 else main_dtype(stored)
    with errors_blame_model("transformers cannot load it"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            port.folder.path,
            trust_remote_code=True,
            dtype=getattr(torch, dtype),
            use_safetensors=True,
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        model, info = loaded
        model.to(device)
    return model, check_loading_info(info)
