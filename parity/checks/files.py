"""Would a user load any code or weights besides those that parity runs?"""

from collections.abc import Iterator
from contextlib import suppress

from olmo_hybrid.checkpoint.documents import MAX_BYTES, read_object
from olmo_hybrid.checkpoint.errors import Refusal, brief, listed
from olmo_hybrid.checkpoint.safetensors_files import (
    SHARD_INDEX,
    SINGLE,
    read_model_files,
    weight_files,
)
from olmo_hybrid.checkpoint.source import CONFIG
from olmo_hybrid.convert.hf_model import HfModel
from olmo_hybrid.convert.model_files import CODE_PATTERNS, matches, model_files

from ..findings import Finding, Outcome, Unchecked

# Each has a loader run or read other files than the usual ones. `model_file` is mlx-lm's.
_POINTERS = {
    CONFIG: ("auto_map", "custom_pipelines", "model_file"),
    "tokenizer_config.json": ("auto_map", "fast_tokenizer_files"),
}


def check_files(export: HfModel) -> Iterator[Outcome]:
    folder, files = export.folder, model_files(export.folder)
    bundled = export.family.code_files()
    for file in sorted({*bundled, *(file for file in files if matches(file, CODE_PATTERNS))}):
        if file not in bundled:
            yield _fault(file, f"{file} is code that parity did not run. Remove it")
        elif file not in files or (
            folder.read_whole(file, MAX_BYTES).splitlines() != bundled[file].splitlines()
        ):
            yield _fault(file, f"{file} is not what convert writes, which is what parity ran")

    for file, keys in _POINTERS.items():
        wanted = {"auto_map": export.family.auto_map} if file == CONFIG else {}
        # The tokenizer check reports a config that cannot be read.
        with suppress(Refusal):
            document = read_object(folder, file)
            for key in keys:
                if (document.get(key) or None) != (wanted.get(key) or None):
                    value = brief(document.get(key), 80)
                    yield _fault(file, f"{key} in {file} is {value}, not what parity ran")

    # Likewise loading, for weights that cannot be read.
    with suppress(Refusal):
        loaded = weight_files(folder)
        loaded += [SHARD_INDEX] * (loaded != [SINGLE] or not folder.has(SINGLE))
        for file in files:
            if file.endswith((".safetensors", SHARD_INDEX)) and file not in loaded:
                yield _fault(file, f"transformers passes over {file}, but other runtimes load it")
        unused = [n for n in read_model_files(folder) if n.startswith(export.family.unused_tensors)]
        if unused or export.wrapper:
            what = listed(unused, 2) or "the multimodal wrapper"
            yield Unchecked(f"Only the language model was checked, not {what}.")


def _fault(file: str, message: str) -> Finding:
    return Finding("files", None, file, message)
