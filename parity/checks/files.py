"""Would a user load any code or weights besides those that parity runs?"""

from collections.abc import Iterator
from contextlib import suppress

from olmo_hybrid.checkpoint.errors import Refusal, brief, listed
from olmo_hybrid.checkpoint.formats.safetensors_files import (
    SHARD_INDEX,
    SINGLE,
    read_model_files,
    weight_files,
)
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.storage.documents import MAX_BYTES, read_object
from olmo_hybrid.convert.custom_code import digest
from olmo_hybrid.convert.hf.files import CODE_PATTERNS, matches, model_files
from olmo_hybrid.convert.hf.model import HfModel

from ..findings import Finding, Outcome, Unchecked

# Each has a loader run or read other files than the usual ones. `model_file` is mlx-lm's.
_POINTERS = {
    CONFIG: ("auto_map", "custom_pipelines", "model_file"),
    "tokenizer_config.json": ("auto_map", "fast_tokenizer_files"),
}


def check_files(export: HfModel) -> Iterator[Outcome]:
    folder, files = export.folder, model_files(export.folder)
    bundle, upstream = export.family.bundle, export.upstream
    theirs = upstream.files if upstream else {}
    wanted_files = list(theirs) or ([bundle.file] if bundle else [])
    for file in files:
        if matches(file, CODE_PATTERNS) and file not in wanted_files:
            yield _fault(file, f"{file} is code that parity did not run. Remove it")
    for file in wanted_files:
        code = folder.read_whole(file, MAX_BYTES) if file in files else b""
        if theirs and digest(code) != digest(theirs[file]):
            yield _fault(file, f"{file} is not the installed OLMo-core's, which parity ran")
        elif bundle and not theirs and not bundle.is_ours(code):
            yield _fault(file, f"{file} is not what convert writes, which parity ran")

    for file, keys in _POINTERS.items():
        wanted = {"auto_map": (upstream or bundle).auto_map} if bundle and file == CONFIG else {}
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
