"""Build OLMo-core's model from a stored config, in float32 and free of GPU-only choices."""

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
from olmo_hybrid_ref.kernels import torch_kernels, use_kernels, using_kernels

HEAD = "lm_head.w_out.weight"
EMBEDDINGS = "embeddings.weight"

# Names that pick a GPU kernel for the same function.
_PORTABLE_NAMES = {
    ("LayerNorm", "fused_rms"): "rms",
    ("LayerNorm", "cute_rms"): "rms",
    ("RoPE", "fused"): "default",
    ("Attention", "fused"): "fused_v2",
}
# OLMo-core's torch attention applies dropout even in eval mode.
_TRAINING_CHOICES = (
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
    """Build from what `current_model_config` gives. Each block brings its kernels as it runs."""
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
            f"OLMo-core cannot build this model: {shorten(error, 300)}. Check the config.",
        ) from None
    use_kernels(model, kernels, fused=fused)
    return model.float().eval().requires_grad_(False)


def model_tensors(model: Transformer, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """The checkpoint's tensors, once it is certain that they are the model's."""
    shapes = {name: tuple(value.shape) for name, value in model.state_dict().items()}
    return require_shapes(
        checkpoint.tensors, shapes, optional=[HEAD] if model.tie_word_embeddings else []
    )


def load_model(source: Location, *, config: Location | None = None) -> Transformer:
    """The whole original model on the CPU: `load_model(step)(input_ids)` gives logits."""
    checkpoint = open_checkpoint(source, config)
    checkpoint.check_files()
    model = build_model(checkpoint.model, "meta")
    state = {
        name: torch.from_numpy(t.read_all().astype("float32"))
        for name, t in model_tensors(model, checkpoint).items()
    }
    checkpoint.check_files()
    if model.tie_word_embeddings:
        state[HEAD] = state[EMBEDDINGS]
    model.load_state_dict(state, assign=True)
    return model


def save_random_checkpoint(experiment: dict[str, Any], step: Path, seed: int = 0) -> None:
    """Have OLMo-core save a model whose every weight matters: no gain is one and no bias zero."""
    model = build_model(current_model_config(experiment["model"]), "meta")
    with torch_kernels():
        model.init_seed = seed
        model.init_weights(device=torch.device("cpu"))
    # The fused model casts itself to bfloat16 as it is initialised.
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
    if isinstance(value, list):
        return [_portable(item) for item in value]
    if not isinstance(value, dict) or CLASS not in value:
        return value
    kind = KINDS[value[CLASS]]
    section = {
        key: _portable(item) for key, item in value.items() if not key.startswith(_TRAINING_CHOICES)
    }
    if name := _PORTABLE_NAMES.get((kind, str(section.get("name")))):
        section["name"] = name
    if kind == "Attention":
        section["backend"] = "torch"
    return section
