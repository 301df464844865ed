"""Declare a setting of a mixer or an MLP once, as a field of the part's dataclass.

    conv_size: int = setting(
        "the convolution's kernel size",
        values.HEAD_DIM,
        field="conv_size",
        defaults={"GatedDeltaNet": 4},
        hf_key="linear_conv_kernel_dim",
    )

That is enough for the setting to be validated, read and written in both config formats, and
compared between two models.
"""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any

from olmo_hybrid.convert.settings.fields import REQUIRED, FieldTables, Read
from olmo_hybrid.convert.settings.values import ValueType


@dataclasses.dataclass(frozen=True)
class Setting:
    """What the converter knows about one setting.

    Attributes:
        label: The words for it in a sentence.
        value_type: Its valid values.
        field: Its field in OLMo-core's config.
        defaults: The OLMo-core config classes that have this field, each with its default there.
        field_type: The valid values of the field, if OLMo-core stores the setting in another form.
            The part's `read` and `write` then translate between the two.
        hf_key: Its usual key in a Hugging Face config.
        hf_default: What transformers usually assumes if that key is null or absent.
        to_hf: Turns a value into the one that is written for that key.
        compared: False if it does not change what the model computes.
        compared_as: Its name in a list of differences, if that is not `field`.
        parity_key: The name under which `olmo_hybrid_ref` and traces report it.
        has_default: Whether a part can be built without it, so that a family need not have a key.
    """

    label: str
    value_type: ValueType
    field: str = ""
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)
    field_type: ValueType | None = None
    hf_key: str | None = None
    hf_default: Any = REQUIRED
    to_hf: Callable[[Any], Any] | None = None
    compared: bool = True
    compared_as: str = ""
    parity_key: str | None = None
    has_default: bool = False


def setting(
    label: str, value_type: ValueType, *, default: Any = dataclasses.MISSING, **details: Any
) -> Any:
    """Return a dataclass field that declares a setting.

    Args:
        label: The words for it in a sentence.
        value_type: Its valid values.
        default: Its value in a model that does not have the feature.
        details: The other attributes of `Setting`.
    """
    declared = Setting(label, value_type, has_default=default is not dataclasses.MISSING, **details)
    return dataclasses.field(default=default, metadata={"setting": declared})


@cache
def declared_settings(part_class: type) -> dict[str, Setting]:
    """Return the settings that a dataclass declares, by attribute name."""
    return {
        field.name: field.metadata["setting"]
        for field in dataclasses.fields(part_class)
        if "setting" in field.metadata
    }


def field_tables(part_class: type, other_fields: FieldTables) -> FieldTables:
    """Return `other_fields`, with the fields of the declared settings added to each table."""
    tables = {}
    for config_class, others in other_fields.items():
        table = dict(others)
        for declared in declared_settings(part_class).values():
            if config_class in declared.defaults:
                value_type = declared.field_type or declared.value_type
                table[declared.field] = Read(value_type, declared.defaults[config_class])
        tables[config_class] = table
    return tables


def keys_with_a_default(part_class: type) -> list[str]:
    """Return the Hugging Face keys of a part that a config may leave out."""
    return [
        declared.hf_key
        for declared in declared_settings(part_class).values()
        if declared.hf_key and declared.hf_default is not REQUIRED
    ]
