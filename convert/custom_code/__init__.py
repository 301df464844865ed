"""Model code that is copied into exports for which transformers has no class."""

import hashlib
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path


@dataclass(frozen=True)
class Upstream:
    """OLMo-core's own modeling files for the same model type. Its exports contain them."""

    package: str
    auto_map: dict[str, str]

    @property
    def files(self) -> dict[str, bytes]:
        """Return the installed files by name. Importing the package would import torch."""
        from importlib.metadata import distribution

        folder = distribution("ai2-olmo-core").locate_file(self.package.replace(".", "/"))
        contents = {}
        for target in self.auto_map.values():
            name = target.partition(".")[0] + ".py"
            contents[name] = Path(str(folder), name).read_bytes()
        return contents


@dataclass(frozen=True)
class Bundle:
    """A modeling file in this folder."""

    module: str
    class_prefix: str
    released: tuple[str, ...] = ()
    """The file's `digest` in every release. Never remove one: stored exports have those files."""
    upstream: Upstream | None = None

    @property
    def file(self) -> str:
        return f"{self.module}.py"

    @property
    def code(self) -> bytes:
        return (files(__name__) / self.file).read_bytes()

    @property
    def auto_map(self) -> dict[str, str]:
        suffixes = {
            "AutoConfig": "Config",
            "AutoModel": "Model",
            "AutoModelForCausalLM": "ForCausalLM",
        }
        return {auto: f"{self.module}.{self.class_prefix}{end}" for auto, end in suffixes.items()}

    def is_ours(self, code: bytes) -> bool:
        """Return whether `code` is this file, in the current or an earlier release."""
        return digest(code) in (digest(self.code), *self.released)


def digest(code: bytes) -> str:
    """Return a SHA-256 hash of the code that does not depend on its line endings."""
    return hashlib.sha256(b"\n".join(code.splitlines())).hexdigest()
