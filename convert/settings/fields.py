"""Check the sections of an OLMo-core config against tables of their fields.

Every field of a config class is either read, or ignored because it does not affect inference, or
limited to the values that we can convert. OLMo-core leaves `None` out of its JSON, so the defaults
in the tables are those of the modules that the configs build.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from olmo_hybrid.checkpoint.errors import shorten
from olmo_hybrid.checkpoint.native.classes import CLASS, CLASSES, KINDS, bad_field
from olmo_hybrid.convert.settings import values

Section = dict[str, Any]
"""One object of an OLMo-core config, such as a block or its attention."""

REQUIRED: Any = ...
"""Takes the place of a default, for a value that must be given."""


class Read(NamedTuple):
    """A field that is converted."""

    value_type: values.ValueType
    default: Any = REQUIRED


class Only(NamedTuple):
    """A field of which only some values can be converted."""

    allowed: tuple[Any, ...]
    default: Any = None


FieldTable = dict[str, Read | Only | None]
"""The fields of one config class. `None` marks an ignored field."""
FieldTables = dict[str, FieldTable]
"""A table for each config class, by the class's name without "Config"."""

SECTION = Read(values.OBJECT)
OPTIONAL_SECTION = Read(values.OBJECT, None)
ONLY_ABSENT = Only((None,))
ONLY_FALSE = Only((False,), False)
ONLY_ONE = Only((1,), 1)
ONLY_DEFAULT = Only(("default",), "default")
NO_BIAS = Only((False,), True)


def ignored(*names: str) -> dict[str, None]:
    """Mark fields that only set initialization, losses, dropout, precision or the kernel."""
    return dict.fromkeys(names)


class Mismatch(NamedTuple):
    """A setting that would be lost or changed, and the layer that has it."""

    text: str
    layer: int | None = None


@dataclass(frozen=True)
class SectionReader:
    """Reads the sections of one layer, or those outside the layers."""

    tables: FieldTables
    unsupported: list[Mismatch]
    """Collects the settings that cannot be converted."""
    layer_index: int | None = None
    num_layers: int = 0
    hidden_size: int = 0

    def report_unsupported(self, text: str) -> None:
        """Record a setting that cannot be converted. Reading goes on, to find the others."""
        self.unsupported.append(Mismatch(text, self.layer_index))

    def read(self, stored: Section, path: str) -> Section:
        """Validate a section, and return it with its defaults filled in.

        Args:
            stored: The section as the config has it.
            path: Where the section is, for messages.
        """
        table = self.tables[KINDS[stored[CLASS]]]
        for name in sorted(stored.keys() - table.keys() - {CLASS}):
            self.report_unsupported(
                f"{path}.{shorten(name)} is not a field of OLMo-core 3.0, so its effect is unknown"
            )
        fields = {CLASS: stored[CLASS]}
        for name, rule in table.items():
            if rule is None:
                continue
            value = stored.get(name, rule.default)
            fields[name] = value
            if isinstance(rule, Only) and value not in rule.allowed:
                shown = "set" if isinstance(value, dict) else shorten(value, 60)
                if name not in stored:
                    shown += " by default"
                self.report_unsupported(
                    f"{path}.{name} is {shown}, which transformers cannot express"
                )
        # Unsupported settings are all collected first, since they may explain an invalid value.
        for name, rule in table.items():
            if not isinstance(rule, Read) or fields[name] is None:
                continue
            if not rule.value_type.accepts(fields[name]):
                raise bad_field(f"{path}.{name}", stored.get(name), rule.value_type.wanted)
        return fields

    def read_optional(self, parent: Section, path: str) -> Section | None:
        """Read the section of `parent` that the last name in `path` gives, if it is present."""
        stored = parent[path.rpartition(".")[2]]
        return self.read(stored, path) if stored else None

    def read_required(self, block: Section, key: str) -> Section:
        """Read a section that this kind of block must have."""
        fields = self.read_optional(block, f"block.{key}")
        if fields is None:
            raise bad_field(f"block.{key}", None, f"present in a '{shorten(block['name'])}' block")
        return fields

    def head_dim(self, mixer: Section) -> int:
        """Return a mixer's head size. By default it is the hidden size divided among the heads."""
        head_dim = mixer["head_dim"] or self.hidden_size // mixer["n_heads"]
        if not values.HEAD_DIM.accepts(head_dim):
            raise bad_field("d_model / n_heads", head_dim, values.HEAD_DIM.wanted)
        return int(head_dim)


def section(config_class: str, **fields: Any) -> Section:
    """Return a section as OLMo-core writes it: with its class, and without `None` values."""
    present = {name: value for name, value in fields.items() if value is not None}
    return {CLASS: CLASSES[config_class], **present}


def rms_norm(eps: float) -> Section:
    """Return the section for an RMS norm without a bias."""
    return section("LayerNorm", name="rms", eps=eps, bias=False)
