"""Every field of an OLMo-core config class is translated, without effect on inference, or refused.

Defaults are those of the modules that the configs build, since `None` is left out of the JSON.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from olmo_hybrid.checkpoint.errors import shorten
from olmo_hybrid.checkpoint.native.classes import CLASS, CLASSES, KINDS, bad_field
from olmo_hybrid.convert.settings import values as v

Section = dict[str, Any]


class Read(NamedTuple):
    """A field that is translated. Without a default it must be present."""

    kind: v.ValueType
    default: Any = ...


class Only(NamedTuple):
    """A field of which Hugging Face models can express only some values."""

    allowed: tuple[Any, ...]
    default: Any = None


Tables = dict[str, dict[str, Read | Only | None]]
"""For each config class, what becomes of each field."""

SECTION = Read(v.OBJECT)
OPTIONAL_SECTION = Read(v.OBJECT, None)
ABSENT = Only((None,))
OFF = Only((False,), False)
ONE = Only((1,), 1)
DEFAULT = Only(("default",), "default")
NO_BIAS = Only((False,), True)


def inert(names: str) -> dict[str, None]:
    """Fields that set initialisation, losses, dropout, precision or the choice of kernel."""
    return dict.fromkeys(names.split())


@dataclass(frozen=True)
class Reader:
    """Checks the sections of one layer, or of what lies outside the layers."""

    tables: Tables
    object_to: Callable[[str], None]
    width: int = 0
    index: int = 0
    depth: int = 0

    def fields(self, stored: Section, path: str) -> Section:
        """A section with its defaults filled in."""
        table, fields = self.tables[KINDS[stored[CLASS]]], {CLASS: stored[CLASS]}
        for name in sorted(stored.keys() - table.keys() - {CLASS}):
            self.object_to(
                f"{path}.{shorten(name)} is not a field of OLMo-core 3.0, so its effect is unknown"
            )
        for name, spec in table.items():
            if spec is None:
                continue
            value = fields[name] = stored.get(name, spec.default)
            if isinstance(spec, Only) and value not in spec.allowed:
                shown = "set" if isinstance(value, dict) else shorten(value, 60)
                shown += "" if name in stored else " by default"
                self.object_to(f"{path}.{name} is {shown}, which transformers cannot express")
        for name, spec in table.items():
            if isinstance(spec, Read) and not (
                fields[name] is None or spec.kind.accepts(fields[name])
            ):
                raise bad_field(f"{path}.{name}", stored.get(name), spec.kind.wanted)
        return fields

    def nested(self, fields: Section, path: str) -> Section | None:
        """The optional section of `fields` that ends `path`."""
        stored = fields[path.rpartition(".")[2]]
        return stored and self.fields(stored, path)

    def required(self, block: Section, key: str) -> Section:
        if (fields := self.nested(block, f"block.{key}")) is None:
            raise bad_field(f"block.{key}", None, f"present in a '{shorten(block['name'])}' block")
        return fields

    def head_dim(self, mixer: Section) -> int:
        head_dim = mixer["head_dim"] or self.width // mixer["n_heads"]
        if not v.HEAD_DIM.accepts(head_dim):
            raise bad_field("d_model / n_heads", head_dim, v.HEAD_DIM.wanted)
        return int(head_dim)


def section(kind: str, **fields: Any) -> Section:
    """As OLMo-core writes one."""
    return {CLASS: CLASSES[kind]} | {k: value for k, value in fields.items() if value is not None}


def rms_norm(eps: float) -> Section:
    return section("LayerNorm", name="rms", eps=eps, bias=False)
