"""Import a package's public names on first use, so that `--help` does not have to load numpy."""

from importlib import import_module
from typing import Any


def import_public_name(package: str, modules: dict[str, str], name: str) -> Any:
    """Return a public name of a package. Call this from the package's `__getattr__`.

    Args:
        package: The package's `__name__`.
        modules: For each public name, the module in the package that defines it.
        name: The name that was asked for.
    """
    if name not in modules:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(import_module(f"{package}.{modules[name]}"), name)
