"""The RoPE keys of a Hugging Face config: one set for all layers, or one for each layer type."""

from collections.abc import Callable

from olmo_hybrid.convert.architecture import Architecture
from olmo_hybrid.convert.families.hf_config import Config, HfConfig
from olmo_hybrid.convert.parts import Attention
from olmo_hybrid.convert.parts.part import FULL, SLIDING
from olmo_hybrid.convert.parts.rope import Rope, rope_from_hf, yarn_attention_factor
from olmo_hybrid.convert.settings import values

RopeReader = Callable[[HfConfig, int, str], Rope | None]
"""Returns a layer's RoPE, given the config, the head size and the layer's type."""

_OLD_CONTEXT = "original_max_position_embeddings"
_REQUIRED_PARAMETERS: dict[str, dict[str, values.ValueType]] = {
    "default": {},
    "linear": {"factor": values.POSITIVE},
    "llama3": dict.fromkeys(("factor", "low_freq_factor", "high_freq_factor"), values.POSITIVE),
    "yarn": {"factor": values.POSITIVE},
    "longrope": {
        "long_factor": values.list_of(values.POSITIVE),
        "attention_factor": values.POSITIVE,
    },
}


def first_rope_parameters(attentions: list[Attention]) -> Config:
    """Return the parameters of the first layer that has RoPE.

    If none has, return a placeholder. Reading the config back then shows the difference.
    """
    for attention in attentions:
        if attention.rope:
            return attention.rope.parameters
    return {"rope_type": "default", "rope_theta": 10_000.0}


def write_rope(attentions: list[Attention]) -> Config:
    """Return one RoPE for all layers. vLLM and mlx-lm need the older, top-level keys as well."""
    parameters = first_rope_parameters(attentions)
    config = {"rope_parameters": parameters, "rope_theta": parameters["rope_theta"]}
    if parameters["rope_type"] != "default":
        scaling = dict(parameters)
        del scaling["rope_theta"]
        config["rope_scaling"] = scaling
    return config


def write_rope_by_type(arch: Architecture) -> Config:
    """Return a RoPE for each layer type. The top-level keys are those of full attention."""
    attentions = arch.parts(Attention)
    sliding = [attention for attention in attentions if attention.sliding_window]
    full = [attention for attention in attentions if not attention.sliding_window]
    config = write_rope(full or sliding)
    config["rope_parameters"] = {
        FULL: first_rope_parameters(full or sliding),
        SLIDING: first_rope_parameters(sliding or full),
    }
    return config


def flat_rope_parameters(config: HfConfig) -> Config:
    """Return the one set of parameters. The older `rope_scaling` wins if both keys are present."""
    given = config.get("rope_scaling", values.OBJECT, None)
    if not given:
        given = config.get("rope_parameters", values.OBJECT, {})
    return {"rope_theta": config.stored.get("rope_theta", config.defaults["rope_theta"]), **given}


def read_rope(config: HfConfig, head_dim: int, layer_type: str) -> Rope | None:
    """Read the RoPE of a model that has one for all layers."""
    return parse_rope(config, flat_rope_parameters(config), head_dim)


def rope_reader_by_type(default_sliding_theta: float) -> RopeReader:
    """Return the reader for a model that has a RoPE for each layer type.

    transformers then ignores a flat `rope_parameters`, and applies the top-level keys only to
    full attention.
    """

    def read(config: HfConfig, head_dim: int, layer_type: str) -> Rope:
        by_type = HfConfig(config.get("rope_parameters", values.OBJECT, {}), {}, "rope_parameters.")
        if layer_type == SLIDING:
            given = {"rope_theta": default_sliding_theta}
            given |= by_type.get(SLIDING, values.OBJECT, {})
        else:
            given = {"rope_theta": config.get("rope_theta", values.THETA)}
            given |= by_type.get(FULL, values.OBJECT, {"rope_type": "default"})
            given |= config.get("rope_scaling", values.OBJECT, {})
        return parse_rope(config, given, head_dim)

    return read


def parse_rope(config: HfConfig, given: Config, head_dim: int, *, partial: bool = False) -> Rope:
    """Validate one set of RoPE parameters, and fill in what transformers assumes.

    Args:
        config: The whole config.
        given: The parameters.
        head_dim: The size of a head.
        partial: Whether the model class uses `partial_rotary_factor`.
    """
    fields = HfConfig(given, {"rope_type": given.get("type", "default")}, "rope_parameters.")
    rope_type = fields.get("rope_type", values.one_of(*_REQUIRED_PARAMETERS))
    parameters = {"rope_type": rope_type, "rope_theta": fields.get("rope_theta", values.THETA)}
    for key, value_type in _REQUIRED_PARAMETERS[rope_type].items():
        parameters[key] = fields.get(key, value_type)
    if rope_type in ("llama3", "yarn", "longrope"):
        old_context = config.get("max_position_embeddings", values.LENGTH)
        old_context = fields.get(_OLD_CONTEXT, values.LENGTH, old_context)
        parameters[_OLD_CONTEXT] = config.get(_OLD_CONTEXT, values.LENGTH, old_context)
    if rope_type == "longrope":
        same_as_long = values.ValueType(
            "the same as long_factor", lambda short: short == parameters["long_factor"]
        )
        parameters["short_factor"] = fields.get("short_factor", same_as_long)
        parameters["factor"] = fields.get("factor", values.POSITIVE, 1.0)
    if rope_type == "yarn":
        parameters |= _yarn_parameters(fields, parameters["factor"])
    fraction = 1
    if partial:
        fraction = config.get("partial_rotary_factor", values.FRACTION, 1)
        fraction = fields.get("partial_rotary_factor", values.FRACTION, fraction)
        parameters["partial_rotary_factor"] = fraction
    return rope_from_hf(parameters, max(2, int(head_dim * fraction)))


def _yarn_parameters(fields: HfConfig, factor: float) -> Config:
    factor = max(factor, 1)
    mscale = fields.get("mscale", values.POSITIVE, None)
    mscale_all_dim = fields.get("mscale_all_dim", values.POSITIVE, None)
    if mscale and mscale_all_dim:
        attention_factor = yarn_attention_factor(factor, mscale)
        attention_factor /= yarn_attention_factor(factor, mscale_all_dim)
    else:
        attention_factor = yarn_attention_factor(factor)
    return {
        "attention_factor": fields.get("attention_factor", values.POSITIVE, attention_factor),
        "beta_fast": fields.get("beta_fast", values.POSITIVE, 32),
        "beta_slow": fields.get("beta_slow", values.POSITIVE, 1),
        "truncate": fields.get("truncate", values.FLAG, True),
    }
