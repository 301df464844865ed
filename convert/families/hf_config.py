"""Read a Hugging Face `config.json` as transformers would, without importing it."""

from typing import Any

from olmo_hybrid.checkpoint.errors import SEE_SUPPORTED_MODELS, Refusal, shorten
from olmo_hybrid.checkpoint.storage.documents import whole_floats_as_ints
from olmo_hybrid.convert.parts import rope
from olmo_hybrid.convert.settings import values as v

_ACTIVATIONS = {name: own for own, names in v.HF_ACTIVATIONS.items() for name in names}
_CONTEXT = "original_max_position_embeddings"
_ROPE_FIELDS = {
    "default": {},
    "linear": {"factor": v.POSITIVE},
    "llama3": dict.fromkeys(("factor", "low_freq_factor", "high_freq_factor"), v.POSITIVE),
    "yarn": {"factor": v.POSITIVE},
    "longrope": {"long_factor": v.list_of(v.POSITIVE), "attention_factor": v.POSITIVE},
}


class HfConfig:
    def __init__(self, stored: dict[str, Any], defaults: dict[str, Any], path: str = "") -> None:
        self.stored, self._defaults, self._path = stored, defaults, path

    def get(self, key: str, kind: v.ValueType, otherwise: Any = ...) -> Any:
        """`otherwise` stands in for null, and for a key that is absent and has no default."""
        value = (
            whole_floats_as_ints(self.stored[key])
            if key in self.stored
            else self._defaults.get(key)
        )
        if value is None and otherwise is not ...:
            return otherwise
        if not kind.accepts(value):
            raise Refusal(
                "unsupported_model",
                f"In config.json, {self._path}{key} is {shorten(value, 80)}, but OLMo-core can only "
                f"express {kind.wanted}.",
                SEE_SUPPORTED_MODELS,
            )
        return value

    def updated(self, **values: Any) -> "HfConfig":
        return HfConfig(self.stored | values, self._defaults, self._path)

    def activation(self, key: str = "hidden_act") -> str:
        return _ACTIVATIONS[self.get(key, v.one_of(*_ACTIVATIONS))]

    def per_layer(self, key: str, kind: v.ValueType, count: int, otherwise: Any = ...) -> list[Any]:
        items = self.get(key, v.list_of(kind), otherwise)
        if len(items) != count:
            raise Refusal(
                "invalid_config",
                f"In config.json, {key} should list {count} layers.",
                "Fix the file.",
            )
        return list(items)

    def layer_types(self, usual: list[str], *allowed: str) -> list[str]:
        return self.per_layer("layer_types", v.one_of(*allowed), len(usual), usual)

    def flat_rope_parameters(self) -> dict[str, Any]:
        """The older spelling, `rope_scaling`, wins where both are present."""
        given = self.get("rope_scaling", v.OBJECT, None) or self.get(
            "rope_parameters", v.OBJECT, {}
        )
        return {"rope_theta": self.stored.get("rope_theta", self._defaults["rope_theta"]), **given}

    def rope(self, given: dict[str, Any], head_dim: int, *, partial: bool = False) -> rope.Rope:
        """`partial` says whether the model honours `partial_rotary_factor`."""
        fields = HfConfig(given, {"rope_type": given.get("type", "default")}, "rope_parameters.")
        kind = fields.get("rope_type", v.one_of(*_ROPE_FIELDS))
        parameters = {"rope_type": kind, "rope_theta": fields.get("rope_theta", v.THETA)}
        parameters |= {key: fields.get(key, wanted) for key, wanted in _ROPE_FIELDS[kind].items()}
        if kind in ("llama3", "yarn", "longrope"):
            inner = fields.get(_CONTEXT, v.LENGTH, self.get("max_position_embeddings", v.LENGTH))
            parameters[_CONTEXT] = self.get(_CONTEXT, v.LENGTH, inner)
        if kind == "longrope":
            long = parameters["long_factor"]
            parameters["short_factor"] = fields.get(
                "short_factor", v.ValueType("the same as long_factor", lambda short: short == long)
            )
            parameters["factor"] = fields.get("factor", v.POSITIVE, 1.0)
        if kind == "yarn":
            parameters |= _yarn(fields, parameters["factor"])
        fraction = 1
        if partial:
            outer = self.get("partial_rotary_factor", v.FRACTION, 1)
            fraction = parameters["partial_rotary_factor"] = fields.get(
                "partial_rotary_factor", v.FRACTION, outer
            )
        return rope.from_hf(parameters, max(2, int(head_dim * fraction)))


def _yarn(fields: HfConfig, factor: float) -> dict[str, Any]:
    gain = rope.yarn_gain(max(factor, 1))
    strengths = [fields.get(key, v.POSITIVE, None) for key in ("mscale", "mscale_all_dim")]
    if all(strengths):
        above, below = (rope.yarn_gain(max(factor, 1), strength) for strength in strengths)
        gain = above / below
    return {
        "attention_factor": fields.get("attention_factor", v.POSITIVE, gain),
        "beta_fast": fields.get("beta_fast", v.POSITIVE, 32),
        "beta_slow": fields.get("beta_slow", v.POSITIVE, 1),
        "truncate": fields.get("truncate", v.FLAG, True),
    }
