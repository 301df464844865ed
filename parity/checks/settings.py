"""Are the settings that a loaded layer really uses the source's?"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from olmo_hybrid.parity.findings import Finding, Outcome, Ran

Settings = dict[str, Any]

_SUBJECTS = {
    "norm_order": "the norm order",
    "norm_eps": "the block norms' epsilon",
    "qk_norm_eps": "the QK norms' epsilon",
    "output_norm_eps": "the output norm's epsilon",
    "activation": "the MLP's activation",
    "conv_activation": "the convolution's activation",
    "negative_eigenvalues": "doubling beta",
    "window": "the window",
    "rope": "RoPE",
    "score_scale": "the scale of attention scores",
    "normalized_routing": "normalising the experts' weights",
    "routing_norm": "the norm of the experts' weights",
    "restore_weight_scale": "multiplying the experts' weights by their number",
    "original_top_k": "the number of experts that their weights are scaled for",
    "gating_function": "the router's gating function",
    "output_gate": "KDA's output gate",
    "attention_gate": "attention's output gate",
    "scalable_softmax": "scalable softmax",
}


def check_settings(
    index: int, wanted: Settings | None, loaded: Settings | None
) -> Iterator[Outcome]:
    if wanted is None or loaded is None:
        return
    yield Ran("settings")
    messages = [
        difference_in_words(key, value, loaded[key])
        for key, value in differing_settings(wanted, loaded).items()
    ]
    if ("window" in loaded) != ("window" in wanted):
        messages.insert(0, "the layer is of the other type in the source")
    yield from (Finding("settings", index, f"blocks.{index}", message) for message in messages)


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


def _same(wanted: Any, loaded: Any) -> bool:
    if isinstance(wanted, float) and isinstance(loaded, float):
        return math.isclose(wanted, loaded, rel_tol=1e-9)
    if not (isinstance(wanted, dict) and isinstance(loaded, dict)):
        return bool(wanted == loaded)
    # Both libraries compute the frequencies in float32, in slightly different ways.
    return (
        wanted.keys() == loaded.keys()
        and len(wanted["frequencies"]) == len(loaded["frequencies"])
        and np.allclose(wanted["frequencies"], loaded["frequencies"], rtol=2e-5, atol=0)
        and math.isclose(wanted["gain"], loaded["gain"], rel_tol=1e-5)
    )


def difference_in_words(key: str, wanted: Any, loaded: Any) -> str:
    subject = _SUBJECTS[key]
    ours, theirs = shown(loaded), shown(wanted)
    theirs = "otherwise" if ours == theirs else theirs
    return f"{subject} is {ours} in the export but {theirs} in the source"


def shown(value: Any) -> str:
    if isinstance(value, dict):
        if value.get("dynamic"):
            return "changing with the input's length"
        theta = plain_theta(value)
        return (
            f"theta {theta:.10g}"
            if theta
            else (
                f"scaled (slowest frequency {value['frequencies'][-1]:.5g}, "
                f"gain {value['gain']:.4g})"
            )
        )
    return "off" if value is None else str(value).lower()
