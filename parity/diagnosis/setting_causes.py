"""Wrong settings: which values are worth trying, and how to explain each difference."""

from dataclasses import replace
from typing import Any

import transformers
from packaging.version import Version

from olmo_hybrid.parity.checks.settings import (
    LIVE_SETTINGS,
    Settings,
    describe_difference,
    describe_value,
    unscaled_rope,
    unscaled_theta,
)
from olmo_hybrid.parity.results import Diagnosis

KNOWN_BUG = "known transformers bug"

_COMMON_ACTIVATIONS = ("silu", "gelu_pytorch_tanh")
_COMMON_EPSILONS = (1e-5, 1e-6, 1e-8, 1e-12)
_COMMON_THETAS = (1e4, 5e5, 1e5, 1e6, 5e6, 8e6, 1e7)


def guess_settings(
    loaded: Settings, first_bad_position: int | None, head_dim: int
) -> list[Settings]:
    """Return changes that might fix a layer. This is for a trace that holds no settings.

    Args:
        loaded: The settings of the export's layer.
        first_bad_position: The first token at which the mixer's output is wrong.
        head_dim: The size of the layer's attention heads.
    """
    other_order = "pre-norm" if loaded["norm_order"] == "post-norm" else "post-norm"
    guesses: list[Settings] = [{"norm_order": other_order}]
    for activation in _COMMON_ACTIVATIONS:
        guesses.append(
            {key: activation for key in ("activation", "conv_activation") if key in loaded}
        )
    for eps in _COMMON_EPSILONS:
        guesses.append({key: eps for key in ("norm_eps", "qk_norm_eps") if key in loaded})
        if "output_norm_eps" in loaded:
            guesses.append({"output_norm_eps": eps})
    for key, value in loaded.items():
        if isinstance(value, bool):
            guesses.append({key: not value})

    is_attention = "rope" in loaded
    if is_attention:
        guesses.append({"rope": None})
        guesses.append({"score_scale": head_dim**-0.5})
        num_frequencies = len(loaded["rope"]["frequencies"]) if loaded["rope"] else head_dim // 2
        for theta in _COMMON_THETAS:
            guesses.append({"rope": unscaled_rope(theta, num_frequencies)})
        guesses.append({"window": None})
        # A sliding window first changes the output at the position that equals its size.
        guesses.append({"window": first_bad_position})
    return guesses


def explain_setting(
    layer: int, key: str, expected: Any, loaded: Any, config: dict[str, Any]
) -> Diagnosis:
    """Return the diagnosis for one wrong setting.

    Args:
        layer: The layer's index.
        key: The setting's key in `LIVE_SETTINGS`.
        expected: The correct value.
        loaded: The value in the export's layer.
        config: The export's config.json, as it is stored.
    """
    diagnosis = _explain_by_usual_keys(layer, key, expected, loaded, config)
    if config["model_type"] == "olmo_core":
        fix = "Correct this layer's entry under blocks in config.json, or convert again."
        return replace(diagnosis, fix=fix)
    return diagnosis


def _explain_by_usual_keys(
    layer: int, key: str, expected: Any, loaded: Any, config: dict[str, Any]
) -> Diagnosis:
    setting = LIVE_SETTINGS[key]
    detail = describe_difference(key, expected, loaded)
    if key != "rope":
        value = "null" if expected is None else describe_value(expected)
        return Diagnosis(layer, setting.cause, detail, setting.fix.format(value))

    if expected is None:
        fix = (
            'Set rope_parameters to {"rope_theta": null, "rope_type": "default"}; '
            "null alone means theta 10000."
        )
        return Diagnosis(layer, "RoPE on", detail, fix)

    theta = unscaled_theta(expected)
    if config["model_type"] == "olmo3":
        bug = _explain_olmo3_rope_bug(layer, theta, detail, config)
        if bug:
            return bug

    fix = setting.fix
    if theta:
        fix = f'Set rope_parameters to {{"rope_theta": {theta:.10g}, "rope_type": "default"}}.'
    if loaded is None:
        return Diagnosis(layer, "RoPE off", detail, fix)
    if theta and unscaled_theta(loaded):
        return Diagnosis(layer, "RoPE theta", detail, fix)
    return Diagnosis(layer, setting.cause, detail, fix)


def _explain_olmo3_rope_bug(
    layer: int, theta: float | None, detail: str, config: dict[str, Any]
) -> Diagnosis | None:
    """Return a diagnosis if the config is correct, but this transformers does not follow it.

    `theta` is the source's, or None if the source scales RoPE in this layer.
    """
    release = transformers.__version__
    layer_types = config.get("layer_types")
    is_sliding = layer_types[layer] == "sliding_attention" if layer_types else layer % 4 != 3
    parameters = config.get("rope_parameters") or {}
    stored_theta = parameters.get("rope_theta", config.get("rope_theta"))
    theta_is_correct = theta is not None and theta == stored_theta
    both_are_scaled = theta is None and parameters.get("rope_type") != "default"

    fix = "Nest rope_parameters under full_attention and sliding_attention, as convert does."
    if Version(release) < Version("5.13"):
        if not (is_sliding and theta_is_correct):
            return None
        bug = "scales RoPE on sliding layers too"
        fix = "Use transformers 5.13 or later."
    elif "rope_theta" in parameters and (theta_is_correct or both_are_scaled):
        bug = "loses a flat rope_parameters for olmo3"
    elif is_sliding and theta_is_correct and "sliding_attention" not in parameters:
        bug = "gives a top-level rope_theta only to full layers"
    else:
        return None
    return Diagnosis(layer, KNOWN_BUG, f"{detail}: transformers {release} {bug}", fix)
