"""The settings that a loaded layer really uses: read them, compare them, and try others."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from olmo_hybrid_ref.settings import rotation

from .export_model import LayerCall

Settings = dict[str, Any]
"""With the keys that `olmo_hybrid_ref.settings.block_settings` gives."""

_SAME_ACTIVATION = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}


def loaded_settings(call: LayerCall, config: Any) -> Settings:
    mixer, activation = call.mixer, _SAME_ACTIVATION.get(config.hidden_act, config.hidden_act)
    settings: Settings = {
        "norm_order": "post-norm" if _is_post_norm(call) else "pre-norm",
        "activation": activation,
    }
    settings |= {
        key: getattr(norms[0], _eps_attribute(norms[0])) for key, norms in _norms(call).items()
    }
    if call.is_linear:
        negative = getattr(mixer, "allow_neg_eigval", False)
        return settings | {"conv_activation": activation, "negative_eigenvalues": negative}
    tables, rope = call.kwargs.get("position_embeddings"), None
    if tables is not None:
        rope = rotation(*(table[0, 1].chunk(2)[0] for table in tables))
        if _changes_with_length(config.rope_parameters):
            rope["dynamic"] = True
    return settings | {"window": getattr(mixer, "sliding_window", None), "rope": rope}


def differing_settings(wanted: Settings, loaded: Settings) -> Settings:
    """The wanted values of the settings that differ."""
    return {
        key: value
        for key, value in wanted.items()
        if key in loaded and not _same(value, loaded[key])
    }


def plain_theta(rope: Settings) -> float | None:
    """The theta whose unscaled RoPE this is, if any."""
    frequencies = np.array(rope["frequencies"])
    if frequencies.size < 2 or frequencies[-1] <= 0:
        return None
    theta = float(frequencies[-1] ** (-frequencies.size / (frequencies.size - 1)))
    return float(f"{theta:.5g}") if _same(rope, plain_rope(theta, frequencies.size)) else None


def plain_rope(theta: float, count: int) -> Settings:
    return {"frequencies": (theta ** -(np.arange(count) / count)).tolist(), "gain": 1.0}


@contextmanager
def using(call: LayerCall, settings: Settings) -> Iterator[None]:
    """Have a layer run with other settings for the length of a block."""
    mixer, length, device = call.mixer, call.hidden.shape[1], call.hidden.device
    with ExitStack() as stack:

        def change(owner: Any, name: str, value: Any) -> None:
            stack.enter_context(patch.object(owner, name, value, create=True))

        for key, value in settings.items():
            if key.endswith("_eps"):
                for norm in _norms(call)[key]:
                    change(norm, _eps_attribute(norm), value)
            elif key == "activation":
                act = getattr(call.layer.mlp, "experts", call.layer.mlp).act_fn
                change(act, "forward", ACT2FN[value].forward)
            elif key == "conv_activation":
                change(mixer, "activation", value)
            elif key == "negative_eigenvalues":
                change(mixer, "allow_neg_eigval", value)
            elif key == "window":
                positions = torch.arange(length, device=device)
                distance = (positions[:, None] - positions)[None, None]
                mask = (distance >= 0) & (distance < (value or length))
                stack.enter_context(patch.dict(call.kwargs, attention_mask=mask))
                change(mixer, "sliding_window", value)
            elif key == "rope":
                tables = _tables(value, length, mixer.head_dim, device)
                stack.enter_context(patch.dict(call.kwargs, position_embeddings=tables))
            elif key == "norm_order":
                for norm, module in zip(
                    _norms(call)["norm_eps"], (mixer, call.layer.mlp), strict=True
                ):
                    stack.enter_context(_moved(norm, module, after=value == "post-norm"))
        yield


def _same(wanted: Any, loaded: Any) -> bool:
    if not (isinstance(wanted, dict) and isinstance(loaded, dict)):
        return bool(wanted == loaded)
    # Both libraries compute the frequencies in float32, in slightly different ways.
    return (
        wanted.keys() == loaded.keys()
        and len(wanted["frequencies"]) == len(loaded["frequencies"])
        and np.allclose(wanted["frequencies"], loaded["frequencies"], rtol=2e-5, atol=0)
        and math.isclose(wanted["gain"], loaded["gain"], rel_tol=1e-5)
    )


def _changes_with_length(parameters: Settings) -> bool:
    return (
        parameters.get("rope_type") == "dynamic"
        or parameters.get("short_factor") != parameters.get("long_factor")
        or any(
            _changes_with_length(inner) for inner in parameters.values() if isinstance(inner, dict)
        )
    )


def _is_post_norm(call: LayerCall) -> bool:
    return hasattr(call.layer, "post_feedforward_layernorm")


def _norms(call: LayerCall) -> dict[str, list[nn.Module]]:
    """The norms that each epsilon setting governs."""
    layer, mixer = call.layer, call.mixer
    if _is_post_norm(call):
        norms = {"norm_eps": [layer.post_attention_layernorm, layer.post_feedforward_layernorm]}
    else:
        norms = {"norm_eps": [layer.input_layernorm, layer.post_attention_layernorm]}
    if call.is_linear:
        norms["output_norm_eps"] = [mixer.o_norm if hasattr(mixer, "o_norm") else mixer.norm]
    elif hasattr(mixer, "q_norm"):
        norms["qk_norm_eps"] = [mixer.q_norm, mixer.k_norm]
    return norms


def _eps_attribute(norm: nn.Module) -> str:
    return "variance_epsilon" if hasattr(norm, "variance_epsilon") else "eps"


def _tables(
    rope: Settings | None, length: int, head_dim: int, device: Any
) -> tuple[Tensor, Tensor]:
    rope = rope or {"frequencies": [0.0] * (head_dim // 2), "gain": 1.0}
    angles = torch.outer(torch.arange(length), torch.tensor(rope["frequencies"] * 2))[None].to(
        device
    )
    return angles.cos() * rope["gain"], angles.sin() * rope["gain"]


@contextmanager
def _moved(norm: nn.Module, module: nn.Module, *, after: bool) -> Iterator[None]:
    """Apply a norm to a module's output or input, and no longer where the layer applies it."""
    normalise = norm.forward

    def on_output(_: Any, inputs: Any, output: Any) -> Any:
        return (
            (normalise(output[0]), *output[1:]) if isinstance(output, tuple) else normalise(output)
        )

    def on_input(_: Any, args: Any, kwargs: Any) -> Any:
        if args:
            return (normalise(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": normalise(kwargs["hidden_states"])}

    hook = (
        module.register_forward_hook(on_output)
        if after
        else module.register_forward_pre_hook(on_input, with_kwargs=True)
    )
    with hook, patch.object(norm, "forward", lambda x: x):
        yield
