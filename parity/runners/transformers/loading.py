"""Load an export with transformers' own `from_pretrained`, running no code but ours."""

import math
from contextlib import ExitStack
from typing import Any

import torch

from olmo_hybrid.checkpoint.formats.tensors import Shape, StoredTensor, main_dtype
from olmo_hybrid.convert.hf.fusion import Fusion
from olmo_hybrid.convert.hf.model import HfModel, layer_of
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_model, out_of_memory
from olmo_hybrid.parity.results import CheckResult
from olmo_hybrid.parity.runners.transformers import patches
from olmo_hybrid.parity.runners.transformers.model_class import load_model_class
from olmo_hybrid.parity.runners.transformers.runner import TransformersRunner
from olmo_hybrid.parity.runners.transformers.weights import ExportWeights
from olmo_hybrid_ref.patches import olmo3moe_on_cpu


def load_export(
    export: HfModel, stored: dict[str, StoredTensor], fusion: Fusion, device: str
) -> tuple[TransformersRunner, CheckResult]:
    """Load an export with its weights memory-mapped. Return its runner and the load check.

    Args:
        export: The export.
        stored: The tensors in its files, named and split as in released models.
        fusion: Which stored tensors transformers joins into one parameter.
        device: Where the model runs.

    Raises:
        ModelRunError: If transformers cannot load it.
    """
    family = export.family
    left_out: dict[str, Shape] = {}
    model, loading_info = _from_pretrained(export, stored, fusion, left_out)
    patches.restore_exact_buffers(model, family.loading.exact_buffers)
    model = model.eval().requires_grad_(False)
    weights = ExportWeights(model, family, stored, fusion, left_out, device)

    loading_info = _with_experts(loading_info, model, export, weights)
    result = check_loading_info(
        loading_info, family.loading.unused_tensors if export.wrapper else ()
    )
    if export.is_upstream:
        result.notes.append(
            "The export carries OLMo-core's modeling code. It ran here with PyTorch in place "
            "of its GPU kernels, which its users will need."
        )
    return TransformersRunner(model, export, weights, device), result


def _from_pretrained(
    export: HfModel, stored: dict[str, StoredTensor], fusion: Fusion, left_out: dict[str, Shape]
) -> tuple[Any, dict[str, Any]]:
    """Return the model and its loading info. `left_out` receives the experts' shapes."""
    family = export.family
    model_class = load_model_class(export)

    def require_plausible_size(empty_model: Any) -> None:
        # A wrong size in the config could otherwise fill the memory with random weights.
        num_needed = empty_model.num_parameters()
        num_stored = sum(math.prod(tensor.shape) for tensor in stored.values())
        if num_needed > 2 * num_stored:
            raise ModelRunError(
                f"its config needs {num_needed:,} parameters, far more than its files hold"
            )

    with ExitStack() as stack:
        if export.is_upstream:
            stack.enter_context(olmo3moe_on_cpu())
        stack.enter_context(errors_blame_model("transformers cannot load it"))
        if export.wrapper:
            config = model_class.config_class.from_dict(dict(export.config))
        else:
            config = model_class.config_class.from_pretrained(export.folder.path)
        stack.enter_context(
            patches.leave_out_experts(model_class, family.weights.modules.values(), left_out)
        )
        stack.enter_context(patches.before_loading_weights(model_class, require_plausible_size))
        try:
            return model_class.from_pretrained(
                export.folder.path,
                config=config,
                dtype=getattr(torch, main_dtype(stored)),
                weights_only=True,
                local_files_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                key_mapping=family.loading.renamed if export.wrapper else None,
                # A config may name kernels on the Hub, which loading would fetch and run.
                attn_implementation="sdpa",
                experts_implementation="eager",
            )
        except RuntimeError as error:
            # transformers hides why it could not fuse tensors. If they fit, only memory is left.
            failed_to_fuse = "automatic conversion of the weights" in str(error)
            if failed_to_fuse and not misfitting(stored, fusion):
                raise out_of_memory() from None
            raise


def misfitting(stored: dict[str, StoredTensor], fusion: Fusion) -> list[str]:
    """Return the names of the tensors that are missing or have the wrong shape."""
    return [
        name
        for name, shape in fusion.shapes.items()
        if name not in stored or stored[name].shape != shape
    ]


def check_loading_info(info: dict[str, Any], ignored_prefixes: tuple[str, ...] = ()) -> CheckResult:
    """Check that transformers loaded every tensor, and needed no others.

    Args:
        info: What `from_pretrained` returns with `output_loading_info`.
        ignored_prefixes: The tensors that need not be loaded, such as a vision tower's.
    """
    names_by_problem = {
        "is missing, so transformers fills it at random": info["missing_keys"],
        "is not a tensor of this model, so transformers ignores it": info["unexpected_keys"],
        "has the wrong shape": [entry[0] for entry in info["mismatched_keys"]],
    }
    result = CheckResult("load")
    for problem, names in names_by_problem.items():
        for name in sorted(names):
            if not name.startswith(ignored_prefixes):
                result.fail(name, f"{name} {problem}", layer_of(name))
    return result


def _with_experts(
    info: dict[str, Any], model: Any, export: HfModel, weights: ExportWeights
) -> dict[str, Any]:
    """Return the loading info as it would be if the experts had not been left out."""
    family = export.family
    specs = family.weights.modules.values()
    suffixes = tuple(f".{spec.path}.{spec.experts}" for spec in specs if spec.experts)
    prefixes = tuple(f"{path}." for path, _ in model.named_modules() if path.endswith(suffixes))
    needed = weights.expert_shapes
    stored = {name for name in weights.stored if name.startswith(prefixes)}

    unexpected = [name for name in info["unexpected_keys"] if not name.startswith(prefixes)]
    mismatched = list(info["mismatched_keys"])
    for name in stored & needed.keys():
        if weights.stored[name].shape != needed[name]:
            mismatched.append((name, weights.stored[name].shape, needed[name]))
    return {
        "missing_keys": [*info["missing_keys"], *(needed.keys() - stored)],
        "unexpected_keys": [*unexpected, *(stored - needed.keys())],
        "mismatched_keys": mismatched,
    }
