"""Which files of a Hugging Face folder make up the model."""

import re
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.safetensors_files import weight_files, weight_listing
from olmo_hybrid.checkpoint.storage.documents import MAX_BYTES, read_object
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.checkpoint.storage.staging import RECEIPT
from olmo_hybrid.convert.custom_code import follow_imports

CARD = "README.md"
GENERATION = "generation_config.json"
ADAPTER = "adapter_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"

_PARSED_TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    PROCESSOR_TEMPLATE,
    "additional_chat_templates/*.jinja",
]
TOKENIZER_PATTERNS = [*_PARSED_TOKENIZER_FILES, GENERATION]
"""What to download of a tokenizer."""
TOKENIZER_FILES = [
    *_PARSED_TOKENIZER_FILES,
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
_OVERRIDING_PATTERNS = [
    "pytorch_model*.bin",
    "pytorch_model.bin.index.json",
    ADAPTER,
    "adapter_model.*",
    "custom_generate/generate.py",
]
LICENSE_PATTERNS = ["[Ll][Ii][Cc][Ee][Nn]*", "[Nn][Oo][Tt][Ii][Cc][Ee]*", "COPYING*"]
"""For downloads. They match more than `is_license_file` accepts."""

_LICENSE_NAMES = (
    r"mit|apache|bsd|[al]?gpl|mpl|cc0|cc(-(by|nc|nd|sa))+|odc-by|lesser|model|weights|code|data"
)
_LICENSE_FILE = re.compile(
    rf"(third[-_]party[-_])?(licen[cs]es?|notices?|copying)([-_.]({_LICENSE_NAMES})([-_]?v?[0-9.]+)?)?"
    r"(\.(txt|md|rst))?",
    re.IGNORECASE,
)


def is_license_file(file: str) -> bool:
    """Return true for LICENSE, NOTICE.txt or LICENSE-APACHE-2.0, but not for license_key.txt."""
    return bool(_LICENSE_FILE.fullmatch(file))


def read_optional_object(folder: Folder, file: str) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty one if the file does not exist."""
    return read_object(folder, file) if folder.has(file) else {}


def model_files(folder: LocalFolder) -> list[str]:
    """Return the files that transformers reads when it loads the model and its tokenizer."""
    files = set(code_files(folder))
    for path in (*folder.path.glob("*"), *folder.path.glob("*/*")):
        name = path.relative_to(folder.path).as_posix()
        if matches(name, MODEL_PATTERNS) and path.is_file():
            files.add(name)
    listing = weight_listing(folder)
    if listing:
        files.add(listing)
    # An index may give its shards any names. If it is damaged, loading the model reports that.
    with suppress(Refusal):
        files.update(file for file in weight_files(folder) if folder.has(file))
    return sorted(files)


def code_files(folder: Folder) -> list[str]:
    """Return the files that the config's `auto_map` names, and those that they import in turn."""
    files: list[str] = []

    def read(file: str) -> bytes | None:
        if not folder.has(file):
            return None
        files.append(file)
        return folder.read_whole(file, MAX_BYTES)

    # A file that is too large to read is still listed.
    with suppress(Refusal):
        auto_map = read_object(folder, "config.json").get("auto_map")
        if isinstance(auto_map, dict):
            follow_imports(auto_map, read)
    return sorted(files)


def belongs_to_model(file: str) -> bool:
    """Return whether a file would be stale once the model beside it is replaced."""
    return matches(file, [*MODEL_PATTERNS, *_OVERRIDING_PATTERNS, RECEIPT])


def matches(file: str, patterns: list[str]) -> bool:
    """Return whether a relative path matches a glob pattern. `*` does not match a slash."""
    return any(
        fnmatchcase(file, pattern) and file.count("/") == pattern.count("/") for pattern in patterns
    )
