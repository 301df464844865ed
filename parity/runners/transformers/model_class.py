"""Find the class to load an export with. It is never code that we do not know."""

import hashlib
import sys
from importlib import import_module
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any
from unittest.mock import patch

import transformers

from olmo_hybrid.convert import custom_code
from olmo_hybrid.convert.custom_code import Files, Upstream, digests
from olmo_hybrid.convert.hf.model import HfModel
from olmo_hybrid.parity.failures import ModelRunError


def load_model_class(export: HfModel) -> Any:
    """Return the export's causal language model class.

    The folder's own code is run if one of our releases wrote it. Otherwise the installed code is
    run, and the files check fails.

    Raises:
        ModelRunError: If the folder's code is unknown and there is no installed code either.
    """
    family = export.family
    bundle = family.bundle
    if bundle is None:
        return getattr(transformers, family.class_name)
    module_name = bundle.auto_map["AutoModelForCausalLM"].partition(".")[0]
    if isinstance(bundle, Upstream):
        return getattr(import_module(f"{bundle.package}.{module_name}"), family.class_name)

    code = bundle.files
    folder = Path(custom_code.__file__).parent
    stored_code, is_unchanged = export.read_code()
    if all(is_unchanged.values()) and digests(stored_code) != digests(code):
        code = stored_code
        folder = export.folder.path
    if not code:
        raise ModelRunError(f"its {module_name}.py is missing, or is not one that a release wrote")
    return getattr(_import_from_bytes(module_name, code, folder), family.class_name)


class _BytesImporter(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    """Imports a package from the bytes that were checked. The files might have changed since."""

    def __init__(self, package: str, code: Files, folder: Path) -> None:
        self._package = package
        self._code = code
        self._folder = folder

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, module = fullname.rpartition(".")
        if package == self._package and f"{module}.py" in self._code:
            return spec_from_loader(fullname, self)
        return None

    def get_filename(self, fullname: str) -> str:
        return str(self._folder / f"{fullname.rpartition('.')[2]}.py")

    def get_data(self, path: str) -> bytes:
        return self._code[Path(path).name]


def _import_from_bytes(module_name: str, code: Files, folder: Path) -> Any:
    """Import one of the files, within a package that has only these files."""
    # Each version has its own package, so that the code of two releases can be loaded at once.
    identity = hashlib.sha256(repr((digests(code), folder)).encode()).hexdigest()[:16]
    package = f"olmo_hybrid_bundle_{identity}"
    sys.modules.setdefault(package, module_from_spec(ModuleSpec(package, None, is_package=True)))
    with patch.object(sys, "meta_path", [_BytesImporter(package, code, folder), *sys.meta_path]):
        return import_module(f"{package}.{module_name}")
