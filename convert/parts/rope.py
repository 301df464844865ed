"""Rotary embeddings, compared by the frequencies that each library really computes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from olmo_hybrid.checkpoint.native.classes import CLASS, CLASSES, KINDS
from olmo_hybrid.convert.settings import values as v
from olmo_hybrid.convert.settings.fields import OPTIONAL_SECTION, Only, Read, Tables, inert

Parameters = dict[str, Any]

_GAIN = {"attention_rescale_factor": Read(v.POSITIVE, 1.0)}
_OLD_CONTEXT = {"old_context_len": Read(v.LENGTH, 8192)}
TABLES: Tables = {
    "RoPE": {
        "name": Only(("default", "fused", "complex"), "default"),
        "theta": Read(v.THETA, 500_000),
        "no_global_rope": Read(v.FLAG, False),
        "scaling": OPTIONAL_SECTION,
        "partial_rotary_factor": Read(v.FRACTION, 1.0),
        **inert("full_precision"),
    },
    "ABFRoPEScaling": {"new_theta": Read(v.THETA, 8_000_000), **_GAIN},
    "PIRoPEScaling": {"factor": Read(v.POSITIVE, 2.0), **_GAIN},
    "StepwiseRoPEScaling": {
        "factor": Read(v.POSITIVE, 32.0),
        "low_freq_proportion": Read(v.PROPORTION, 0.0),
        "high_freq_proportion": Read(v.FRACTION, 0.25),
        **_OLD_CONTEXT,
        **_GAIN,
    },
    "YaRNRoPEScaling": {
        "factor": Read(v.POSITIVE, 8.0),
        "beta_fast": Read(v.POSITIVE, 32),
        "beta_slow": Read(v.POSITIVE, 1),
        **_OLD_CONTEXT,
        # OLMo-core 2.x wrote this field for YaRN but never used it.
        **inert("attention_rescale_factor"),
    },
}


@dataclass(frozen=True, eq=False)
class Rope:
    parameters: Parameters
    """How Hugging Face spells it: the value of `rope_parameters`."""
    frequencies: np.ndarray
    gain: float
    interleaved: bool = False
    """Neighbouring channels are paired. That is a layout of q and k, not another function."""

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Rope)
            and self.frequencies.shape == other.frequencies.shape
            and np.allclose(self.frequencies, other.frequencies, rtol=1e-9, atol=0)
            and math.isclose(self.gain, other.gain, rel_tol=1e-7)
        )

    def __str__(self) -> str:
        return (
            f"{self.summary} ({2 * self.frequencies.size} channels, "
            f"slowest {self.frequencies[-1]:.4g})"
        )

    @property
    def summary(self) -> str:
        text = f"theta {self.parameters['rope_theta']:.10g}"
        if self.scaled:
            text += f" with {self.parameters['rope_type']} scaling by {self.parameters['factor']:g}"
        if self.gain != 1:
            text += f", gain {self.gain:.4g}"
        if self.parameters.get("partial_rotary_factor", 1) != 1:
            text += f", partial_rotary_factor {self.parameters['partial_rotary_factor']:g}"
        return text

    @property
    def scaled(self) -> bool:
        return bool(self.parameters["rope_type"] != "default")


def from_hf(parameters: Parameters, dim: int) -> Rope:
    """`parameters` must be complete, as `HfConfig.rope` makes them."""
    kind, plain = parameters["rope_type"], _plain(parameters["rope_theta"], dim)
    gain = parameters.get("attention_factor", 1.0)
    if kind == "linear":
        frequencies = plain / parameters["factor"]
    elif kind == "llama3":
        frequencies = _banded(plain, parameters)
    elif kind == "longrope":
        frequencies = plain / np.resize(parameters["long_factor"], plain.size)
    elif kind == "yarn":
        low, high = _yarn_ends(parameters, dim)
        high = min(high, dim - 1)
        frequencies = _ramped(plain, parameters["factor"], low, (high - low) or 1e-3)
    else:
        frequencies = plain
    return Rope(parameters, frequencies, gain)


def from_native(rope: dict[str, Any], scaling: dict[str, Any] | None, dim: int) -> Rope:
    """Compute OLMo-core's frequencies, and find the parameters that make HF compute the same."""
    scaling = scaling or {}
    kind = KINDS.get(scaling.get(CLASS, ""), "")
    theta, gain = (
        scaling.get("new_theta", rope["theta"]),
        scaling.get("attention_rescale_factor", 1.0),
    )
    parameters: Parameters = {"rope_type": "default", "rope_theta": float(theta)}
    if rope["partial_rotary_factor"] != 1:
        parameters["partial_rotary_factor"] = rope["partial_rotary_factor"]
    common = dict(parameters)
    frequencies = plain = _plain(theta, dim)
    if "factor" in scaling:
        parameters["factor"] = factor = float(scaling["factor"])
    if "old_context_len" in scaling:
        parameters["original_max_position_embeddings"] = scaling["old_context_len"]

    if kind == "PIRoPEScaling":
        parameters["rope_type"], frequencies = "linear", plain / factor
    elif kind == "StepwiseRoPEScaling":
        parameters |= {
            "rope_type": "llama3",
            "low_freq_factor": 1 / (1 - scaling["low_freq_proportion"]),
            "high_freq_factor": 1 / scaling["high_freq_proportion"],
        }
        frequencies = _banded(plain, parameters)
    elif kind == "YaRNRoPEScaling":
        gain = yarn_gain(factor)
        parameters |= {"rope_type": "yarn", "attention_factor": gain}
        parameters |= {beta: scaling[beta] for beta in ("beta_fast", "beta_slow")}
        low, high = _yarn_ends(parameters, dim)
        # OLMo-core ends the ramp at the last frequency; HF lets it run on past it.
        high = min(high, plain.size - 1)
        frequencies = _ramped(plain, factor, low, max(high - low, 1e-3))
        if from_hf(parameters, dim) != Rope(parameters, frequencies, gain):
            low = min(low, plain.size - 1)
            parameters["beta_fast"] = _turns_at(low + 0.5, parameters, dim)
            parameters["beta_slow"] = _turns_at(max(high, low + 1) - 0.5, parameters, dim)

    if gain != 1 and kind != "YaRNRoPEScaling":
        # Only this type takes both a gain and any frequencies. With equal lists it is static.
        divisors = (plain / frequencies).tolist()
        parameters = common | {
            "rope_type": "longrope",
            "factor": parameters.get("factor", 1.0),
            "attention_factor": float(gain),
            "short_factor": divisors,
            "long_factor": divisors,
            "original_max_position_embeddings": scaling.get("old_context_len", 8192),
        }
    return Rope(parameters, frequencies, gain, interleaved=rope["name"] == "complex")


