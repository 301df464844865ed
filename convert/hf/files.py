"""Which files of a Hugging Face folder make up the model."""

import re
from contextlib import suppress
from fnmatch import fnmatchcase

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.safetensors_files import weight_files, weight_listing
from olmo_hybrid.checkpoint.storage.documents import MAX_BYTES, read_object
from olmo_hybrid.checkpoint.storage.folders import LocalFolder
from olmo_hybrid.checkpoint.storage.staging import RECEIPT

CARD = "README.md"
GENERATION = "generation_config.json"
ADAPTER = "adapter_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"

_READ_BY_US = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    PROCESSOR_TEMPLATE,
    "additional_chat_templates/*.jinja",
]
TOKENIZER_PATTERNS = [*_READ_BY_US, GENERATION]
"""What to download of a tokenizer."""
TOKENIZER_FILES = [
    *_READ_BY_US,
    "merges.txt",
    "tokenizer.model",
    "vocab.json",
]
CODE_PATTERNS = ["modeling_*.py", "configuration_*.py", "tokenization_*.py"]
SAFETENSORS_PATTERNS = [
    "model.safetensors",
    "model*-of-*.safetensors",
    "model.safetensors.index.json",
]
MODEL_PATTERNS = [
    "config.json",
    GENERATION,
    *SAFETENSORS_PATTERNS,
    *TOKENIZER_FILES,
    *CODE_PATTERNS,
]
"""Everything that transformers reads when it loads a model from safetensors, and its tokenizer."""
# What some runtime would load in place of the model's own weights and code, or on top of them.
_RIVAL_PATTERNS = [
    "pytorch_model*.bin",
    "pytorch_model.bin.index.json",
    ADAPTER,
    "adapter_model.*",
    "custom_generate/generate.py",
]
LICENSE_PATTERNS = ["[Ll][Ii][Cc][Ee][Nn]*", "[Nn][Oo][Tt][Ii][Cc][Ee]*", "COPYING*"]
"""For downloads. They match more than `is_license_file` accepts."""

_TERMS = (
    r"mit|apache|bsd|[al]?gpl|mpl|cc0|cc(-(by|nc|nd|sa))+|odc-by|lesser|model|weights|code|data"
)
_LICENCE = re.compile(
    rf"(third[-_]party[-_])?(licen[cs]es?|notices?|copying)([-_.]({_TERMS})([-_]?v?[0-9.]+)?)?"
    r"(\.(txt|md|rst))?",
    re.IGNORECASE,
)

_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(?:(\w+)|\s+import\s+(\([^)]*|.*))", re.MULTILINE)


def is_license_file(file: str) -> bool:
    """Such as LICENSE, NOTICE.txt or LICENSE-APACHE-2.0, but not license_key.txt."""
    return bool(_LICENCE.fullmatch(file))


def model_files(folder: LocalFolder) -> list[str]:
    paths = (*folder.path.glob("*"), *folder.path.glob("*/*"))
    names = (path.relative_to(folder.path).as_posix() for path in paths if path.is_file())
    files = {name for name in names if matches(name, MODEL_PATTERNS)}
    if listing := weight_listing(folder):
        files.add(listing)
    # An index may give its shards any names. A damaged one is for loading to report.
    with suppress(Refusal):
        files.update(filter(folder.has, weight_files(folder)))
    return sorted({*files, *code_files(folder)})


def code_files(folder: LocalFolder) -> list[str]:
    """The files that the config's `auto_map` names, and those that they import in turn."""
    files: list[str] = []
    with suppress(Refusal, AttributeError):
        targets = read_object(folder, "config.json").get("auto_map").values()  # type: ignore[union-attr]
        pending = [str(target).partition(".")[0] for target in targets]
        while pending:
            file = f"{(module := pending.pop())}.py"
            if module.isidentifier() and file not in files and folder.has(file):
                files.append(file)
                text = folder.read_whole(file, MAX_BYTES).decode(errors="replace")
                for one, several in _RELATIVE_IMPORT.findall(text):
                    pending += [one, *re.findall(r"\w+", several)]
    return sorted(files)


def belongs_to_model(file: str) -> bool:
    """Whether a file would be stale once the model beside it is replaced."""
    return matches(file, [*MODEL_PATTERNS, *_RIVAL_PATTERNS, RECEIPT])


def matches(file: str, patterns: list[str]) -> bool:
    return any(
        fnmatchcase(file, pattern) and file.count("/") == pattern.count("/") for pattern in patterns
    )
