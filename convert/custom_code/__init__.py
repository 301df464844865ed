"""Model code that is copied into exports for which transformers has no class."""

import hashlib
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path


@dataclass(frozen=True)
class Upstream:
    """OLMo-core's own files for the same model type, which its exports carry."""

    package: str
    auto_map: dict[str, str]

    @property
    def files(self) -> dict[str, bytes]:
        """As installed. Found without importing the package, which would import torch."""
        from importlib.metadata import distribution

        folder = distribution("ai2-olmo-core").locate_file(self.package.replace(".", "/"))
        names = (f"{target.partition('.')[0]}.py" for target in self.auto_map.values())
        return {name: Path(str(folder), name).read_bytes() for name in names}


@dataclass(frozen=True)
class Bundle:
    module: str
    class_prefix: str
    released: tuple[str, ...] = ()
    """The `digest` of the file in every release. Stored exports hold those, so none is removed."""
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
        return digest(code) in (digest(self.code), *self.released)


def digest(code: bytes) -> str:
    """The same whichever line endings a checkout has."""
    return hashlib.sha256(b"\n".join(code.splitlines())).hexdigest()