def to_native(rope: Rope) -> dict[str, Any]:
    """The nearest OLMo-core config. Reading it back shows whether it is the same."""
    given = rope.parameters
    kind, context = given["rope_type"], given.get("original_max_position_embeddings")
    native = {CLASS: CLASSES["RoPE"], "theta": round(given["rope_theta"])}
    native["partial_rotary_factor"] = float(given.get("partial_rotary_factor", 1))
    if kind in ("linear", "longrope"):
        native["scaling"] = {
            CLASS: CLASSES["PIRoPEScaling"],
            "factor": given.get("long_factor", [given["factor"]])[0],
            "attention_rescale_factor": rope.gain,
        }
    elif kind == "llama3":
        native["scaling"] = {
            CLASS: CLASSES["StepwiseRoPEScaling"],
            "factor": given["factor"],
            "low_freq_proportion": 1 - 1 / given["low_freq_factor"],
            "high_freq_proportion": 1 / given["high_freq_factor"],
            "old_context_len": context,
        }
    elif kind == "yarn":
        betas = {beta: max(1, int(given[beta])) for beta in ("beta_fast", "beta_slow")}
        native["scaling"] = {
            CLASS: CLASSES["YaRNRoPEScaling"],
            "factor": given["factor"],
            "old_context_len": context,
            **betas,
        }
    return native


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    return 0.1 * strength * math.log(factor) + 1.0


def _plain(theta: float, dim: int) -> np.ndarray:
    return float(theta) ** -(np.arange(0, dim, 2) / dim)


def _banded(plain: np.ndarray, parameters: Parameters) -> np.ndarray:
    """Llama 3.1's scaling: slow frequencies are divided, fast ones kept, the rest blended."""
    turns = parameters["original_max_position_embeddings"] * plain / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return plain * (kept + (1 - kept) / parameters["factor"])


def _ramped(plain: np.ndarray, factor: float, low: float, span: float) -> np.ndarray:
    scaled = np.clip((np.arange(plain.size) - low) / span, 0, 1)
    return plain * (1 - scaled + scaled / factor)


def _yarn_ends(parameters: Parameters, dim: int) -> tuple[float, float]:
    """Which frequencies turn `beta_fast` and `beta_slow` times in the old context."""
    fastest = _turns_at(0, parameters, dim)
    low, high = (
        dim * math.log(fastest / parameters[beta]) / (2 * math.log(parameters["rope_theta"]))
        for beta in ("beta_fast", "beta_slow")
    )
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), high


def _turns_at(index: float, parameters: Parameters, dim: int) -> float:
    frequency = parameters["rope_theta"] ** (-2 * index / dim)
    return float(parameters["original_max_position_embeddings"] * frequency / (2 * math.pi))
