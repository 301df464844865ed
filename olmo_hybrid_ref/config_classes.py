"""Find the classes that a checkpoint's config names, without letting it choose what is imported.

OLMo-core's `from_dict` imports any module that a `_CLASS_` value names. So each value is looked up
here first: among the installed OLMo-core's config classes, or in the modules that the user named.
"""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import is_dataclass
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import olmo_core.nn
from olmo_core.config import Config

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.native.classes import KINDS, SEE_IMPORT_MODULE
from olmo_hybrid.checkpoint.storage.locations import Location

_CONFIG_CLASS = re.compile(r"^class (\w+Config(?:V\d+)?)\((?!Pre[Tt]rainedConfig)", re.MULTILINE)


def import_user_modules(names: Sequence[Location]) -> list[ModuleType]:
    """Import what `--import-module` names. Each is a module's name or the path of a .py file."""
    if isinstance(names, str | os.PathLike):
        names = [names]
    modules = []
    for name in names:
        try:
            modules.append(_import_user_module(os.fspath(name)))
        except Refusal:
            raise
        except (Exception, SystemExit) as error:
            raise Refusal(
                "import_failed",
                f"{name} cannot be imported: {type(error).__name__}: {shorten(error, 300)}",
                "Give --import-module a module's name or a .py file. A training script must "
                'start its work under `if __name__ == "__main__":`.',
            ) from error
    return modules


def _import_user_module(name: str) -> ModuleType:
    if not name.endswith(".py"):
        # The command's own search path lacks the current folder, where users keep their code.
        is_here = PathFinder.find_spec(name.partition(".")[0], [os.getcwd()]) is not None
        return _import_from(Path.cwd(), name) if is_here else import_module(name)

    path = Path(name).expanduser().resolve(strict=True)
    main = sys.modules["__main__"]
    if _is_from_file(main, path):
        return main
    # A file in a package is imported with the package, so that its relative imports work.
    parts = [] if path.stem == "__init__" else [path.stem]
    folder = path.parent
    while (folder / "__init__.py").is_file():
        parts.insert(0, folder.name)
        folder = folder.parent
    module = _import_from(folder, ".".join(parts))
    if not _is_from_file(module, path):
        raise ImportError(f"another module already has the name {module.__name__}")
    return module


def _import_from(folder: Path, name: str) -> ModuleType:
    sys.path.insert(0, str(folder))
    try:
        return import_module(name)
    finally:
        sys.path.remove(str(folder))


def _is_from_file(module: ModuleType, path: Path) -> bool:
    file = getattr(module, "__file__", None)
    return file is not None and Path(file).resolve() == path


def find_config_class(label: object, path: str, user_modules: Sequence[ModuleType]) -> type:
    """Return the class that a `_CLASS_` value names, or raise `Refusal`.

    Args:
        label: The value, which is untrusted.
        path: The dotted path of its section, for messages.
        user_modules: The result of `import_user_modules`.
    """
    module_name, _, class_name = str(label).rpartition(".")
    may_be_olmo_cores = module_name == "" or module_name.startswith("olmo_core.nn.")
    found: Any = None
    if str(label) in KINDS:
        found = getattr(import_module(module_name), class_name)
    elif may_be_olmo_cores and class_name in _olmo_core_modules():
        # Classes have moved between modules, so only the name counts.
        found = getattr(import_module(_olmo_core_modules()[class_name]), class_name)
    if found is None:
        found = _find_user_class(module_name, class_name, user_modules)
    if found is None:
        raise Refusal(
            "unknown_class",
            f"In the config, {shorten(path, 120)} is a '{shorten(label)}', which is not a config "
            "class of the installed OLMo-core or of a module that you named. It was not imported.",
            SEE_IMPORT_MODULE,
        )
    return found


@cache
def _olmo_core_modules() -> dict[str, str]:
    """Return the module of each config class in `olmo_core.nn`. No module is imported for this."""
    root = Path(olmo_core.nn.__file__).parent
    modules = {}
    for path in sorted(root.rglob("*.py")):
        parts = ("olmo_core", "nn", *path.relative_to(root).with_suffix("").parts)
        for class_name in _CONFIG_CLASS.findall(path.read_text(encoding="utf-8")):
            modules[class_name] = ".".join(parts).removesuffix(".__init__")
    return modules


def _find_user_class(
    module_name: str, class_name: str, user_modules: Sequence[ModuleType]
) -> type | None:
    """Look for a class in the user's modules, and in the modules that they have imported."""
    if not user_modules:
        return None
    if module_name != "__main__" and module_name in sys.modules:
        value = vars(sys.modules[module_name]).get(class_name)
        if _is_user_config(value, user_modules):
            return value
    # A class of a training script is saved as `__main__.X`, and a file may have been renamed.
    values = (vars(module).get(class_name) for module in user_modules)
    classes = {value for value in values if _is_user_config(value, user_modules)}
    if len(classes) > 1:
        raise Refusal(
            "ambiguous_config",
            f"Several of the modules have a class {class_name}.",
            "Give --import-module only the one that the model was trained with.",
        )
    return classes.pop() if classes else None


def _is_user_config(value: Any, user_modules: Sequence[ModuleType]) -> bool:
    if not isinstance(value, type) or not is_dataclass(value) or is_from_olmo_core(value):
        return False
    is_defined_there = any(value.__module__ == module.__name__ for module in user_modules)
    return is_defined_there or issubclass(value, Config)


def is_from_olmo_core(class_or_function: Any) -> bool:
    """Return whether OLMo-core defines this, rather than a user."""
    return class_or_function.__module__.startswith("olmo_core.")
