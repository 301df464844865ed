"""Rotary embeddings, compared by the frequencies that each library really computes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from olmo_hybrid.checkpoint.native.classes import CLASS, CLASSES, KINDS
from olmo_hybrid.convert.settings import values
from olmo_hybrid.convert.settings.fields import OPTIONAL_SECTION, FieldTables, Only, Read, ignored

Parameters = dict[str, Any]

_RESCALE_FACTOR = {"attention_rescale_factor": Read(values.POSITIVE, 1.0)}
_OLD_CONTEXT = {"old_context_len": Read(values.LENGTH, 8192)}
ROPE_FIELDS: FieldTables = {
    "RoPE": {
        "name": Only(("default", "fused", "complex"), "default"),
        "theta": Read(values.THETA, 500_000),
        "no_global_rope": Read(values.FLAG, False),
        "scaling": OPTIONAL_SECTION,
        "partial_rotary_factor": Read(values.FRACTION, 1.0),
        **ignored("full_precision"),
    },
    "ABFRoPEScaling": {"new_theta": Read(values.THETA, 8_000_000), **_RESCALE_FACTOR},
    "PIRoPEScaling": {"factor": Read(values.POSITIVE, 2.0), **_RESCALE_FACTOR},
    "StepwiseRoPEScaling": {
        "factor": Read(values.POSITIVE, 32.0),
        "low_freq_proportion": Read(values.PROPORTION, 0.0),
        "high_freq_proportion": Read(values.FRACTION, 0.25),
        **_OLD_CONTEXT,
        **_RESCALE_FACTOR,
    },
    "YaRNRoPEScaling": {
        "factor": Read(values.POSITIVE, 8.0),
        "beta_fast": Read(values.POSITIVE, 32),
        "beta_slow": Read(values.POSITIVE, 1),
        **_OLD_CONTEXT,
        # OLMo-core 2.x wrote this field for YaRN but never used it.
        **ignored("attention_rescale_factor"),
    },
}


@dataclass(frozen=True, eq=False)
class Rope:
    """The rotary embedding of one layer. Two are equal if they rotate in the same way."""

    parameters: Parameters
    """The value of `rope_parameters` in a Hugging Face config."""
    frequencies: np.ndarray
    """The inverse frequencies, `inv_freq` in transformers."""
    attention_factor: float
    """The factor by which the cosines and sines are multiplied."""
    interleaved: bool = False
    """Whether neighboring channels are paired. This only permutes the rows of q and k."""

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Rope)
            and self.frequencies.shape == other.frequencies.shape
            and np.allclose(self.frequencies, other.frequencies, rtol=1e-9, atol=0)
            and math.isclose(self.attention_factor, other.attention_factor, rel_tol=1e-7)
        )

    def __str__(self) -> str:
        return f"{self.summary} ({self.rotary_dim} channels, slowest {self.frequencies[-1]:.4g})"

    @property
    def rotary_dim(self) -> int:
        return 2 * self.frequencies.size

    @property
    def summary(self) -> str:
        text = f"theta {self.parameters['rope_theta']:.10g}"
        if self.parameters["rope_type"] != "default":
            text += f" with {self.parameters['rope_type']} scaling by {self.parameters['factor']:g}"
        if self.attention_factor != 1:
            text += f", attention factor {self.attention_factor:.4g}"
        if self.parameters.get("partial_rotary_factor", 1) != 1:
            text += f", partial_rotary_factor {self.parameters['partial_rotary_factor']:g}"
        return text


def rope_from_hf(parameters: Parameters, dim: int) -> Rope:
    """Compute the frequencies as transformers does, from `parameters` with every key filled in."""
    kind = parameters["rope_type"]
    unscaled = _unscaled_frequencies(parameters["rope_theta"], dim)
    attention_factor = parameters.get("attention_factor", 1.0)
    if kind == "linear":
        frequencies = unscaled / parameters["factor"]
    elif kind == "llama3":
        frequencies = _llama3_frequencies(unscaled, parameters)
    elif kind == "longrope":
        frequencies = unscaled / np.resize(parameters["long_factor"], unscaled.size)
    elif kind == "yarn":
        low, high = _yarn_ramp_ends(parameters, dim)
        high = min(high, dim - 1)
        frequencies = _yarn_frequencies(unscaled, parameters["factor"], low, (high - low) or 1e-3)
    else:
        frequencies = unscaled
    return Rope(parameters, frequencies, attention_factor)


def rope_from_native(rope: dict[str, Any], scaling: dict[str, Any] | None, dim: int) -> Rope:
    """Compute OLMo-core's frequencies, and find parameters that give the same in transformers."""
    scaling = scaling or {}
    kind = KINDS.get(scaling.get(CLASS, ""), "")
    theta = scaling.get("new_theta", rope["theta"])
    attention_factor = scaling.get("attention_rescale_factor", 1.0)
    parameters: Parameters = {"rope_type": "default", "rope_theta": float(theta)}
    if rope["partial_rotary_factor"] != 1:
        parameters["partial_rotary_factor"] = rope["partial_rotary_factor"]
    common = dict(parameters)
    unscaled = _unscaled_frequencies(theta, dim)
    frequencies = unscaled
    if "factor" in scaling:
        factor = float(scaling["factor"])
        parameters["factor"] = factor
    if "old_context_len" in scaling:
        parameters["original_max_position_embeddings"] = scaling["old_context_len"]

    if kind == "PIRoPEScaling":
        parameters["rope_type"] = "linear"
        frequencies = unscaled / factor
    elif kind == "StepwiseRoPEScaling":
        parameters |= {
            "rope_type": "llama3",
            "low_freq_factor": 1 / (1 - scaling["low_freq_proportion"]),
            "high_freq_factor": 1 / scaling["high_freq_proportion"],
        }
        frequencies = _llama3_frequencies(unscaled, parameters)
    elif kind == "YaRNRoPEScaling":
        attention_factor = yarn_attention_factor(factor)
        parameters |= {"rope_type": "yarn", "attention_factor": attention_factor}
        parameters |= {beta: scaling[beta] for beta in ("beta_fast", "beta_slow")}
        low, high = _yarn_ramp_ends(parameters, dim)
        # OLMo-core ends the ramp at the last frequency, but transformers continues past it.
        high = min(high, unscaled.size - 1)
        frequencies = _yarn_frequencies(unscaled, factor, low, max(high - low, 1e-3))
        if rope_from_hf(parameters, dim) != Rope(parameters, frequencies, attention_factor):
            # Choose the betas for which transformers finds the same ends.
            low = min(low, unscaled.size - 1)
            parameters["beta_fast"] = _rotations_at(low + 0.5, parameters, dim)
            parameters["beta_slow"] = _rotations_at(max(high, low + 1) - 0.5, parameters, dim)

    if attention_factor != 1 and kind != "YaRNRoPEScaling":
        # Only longrope takes both an attention factor and arbitrary frequencies.
        # With two equal lists, it does not depend on the sequence length.
        divisors = (unscaled / frequencies).tolist()
        parameters = common | {
            "rope_type": "longrope",
            "factor": parameters.get("factor", 1.0),
            "attention_factor": float(attention_factor),
            "short_factor": divisors,
            "long_factor": divisors,
            "original_max_position_embeddings": scaling.get("old_context_len", 8192),
        }
    return Rope(parameters, frequencies, attention_factor, interleaved=rope["name"] == "complex")


