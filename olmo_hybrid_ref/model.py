"""Build OLMo-core's model from a stored config, in float32 and without GPU-only settings."""

import warnings
from pathlib import Path
from typing import Any

import torch
from olmo_core.distributed.checkpoint import save_model_and_optim_state
from olmo_core.exceptions import OLMoConfigurationError
from olmo_core.nn.transformer import Transformer, TransformerConfig

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.formats.dcp_writer import WEIGHTS_FOLDER
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor
from olmo_hybrid.checkpoint.native.classes import CLASS, CLASSES, KINDS
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.checkpoint.native.step import Checkpoint, open_checkpoint, require_shapes
from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.locations import Location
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


def build_model(model_config: dict[str, Any], device: str, kernels: str = "torch") -> Transformer:
    """Build OLMo-core's model in float32 and in eval mode. No weights are loaded.

    Args:
        model_config: The result of `current_model_config`.
        device: The device of the parameters, such as `meta`.
        kernels: `torch` for our PyTorch kernels, or `fla` for flash-linear-attention.
    """
    config = _portable(model_config)
    blocks = config.pop("blocks")
    fused = any(block[CLASS] == CLASSES["OLMoDDPTransformerBlock"] for block in blocks)
    config |= {"block": blocks[0], "block_overrides": dict(enumerate(blocks))}
    try:
        with using_kernels(kernels, fused=fused), warnings.catch_warnings(action="ignore"):
            model = TransformerConfig.from_dict(config).build(init_device=device)
    except (
        OLMoConfigurationError,
        AssertionError,
        NotImplementedError,
        ValueError,
        TypeError,
    ) as error:
        raise Refusal(
            "invalid_config",
            f"OLMo-core cannot build this model: {shorten(error, 300)}.",
            "Check the config.",
        ) from None
    use_kernels(model, kernels, fused=fused)
    return model.float().eval().requires_grad_(False)


def model_tensors(model: Transformer, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Return the checkpoint's tensors, after checking their names and shapes against the model."""
    shapes = {name: tuple(value.shape) for name, value in model.state_dict().items()}
    return require_shapes(
        checkpoint.tensors, shapes, optional=[LM_HEAD] if model.tie_word_embeddings else []
    )


def load_model(source: Location, *, config: Location | None = None) -> Transformer:
    """Load the whole original model on the CPU. `load_model(step)(input_ids)` returns logits.

    Args:
        source: A step folder or an unsharded model, as a path or a URL.
        config: A config file to use instead of the step's own.
    """
    checkpoint = open_checkpoint(source, config)
    checkpoint.check_files()
    model = build_model(checkpoint.model, "meta")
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
    model = build_model(current_model_config(experiment["model"]), "meta")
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


def _portable(value: Any) -> Any:
    """Return a config value without GPU-only names and training-only keys."""
    if isinstance(value, list):
        return [_portable(item) for item in value]
    if not isinstance(value, dict) or CLASS not in value:
        return value
    kind = KINDS[value[CLASS]]
    section = {
        key: _portable(item)
        for key, item in value.items()
        if not key.startswith(_TRAINING_ONLY_KEYS)
    }
    if name := _PORTABLE_NAMES.get((kind, str(section.get("name")))):
        section["name"] = name
    if kind == "Attention":
        section["backend"] = "torch"
    return section
