"""The list of families, and how to find one by its `model_type`."""

from typing import TypeVar

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.convert.families.family import Family

FamilyT = TypeVar("FamilyT", bound=Family)

FAMILIES: list[Family] = []
"""Sorted by `model_type`. No two stock families can express the same model."""


def register(family_class: type[FamilyT]) -> type[FamilyT]:
    """Make a family available to every command. Use it as a class decorator."""
    FAMILIES.append(family_class())
    FAMILIES.sort(key=lambda family: family.model_type)
    return family_class


def is_known_type(model_type: object) -> bool:
    """Return whether a family has this `model_type`, or is the text model of one that has."""
    return _find(model_type) is not None


def family_named(model_type: object) -> Family:
    """Return the family for the `model_type` of a config, or refuse the model."""
    family = _find(model_type)
    if family is None:
        known = ", ".join(known.model_type for known in FAMILIES)
        raise Refusal(
            "unsupported_model",
            f"The model_type '{shorten(model_type)}' is not supported.",
            f"Use a model of type {known}.",
        )
    return family


def _find(model_type: object) -> Family | None:
    for family in FAMILIES:
        if model_type and model_type in (family.model_type, family.loading.wrapper_type):
            return family
    return None
