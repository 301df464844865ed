"""Build OLMo-core's model from a stored config, in float32 and without GPU-only settings."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from olmo_core.distributed.checkpoint import save_model_and_optim_state
from olmo_core.nn.transformer import Transformer, TransformerConfig
from torch import Tensor, nn

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.formats.dcp_writer import WEIGHTS_FOLDER
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, at_least_1d
from olmo_hybrid.checkpoint.native.classes import CLASS, CLASSES, KINDS, SEE_IMPORT_MODULE
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.schema import GPU_SECTIONS, current_model_config
from olmo_hybrid.checkpoint.native.step import Checkpoint, open_checkpoint, require_shapes
from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid_ref.config_classes import find_config_class, import_user_modules, is_from_olmo_core
from olmo_hybrid_ref.patches import torch_kernels, use_kernels, using_kernels

LM_HEAD = "lm_head.w_out.weight"
EMBEDDINGS = "embeddings.weight"

# These names select a GPU kernel. Each maps to one that computes the same function on a CPU.
_PORTABLE_NAMES = {
    ("LayerNorm", "fused_rms"): "rms",
    ("LayerNorm", "cute_rms"): "rms",
    ("RoPE", "fused"): "default",
    ("Attention", "fused"): "fused_v2",
}
# Keys that start with one of these are removed. That includes dropout, because OLMo-core's torch
# attention applies it even in eval mode.
_TRAINING_ONLY_KEYS = (
    "use_flash",
    "mxfp8_",
    "loss_implementation",
    "dropout",
    "use_experimental_kernels",
    "checkpoint_",
    "recompute_",
    "two_batch_overlap",
)


def build_model(
    model_config: dict[str, Any],
    device: str,
    kernels: str = "torch",
    import_modules: Sequence[Location] = (),
) -> Transformer:
    """Build OLMo-core's model in float32 and in eval mode. No weights are loaded.

    Args:
        model_config: The result of `current_model_config`.
        device: The device of the parameters, such as `meta`.
        kernels: `torch` for our PyTorch kernels, or `fla` for flash-linear-attention.
        import_modules: The modules or .py files that define the user's own config classes.
    """
    config = _portable(model_config, "model", import_user_modules(import_modules))
    blocks = config.pop("blocks")
    # A block of another class may be, or contain, a fused block.
    fused = any(block.get(CLASS) != CLASSES["TransformerBlock"] for block in blocks)
    config |= {"block": blocks[0], "block_overrides": dict(enumerate(blocks))}
    try:
        with using_kernels(kernels, fused=fused), warnings.catch_warnings(action="ignore"):
            model = TransformerConfig.from_dict(config).build(init_device=device)
            _initialize_unsaved_buffers(model)
    except (Refusal, MemoryError):
        raise
    except Exception as error:
        raise Refusal(
            "invalid_config",
            f"OLMo-core cannot build this model: {shorten(error, 300)}.",
            f"Check the config. {SEE_IMPORT_MODULE}",
        ) from error
    use_kernels(model, kernels, fused=fused)
    return model.float().eval().requires_grad_(False)


def unsaved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that are not persistent, which a checkpoint therefore lacks."""
    saved = module.state_dict().keys()
    buffers = module.named_buffers(remove_duplicate=False)
    return {name: buffer for name, buffer in buffers if name not in saved}


def set_buffers(module: nn.Module, buffers: Mapping[str, Tensor], device: str) -> None:
    """Give a module these buffers, which are named as `unsaved_buffers` names them."""
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, buffer.to(device))


def _initialize_unsaved_buffers(model: Any) -> None:
    """Set the buffers that a checkpoint lacks, as `init_weights` does before training."""
    for part in (*model.blocks.values(), model.lm_head):
        built = unsaved_buffers(part)
        if not built:
            continue
        device = next(model.parameters()).device
        part.to_empty(device="cpu")
        for name, buffer in unsaved_buffers(part).items():
            if not built[name].is_meta:
                buffer.copy_(built[name])
            elif buffer.is_floating_point():
                buffer.fill_(torch.nan)
        for module in part.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
        if hasattr(part, "attention"):
            model.init_method.init_attention(
                part.attention,
                d_model=model.d_model,
                block_idx=part.block_idx,
                num_blocks=model.n_layers,
            )
        buffers = unsaved_buffers(part)
        for name, buffer in buffers.items():
            if buffer.isnan().any():
                raise ValueError(f"{name} is not saved, and no reset_parameters sets it")
        part.to(device)
        set_buffers(part, buffers, "cpu")


