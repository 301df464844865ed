"""Model code that is copied into exports for which transformers has no class."""

import hashlib
from dataclasses import dataclass
from importlib.resources import files


@dataclass(frozen=True)
class Bundle:
    module: str
    class_prefix: str
    released: tuple[str, ...] = ()
    """The `digest` of the file in every release. Stored exports hold those, so none is removed."""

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
