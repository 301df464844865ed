"""Would a user load any code or weights besides those that parity runs?"""

from collections.abc import Iterator
from contextlib import suppress

from olmo_hybrid.checkpoint.errors import Refusal, join_names, shorten
from olmo_hybrid.checkpoint.formats.safetensors_files import (
    SHARD_INDEX,
    read_model_files,
    weight_files,
    weight_listing,
)
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.storage.documents import read_object
from olmo_hybrid.convert.hf.files import CODE_PATTERNS, code_files, matches, model_files
from olmo_hybrid.convert.hf.model import HfFolder, HfModel
from olmo_hybrid.parity.findings import Finding, Outcome, Unchecked

_OR_TRUST = ", or have it run with --trust-remote-code"
# Each has a loader run or read other files than the usual ones. `model_file` is mlx-lm's.
_POINTERS = {
    CONFIG: ("auto_map", "custom_pipelines", "model_file"),
    "tokenizer_config.json": ("auto_map", "fast_tokenizer_files"),
}


def check_files(export: HfFolder, *, trusted: bool = False) -> Iterator[Outcome]:
    """With `trusted`, parity runs the code that the config names, whatever it is."""
    folder, files = export.folder, model_files(export.folder)
    known = export if isinstance(export, HfModel) else None
    if trusted or known is None:
        code, auto_map = dict.fromkeys(code_files(folder), True), export.config.get("auto_map")
    else:
        code, auto_map = known.known_code, known.known_auto_map
    for file in files:
        if matches(file, CODE_PATTERNS) and file not in code:
            yield _fault(file, f"{file} is code that parity did not run. Remove it{_OR_TRUST}")
    maker = "the installed OLMo-core's" if known and known.upstream else "what convert writes"
    for file in (file for file, is_right in code.items() if not is_right):
        yield _fault(file, f"{file} is not {maker}, which parity ran. Restore it{_OR_TRUST}")

    for file, keys in _POINTERS.items():
        wanted = {"auto_map": auto_map} if file == CONFIG else {}
        # The tokenizer check reports a config that cannot be read.
        with suppress(Refusal):
            document = read_object(folder, file)
            for key in keys:
                if (document.get(key) or None) != (wanted.get(key) or None):
                    value = shorten(document.get(key), 80)
                    yield _fault(file, f"{key} in {file} is {value}, not what parity ran")

    # Likewise loading, for weights that cannot be read.
    with suppress(Refusal):
        loaded = [*weight_files(folder), weight_listing(folder)]
        for file in files:
            if file.endswith((".safetensors", SHARD_INDEX)) and file not in loaded:
                yield _fault(file, f"transformers passes over {file}, but other runtimes load it")
        prefixes = known.family.unused_tensors if known else ()
        unused = [name for name in read_model_files(folder) if name.startswith(prefixes)]
        if unused or (known and known.wrapper):
            what = join_names(unused, 2) or "the multimodal wrapper"
            yield Unchecked(f"Only the language model was checked, not {what}.")


def _fault(file: str, message: str) -> Finding:
    return Finding("files", None, file, message)
