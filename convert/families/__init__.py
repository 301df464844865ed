"""The Hugging Face model families. `family.py` says how to add one."""

import importlib
import pkgutil

from olmo_hybrid.convert.families.registry import FAMILIES, family_named, is_known_type


def import_families() -> None:
    """Import every module in this folder, so that the families in them register themselves."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")


import_families()

__all__ = ["FAMILIES", "family_named", "is_known_type"]
