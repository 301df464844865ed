"""Check that the settings that a loaded layer really uses are the source's.

The settings are read from the live modules of both models, not from their configs.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from olmo_hybrid.convert.parts import setting_for_parity
from olmo_hybrid.parity.checks.base import Check, Comparison, LayerPair
from olmo_hybrid.parity.results import CheckResult

Settings = dict[str, Any]
"""A layer's settings, by the keys of `LIVE_SETTINGS`."""


@dataclass(frozen=True)
class LiveSetting:
    """How reports describe one setting."""

    label: str
    cause: str
    """The `cause` of the diagnosis when the setting is wrong."""
    fix: str
    """What to do about it. `{}` stands for the correct value."""


def _declared(key: str, cause: str, fix: str | None = None) -> dict[str, LiveSetting]:
    """Return the entry of a setting that the converter declares with this `parity_key`.

    The label is the declaration's, and the usual fix is to set its key in config.json.
    """
    declared = setting_for_parity(key)
    assert declared is not None and (fix or declared.hf_key), key
    return {key: LiveSetting(declared.label, cause, fix or f"Set {declared.hf_key} to {{}}.")}


# Traces store these keys, and reports store the causes, so neither may change.
LIVE_SETTINGS = {
    # The layer and its MLP
    "norm_order": LiveSetting(
        "the norm order", "norm order", "No config key sets it: convert with --custom-code."
    ),
    "norm_eps": LiveSetting("the block norms' epsilon", "norm epsilon", "Set rms_norm_eps to {}."),
    **_declared("activation", "activation"),
    # Attention. For RoPE, the diagnosis names a more exact cause and fix where it can.
    **_declared("rope", "RoPE scaling", "Convert again to get the source's rope_parameters."),
    **_declared("qk_norm_eps", "norm epsilon", "Set rms_norm_eps to {}."),
    **_declared("score_scale", "attention scale", "Set query_pre_attn_scalar to head_dim."),
    **_declared("scalable_softmax", "scalable softmax"),
    **_declared(
        "window",
        "window",
        "Correct sliding_window and layer_types; for a hybrid, convert with --custom-code.",
    ),
    **_declared(
        "attention_gate", "output gate", "Set attention_gate_type to {}, with the source's g_proj."
    ),
    # GatedDeltaNet and KDA
    **_declared("conv_activation", "activation"),
    **_declared("negative_eigenvalues", "beta range"),
    **_declared(
        "output_norm_eps", "norm epsilon", "No stock key sets it alone: convert with --custom-code."
    ),
    "output_gate": LiveSetting(
        "KDA's output gate", "output gate", "Gate with {} in the modeling file."
    ),
    # Experts
    "normalized_routing": LiveSetting(
        "normalizing the experts' weights", "routing scale", "Set norm_topk_prob to {}."
    ),
    **_declared("routing_norm", "routing scale"),
    **_declared("restore_weight_scale", "routing scale"),
    **_declared("original_top_k", "routing scale"),
    **_declared("gating_function", "gating function"),
}


class SettingsCheck(Check):
    """Compares the settings of each layer, where both models show theirs."""

    def after_layer(self, comparison: Comparison, pair: LayerPair) -> CheckResult:
        return check_settings(pair.index, pair.original.settings, pair.candidate.settings)


def check_settings(index: int, expected: Settings | None, loaded: Settings | None) -> CheckResult:
    """Compare the settings of one layer. The check does not run if either model's are unknown.

    Args:
        index: The layer's index.
        expected: The settings of the source's layer.
        loaded: The settings of the export's layer.
    """
    if expected is None or loaded is None:
        return CheckResult("settings", ran=False)
    result = CheckResult("settings")
    name = f"blocks.{index}"
    # Every attention layer has a window setting, even if it is None, and no other layer has.
    if ("window" in loaded) != ("window" in expected):
        result.fail(name, "the layer is of the other type in the source", index)
    for key, value in differing_settings(expected, loaded).items():
        result.fail(name, describe_difference(key, value, loaded[key]), index)
    return result


def differing_settings(expected: Settings, loaded: Settings) -> Settings:
    """Return the expected value of each setting that is loaded with another value."""
    return {
        key: value
        for key, value in expected.items()
        if key in loaded and not _are_equal(value, loaded[key])
    }


def _are_equal(expected: Any, loaded: Any) -> bool:
    if isinstance(expected, float) and isinstance(loaded, float):
        return math.isclose(expected, loaded, rel_tol=1e-9)
    if isinstance(expected, dict) and isinstance(loaded, dict):
        return _is_same_rope(expected, loaded)
    return bool(expected == loaded)


def _is_same_rope(expected: Settings, loaded: Settings) -> bool:
    """Compare two RoPE settings. Each has `frequencies`, and its attention factor as `gain`."""
    # Both libraries compute the frequencies in float32, in slightly different ways.
    return (
        expected.keys() == loaded.keys()
        and len(expected["frequencies"]) == len(loaded["frequencies"])
        and np.allclose(expected["frequencies"], loaded["frequencies"], rtol=2e-5, atol=0)
        and math.isclose(expected["gain"], loaded["gain"], rel_tol=1e-5)
    )


def unscaled_rope(theta: float, num_frequencies: int) -> Settings:
    """Return the setting for RoPE with this theta and no scaling."""
    exponents = np.arange(num_frequencies) / num_frequencies
    return {"frequencies": (theta**-exponents).tolist(), "gain": 1.0}


def unscaled_theta(rope: Settings) -> float | None:
    """Return the theta of a RoPE setting, or None if its frequencies are scaled."""
    frequencies = np.array(rope["frequencies"])
    if frequencies.size < 2 or frequencies[-1] <= 0:
        return None
    theta = float(frequencies[-1] ** (-frequencies.size / (frequencies.size - 1)))
    if not _is_same_rope(rope, unscaled_rope(theta, frequencies.size)):
        return None
    return float(f"{theta:.5g}")


def describe_difference(key: str, expected: Any, loaded: Any) -> str:
    """Return a clause that says how the export's value of a setting differs from the source's."""
    in_export = describe_value(loaded)
    in_source = describe_value(expected)
    if in_source == in_export:
        in_source = "different"
    return f"{LIVE_SETTINGS[key].label} is {in_export} in the export but {in_source} in the source"


def describe_value(value: Any) -> str:
    """Return a setting's value in words."""
    if value is None:
        return "off"
    if not isinstance(value, dict):
        return str(value).lower()
    if value.get("dynamic"):
        return "changing with the input's length"
    theta = unscaled_theta(value)
    if theta:
        return f"theta {theta:.10g}"
    slowest = value["frequencies"][-1]
    return f"scaled (slowest frequency {slowest:.5g}, attention factor {value['gain']:.4g})"