def model_tensors(model: Transformer, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Return the checkpoint's tensors, after checking their names and shapes against the model.

    A scalar is returned with the shape (1,), which `load_state_dict` accepts.
    """
    shapes = {name: tuple(value.shape) or (1,) for name, value in model.state_dict().items()}
    tensors = {name: at_least_1d(tensor) for name, tensor in checkpoint.tensors.items()}
    return require_shapes(tensors, shapes, optional=[LM_HEAD] if model.tie_word_embeddings else [])


def load_model(
    source: Location, *, config: Location | None = None, import_modules: Sequence[Location] = ()
) -> Transformer:
    """Load the whole original model on the CPU. `load_model(step)(input_ids)` returns logits.

    Args:
        source: A step folder or an unsharded model, as a path or a URL.
        config: A config file to use instead of the step's own.
        import_modules: The modules or .py files that define your own config classes.
    """
    checkpoint = open_checkpoint(source, config)
    checkpoint.check_files()
    model = build_model(checkpoint.model, "meta", import_modules=import_modules)
    state = {
        name: torch.from_numpy(tensor.read_all().astype("float32"))
        for name, tensor in model_tensors(model, checkpoint).items()
    }
    checkpoint.check_files()
    if model.tie_word_embeddings:
        state[LM_HEAD] = state[EMBEDDINGS]
    model.load_state_dict(state, assign=True)
    return model


def save_random_checkpoint(experiment: dict[str, Any], step: Path, seed: int = 0) -> None:
    """Save a checkpoint with random weights, using OLMo-core's own writer.

    No norm weight is one and no bias is zero, so a mistake in any tensor changes the output.

    Args:
        experiment: The config, which is saved too. Its `model` entry describes the model.
        step: The step folder to write.
        seed: The seed of the weights.
    """
    model = build_model(current_model_config(experiment["model"], any_class=True), "meta")
    with torch_kernels():
        model.init_seed = seed
        model.init_weights(device=torch.device("cpu"))
    # The fused model casts itself to bfloat16 as it is initialized.
    model.float()
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if "norm" in name or name.endswith("ssmax_scale"):
            weight.uniform_(0.5, 1.5, generator=generator)
        elif not name.endswith(("A_log", "dt_bias")):
            fan_in = weight.shape[-1] if weight.ndim > 1 else model.d_model
            weight.normal_(0, fan_in**-0.5, generator=generator)
    with warnings.catch_warnings(action="ignore"):
        save_model_and_optim_state(step / WEIGHTS_FOLDER, model)
    (step / CONFIG).write_bytes(to_json(experiment))


def _portable(value: Any, path: str, user_modules: Sequence[ModuleType]) -> Any:
    """Return a config value with verified classes, and no GPU-only or training-only settings."""
    if isinstance(value, list):
        return [
            _portable(item, f"{path}.{index}", user_modules) for index, item in enumerate(value)
        ]
    if not isinstance(value, dict):
        return value
    if CLASS not in value:
        return {key: _portable(item, f"{path}.{key}", user_modules) for key, item in value.items()}

    config_class = find_config_class(value[CLASS], path, user_modules)
    # A field that a user's class adds is kept, whatever its name.
    user_fields = set()
    if not is_from_olmo_core(config_class):
        user_fields = {field.name for field in fields(config_class)}
        for base in filter(is_from_olmo_core, config_class.__mro__):
            user_fields -= getattr(base, "__dataclass_fields__", {}).keys()
    section = {
        key: _portable(item, f"{path}.{key}", user_modules)
        for key, item in value.items()
        if key in user_fields or not (key.startswith(_TRAINING_ONLY_KEYS) or key in GPU_SECTIONS)
    }
    section[CLASS] = _full_name(config_class)
    for base in config_class.__mro__:
        kind = KINDS.get(_full_name(base), "")
        if name := _PORTABLE_NAMES.get((kind, str(section.get("name")))):
            section["name"] = name
        if kind == "Attention":
            section["backend"] = "torch"
    return section


def _full_name(config_class: type) -> str:
    return f"{config_class.__module__}.{config_class.__name__}"
