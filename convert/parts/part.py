"""The base classes of parts. A part is the mixer or the MLP inside a sublayer."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from olmo_hybrid.checkpoint.native.classes import CLASS, KINDS
from olmo_hybrid.convert.settings.fields import FieldTables, Section, SectionReader, section
from olmo_hybrid.convert.settings.setting import declared_settings
from olmo_hybrid.convert.weights.layout import Layout

# The values of `layer_types` in a Hugging Face config.
FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"


class Part(ABC):
    """A frozen dataclass whose fields are declared with `setting`."""

    kind: ClassVar[str]
    """What it computes. Parts of one kind differ only in how OLMo-core stores them."""
    role: ClassVar[str] = "mlp"
    """Either "mixer" or "mlp"."""
    message_prefix: ClassVar[str] = "feed_forward."
    """What messages put before the names of its settings."""
    weight_prefix: ClassVar[str]
    """The prefix of its tensors within OLMo-core's block."""
    block_field: ClassVar[str]
    """The field of the block's config that holds it."""
    config_class: ClassVar[str]
    """The OLMo-core config class in that field."""
    other_fields: ClassVar[FieldTables]
    """For that class and those nested in it, the fields that no `setting` declares."""

    @classmethod
    @abstractmethod
    def read(cls, block: Section, reader: SectionReader) -> Self:
        """Build the part from the config of its block."""

    @abstractmethod
    def write(self, hidden_size: int) -> Section:
        """Return its entries in the config of a block."""

    @abstractmethod
    def add_weights(self, layout: Layout) -> None:
        """Add its weights to `layout`, in the form in which OLMo-core stores them."""

    @abstractmethod
    def describe(self) -> str:
        """Return a short description for `inspect` and the model card."""

    @property
    def layer_type(self) -> str:
        """Return the `layer_types` entry of a layer that starts with this part."""
        return self.role

    @property
    def block_name(self) -> str:
        """Return the name, in an OLMo-core config, of a block that starts with this part."""
        return self.role

    def inactive_parameters(self, hidden_size: int) -> int:
        """Return how many of its parameters a token does not use."""
        return 0

    def notes(self) -> list[str]:
        """Return what a user should know about any export that has this part."""
        return []

    def compared_settings(self) -> dict[str, Any]:
        """Return every setting that affects the output, by the name that messages use."""
        compared = {}
        for name, declared in declared_settings(type(self)).items():
            if declared.compared:
                value = self.compared_value(name)
                compared[declared.compared_as or declared.field] = "off" if value is None else value
        return compared

    def compared_value(self, name: str) -> Any:
        """Return a setting's value. Override this where two values mean the same."""
        return getattr(self, name)

    @classmethod
    def from_sections(cls, *sections: Section, **computed: Any) -> Self:
        """Build the part from the declared fields of `sections`.

        Args:
            sections: Sections that a `SectionReader` has read.
            computed: The settings that are not simply the value of their field.
        """
        arguments = {}
        for fields in sections:
            config_class = KINDS[fields[CLASS]]
            for name, declared in declared_settings(cls).items():
                if config_class in declared.defaults:
                    arguments[name] = fields[declared.field]
        return cls(**(arguments | computed))

    def to_section(self, config_class: str, **computed: Any) -> Section:
        """Return a section with all the settings that `config_class` has a field for.

        Args:
            config_class: The name of an OLMo-core config class.
            computed: Further fields, and those that are not simply the value of their setting.
        """
        fields = {}
        for name, declared in declared_settings(type(self)).items():
            if config_class in declared.defaults:
                fields[declared.field] = getattr(self, name)
        return section(config_class, **(fields | computed))


class Mixer(Part):
    """A part that mixes information between tokens."""

    role = "mixer"
    message_prefix = "sequence_mixer."
    weight_prefix = "attention."
    block_field = "sequence_mixer"
