"""Model code that is copied into exports for which transformers has no class."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

Files = dict[str, bytes]
"""The contents of Python files, by file name."""
Digests = dict[str, str]
"""The `digest` of Python files, by file name."""

RELEASED = "released.json"
"""For each release, and each of its bundles, the digests of the files."""

_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(?:(\w+)|\s+import\s+(\([^)]*|.*))", re.MULTILINE)
"""Matches `from .module import ...` in its first group, and `from . import a, b` in its second."""


@dataclass(frozen=True)
class ModelCode(ABC):
    """Configuration and modeling files that we know, and that an export may contain.

    Attributes:
        auto_map: The classes in those files, as a config's `auto_map` names them.
    """

    auto_map: dict[str, str]

    @property
    @abstractmethod
    def files(self) -> Files:
        """Return the installed copy of the files. It is empty if there is none."""

    @property
    def known_versions(self) -> list[Digests]:
        """Return every set of files that is trusted, with the installed one first."""
        return [digests(self.files)]


@dataclass(frozen=True)
class Upstream(ModelCode):
    """OLMo-core's own modeling files, which its own exports contain."""

    package: str

    @property
    def files(self) -> Files:
        # Importing the package would import torch.
        from importlib.metadata import distribution

        folder = distribution("ai2-olmo-core").locate_file(self.package.replace(".", "/"))
        return _read_code(Path(str(folder)), self.auto_map)


@dataclass(frozen=True)
class Bundle(ModelCode):
    """Our own files: those that `auto_map` names, and all that they import.

    Attributes:
        retired: Whether only earlier releases have the files.
    """

    retired: bool = False

    @classmethod
    def of(cls, model_type: str, class_prefix: str, base_model: str) -> "Bundle":
        """Return the bundle whose files are named after a model type, as in transformers.

        Args:
            model_type: The model type.
            class_prefix: The start of its class names.
            base_model: The name of its class without a head.
        """
        auto_map = {
            "AutoConfig": f"configuration_{model_type}.{class_prefix}Config",
            "AutoModel": f"modeling_{model_type}.{base_model}",
        }
        for head in ("ForCausalLM", "ForSequenceClassification", "ForTokenClassification"):
            auto_map[f"AutoModel{head}"] = f"modeling_{model_type}.{class_prefix}{head}"
        return cls(auto_map)

    @classmethod
    def single_file(cls, model_type: str, class_prefix: str) -> "Bundle":
        """Return a retired bundle of release 0.2.0, whose modeling file holds its config class."""
        module = f"modeling_{model_type}"
        auto_map = {
            "AutoConfig": f"{module}.{class_prefix}Config",
            "AutoModel": f"{module}.{class_prefix}Model",
            "AutoModelForCausalLM": f"{module}.{class_prefix}ForCausalLM",
        }
        return cls(auto_map, retired=True)

    @property
    def name(self) -> str:
        """Return the name under which `RELEASED` lists it: that of its config class."""
        return self.auto_map["AutoConfig"]

    @property
    def files(self) -> Files:
        if self.retired:
            return {}
        return _read_code(Path(str(files(__name__))), self.auto_map)

    @property
    def known_versions(self) -> list[Digests]:
        versions = [] if self.retired else [digests(self.files)]
        for release in json.loads((files(__name__) / RELEASED).read_bytes()).values():
            if self.name in release:
                versions.append(release[self.name])
        return versions


def follow_imports(auto_map: dict[str, str], read: Callable[[str], bytes | None]) -> Files:
    """Return the files that `auto_map` names, and those that they import in turn.

    Args:
        auto_map: A config's `auto_map`.
        read: Returns a file's contents, or None if there is no such file.
    """
    found: Files = {}
    pending_modules = [str(target).partition(".")[0] for target in auto_map.values()]
    while pending_modules:
        module = pending_modules.pop()
        file = f"{module}.py"
        if not module.isidentifier() or file in found:
            continue
        code = read(file)
        if code is None:
            continue
        found[file] = code
        text = code.decode(errors="replace")
        for imported_module, imported_names in _RELATIVE_IMPORT.findall(text):
            pending_modules.append(imported_module)
            pending_modules += re.findall(r"\w+", imported_names)
    return dict(sorted(found.items()))


def digest(code: bytes) -> str:
    """Return a SHA-256 hash of the code that does not depend on its line endings."""
    return hashlib.sha256(b"\n".join(code.splitlines())).hexdigest()


def digests(code: Files) -> Digests:
    """Return the `digest` of each file."""
    return {file: digest(contents) for file, contents in code.items()}


def _read_code(folder: Path, auto_map: dict[str, str]) -> Files:
    def read(file: str) -> bytes | None:
        path = folder / file
        return path.read_bytes() if path.is_file() else None

    return follow_imports(auto_map, read)
