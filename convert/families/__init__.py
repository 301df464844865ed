"""The Hugging Face model families. Every module here is imported, so each registers itself."""

import importlib
import pkgutil

from olmo_hybrid.convert.families.registry import FAMILIES, family_named, is_known_type

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["FAMILIES", "family_named", "is_known_type"]