def rope_to_native(rope: Rope) -> dict[str, Any]:
    """Return the nearest OLMo-core section. Read it back to see whether it is the same."""
    given = rope.parameters
    kind = given["rope_type"]
    context = given.get("original_max_position_embeddings")
    native = {CLASS: CLASSES["RoPE"], "theta": round(given["rope_theta"])}
    native["partial_rotary_factor"] = float(given.get("partial_rotary_factor", 1))
    if kind in ("linear", "longrope"):
        native["scaling"] = {
            CLASS: CLASSES["PIRoPEScaling"],
            "factor": given.get("long_factor", [given["factor"]])[0],
            "attention_rescale_factor": rope.attention_factor,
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


def yarn_attention_factor(factor: float, mscale: float = 1.0) -> float:
    """Return the attention factor that YaRN uses for a scaling factor."""
    return 0.1 * mscale * math.log(factor) + 1.0


def _unscaled_frequencies(theta: float, dim: int) -> np.ndarray:
    return float(theta) ** -(np.arange(0, dim, 2) / dim)


def _llama3_frequencies(unscaled: np.ndarray, parameters: Parameters) -> np.ndarray:
    """Divide the low frequencies, keep the high ones, and interpolate those in between."""
    rotations = parameters["original_max_position_embeddings"] * unscaled / (2 * math.pi)
    low = parameters["low_freq_factor"]
    high = parameters["high_freq_factor"]
    kept = np.clip((rotations - low) / (high - low), 0, 1) if high > low else rotations >= low
    return unscaled * (kept + (1 - kept) / parameters["factor"])


def _yarn_frequencies(unscaled: np.ndarray, factor: float, low: float, span: float) -> np.ndarray:
    scaled = np.clip((np.arange(unscaled.size) - low) / span, 0, 1)
    return unscaled * (1 - scaled + scaled / factor)


def _yarn_ramp_ends(parameters: Parameters, dim: int) -> tuple[float, float]:
    """Return the indices that rotate `beta_fast` and `beta_slow` times in the old context."""
    fastest = _rotations_at(0, parameters, dim)
    denominator = 2 * math.log(parameters["rope_theta"])
    low = dim * math.log(fastest / parameters["beta_fast"]) / denominator
    high = dim * math.log(fastest / parameters["beta_slow"]) / denominator
    if parameters.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    return max(low, 0), high


def _rotations_at(index: float, parameters: Parameters, dim: int) -> float:
    """Return how often the frequency at `index` rotates in the old context."""
    frequency = parameters["rope_theta"] ** (-2 * index / dim)
    return float(parameters["original_max_position_embeddings"] * frequency / (2 * math.pi))
