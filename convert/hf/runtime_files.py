"""The code, adapters and extra weights that some runtime would load with a Hugging Face model."""

import hashlib
from typing import Any

from olmo_hybrid.checkpoint.formats.safetensors_files import SHARD_INDEX, weight_files
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.storage.documents import MAX_BYTES, read_object, to_json
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.convert.custom_code import digest
from olmo_hybrid.convert.hf.files import ADAPTER, code_files, read_optional_object

ADAPTER_WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"]
_CUSTOM_GENERATE = "custom_generate/generate.py"
_TOKENIZER_CONFIG = "tokenizer_config.json"


def runtime_files(folder: Folder) -> list[str]:
    """List what is loaded besides the configs, the tokenizer's data and the model's own weights.

    A server cannot be asked for a listing, so there only files with known names are found.
    """
    files = set(code_files(folder))
    other_code = _other_code_files(folder)
    if other_code:
        # That code may import any file beside it.
        files.update(other_code, _glob(folder, "*.py"))
    if folder.has(_CUSTOM_GENERATE):
        files.update([_CUSTOM_GENERATE], _glob(folder, "custom_generate/*.py"))
    if folder.has(ADAPTER):
        files.update([ADAPTER, *ADAPTER_WEIGHTS])
    # mlx-lm ignores the index, and without one vLLM loads every safetensors file.
    pattern = "model*.safetensors" if folder.has(SHARD_INDEX) else "*.safetensors"
    files.update(set(_glob(folder, pattern)) - set(weight_files(folder)))
    return sorted(file for file in files if folder.has(file))


def content_digest(folder: Folder, file: str) -> str:
    """Return a hash of a file that ignores the line endings of code and the layout of JSON."""
    if file.endswith(".py"):
        return digest(folder.read_whole(file, MAX_BYTES))
    if file.endswith(".json"):
        return digest(to_json(read_object(folder, file)))
    hasher = hashlib.sha256()
    size = folder.size(file) or 0
    for start in range(0, size, folder.piece_bytes):
        hasher.update(folder.read(file, start, min(folder.piece_bytes, size - start)).data)
    return hasher.hexdigest()


def _other_code_files(folder: Folder) -> list[str]:
    """Return the files of a custom tokenizer, a custom pipeline and mlx-lm's `model_file`."""
    config = read_object(folder, CONFIG)
    tokenizer = read_optional_object(folder, _TOKENIZER_CONFIG)
    targets = [config.get("model_file"), config.get("custom_pipelines"), tokenizer.get("auto_map")]
    modules = (text.partition(".")[0] for text in _strings(targets) if "." in text)
    return [f"{module}.py" for module in modules if module.replace("-", "_").isidentifier()]


def _strings(value: Any) -> list[str]:
    """Return all the strings in a JSON value."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in _strings(item)]
    return [value] if isinstance(value, str) else []


def _glob(folder: Folder, pattern: str) -> list[str]:
    if not isinstance(folder, LocalFolder):
        return []
    return [path.relative_to(folder.path).as_posix() for path in folder.path.glob(pattern)]
