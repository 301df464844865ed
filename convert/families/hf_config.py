"""Read and write a Hugging Face `config.json` as transformers would, without importing it."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from olmo_hybrid.checkpoint.errors import SEE_SUPPORTED_MODELS, Refusal, shorten
from olmo_hybrid.checkpoint.native.schema import MAX_LAYERS
from olmo_hybrid.checkpoint.storage.documents import whole_floats_as_ints
from olmo_hybrid.convert.parts import Part
from olmo_hybrid.convert.settings import values
from olmo_hybrid.convert.settings.fields import REQUIRED
from olmo_hybrid.convert.settings.setting import declared_settings

Config = dict[str, Any]
PartT = TypeVar("PartT", bound=Part)

_COMMON_DEFAULTS = {"hidden_act": "silu", "tie_word_embeddings": False, "attention_bias": False}
_NATIVE_ACTIVATIONS = {
    hf_name: name for name, hf_names in values.HF_ACTIVATIONS.items() for hf_name in hf_names
}


class HfConfig:
    """Gives validated values from a config, or from an object within it.

    Args:
        stored: The config as the file has it.
        defaults: The values that transformers assumes for absent keys.
        path: What messages put before a key.
    """

    def __init__(self, stored: Config, defaults: Config, path: str = "") -> None:
        self.stored = stored
        self.defaults = _COMMON_DEFAULTS | defaults
        self.path = path

    def get(self, key: str, value_type: values.ValueType, fallback: Any = REQUIRED) -> Any:
        """Return the value of a key, or refuse the model if it is not of `value_type`.

        `fallback` is returned if the key is null, or if it is absent and has no default.
        """
        if key in self.stored:
            value = whole_floats_as_ints(self.stored[key])
        else:
            value = self.defaults.get(key)
        if value is None and fallback is not REQUIRED:
            return fallback
        if not value_type.accepts(value):
            raise Refusal(
                "unsupported_model",
                f"In config.json, {self.path}{key} is {shorten(value, 80)}, "
                f"but OLMo-core can only express {value_type.wanted}.",
                SEE_SUPPORTED_MODELS,
            )
        return value

    def require_unset(self, key: str) -> None:
        """Refuse a model that turns on this feature."""
        self.get(key, values.UNSET, None)

    @property
    def num_layers(self) -> int:
        return self.get("num_hidden_layers", values.whole(MAX_LAYERS))

    def per_layer(
        self, key: str, item_type: values.ValueType, fallback: Any = REQUIRED
    ) -> list[Any]:
        """Return a list that has one item for each layer."""
        items = self.get(key, values.list_of(item_type), fallback)
        if len(items) != self.num_layers:
            raise Refusal(
                "invalid_config",
                f"In config.json, {key} should list {self.num_layers} layers.",
                "Give it one item for each layer.",
            )
        return list(items)

    def layer_types(self, fallback: list[str], *allowed: str) -> list[str]:
        """Return `layer_types`, whose items must be among `allowed`."""
        return self.per_layer("layer_types", values.one_of(*allowed), fallback)


@dataclass(frozen=True)
class PartKeys(Generic[PartT]):
    """The config keys that a family has for one kind of part, for both writing and reading.

    Each setting that has no default is stored under its usual key. The attributes say where the
    family departs from that. They name a setting by its attribute in the part.

    Attributes:
        part_class: The kind of part.
        features: The settings with a default that the family also has, under their usual keys.
        renamed: The settings that it has under another key.
        shared: The settings that it reads from a key which is written for something else.
        fixed: The settings that have no key, with the value that its code always uses.
    """

    part_class: type[PartT]
    features: tuple[str, ...] = ()
    renamed: dict[str, str] = field(default_factory=dict)
    shared: dict[str, str] = field(default_factory=dict)
    fixed: dict[str, Any] = field(default_factory=dict)

    def write(self, part: Part) -> Config:
        """Return the keys that describe `part`."""
        settings = declared_settings(self.part_class)
        config = {}
        for name, key in self._own_keys().items():
            declared = settings[name]
            value = getattr(part, name)
            if declared.value_type is values.ACTIVATION:
                value = values.HF_ACTIVATIONS[value][0]
            elif declared.to_hf and value is not None:
                value = declared.to_hf(value)
            config[key] = value
        return config

    def read(self, config: HfConfig, **computed: Any) -> PartT:
        """Build the part. `computed` has the settings that are not simply the value of a key."""
        settings = declared_settings(self.part_class)
        arguments = self.fixed | computed
        for name, key in (self._own_keys() | self.shared).items():
            if name in arguments:
                continue
            declared = settings[name]
            if declared.value_type is values.ACTIVATION:
                hf_name = config.get(key, values.one_of(*_NATIVE_ACTIVATIONS))
                arguments[name] = _NATIVE_ACTIVATIONS[hf_name]
            else:
                arguments[name] = config.get(key, declared.value_type, declared.hf_default)
        return self.part_class(**arguments)

    def _own_keys(self) -> dict[str, str]:
        keys = {}
        for name, declared in declared_settings(self.part_class).items():
            if name in self.fixed or name in self.shared:
                continue
            if name in self.renamed:
                keys[name] = self.renamed[name]
            elif declared.hf_key and (name in self.features or not declared.has_default):
                keys[name] = declared.hf_key
        return keys
