"""Check an export's files: that users load only what parity ran, in the declared precision."""

from contextlib import suppress

from olmo_hybrid.checkpoint.errors import Refusal, join_names, shorten
from olmo_hybrid.checkpoint.formats.safetensors_files import (
    SHARD_INDEX,
    read_model_files,
    weight_files,
    weight_listing,
)
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, main_dtype
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.storage.documents import read_object
from olmo_hybrid.convert.hf.files import CODE_PATTERNS, code_files, matches, model_files
from olmo_hybrid.convert.hf.model import HfFolder, HfModel, layer_of
from olmo_hybrid.parity.results import CONVERT_AGAIN, CheckResult, Diagnosis

_OR_TRUST = "or have it run with --trust-remote-code"
# Keys that make a loader run or read other files than the usual ones. `model_file` is mlx-lm's.
_REDIRECTING_KEYS = {
    CONFIG: ("auto_map", "custom_pipelines", "model_file"),
    "tokenizer_config.json": ("auto_map", "fast_tokenizer_files"),
}


def check_files(export: HfFolder, *, trusted: bool = False) -> CheckResult:
    """Check that a user would load no code or weights besides those that parity runs.

    Args:
        export: The export.
        trusted: Whether parity runs the code that the config names, whatever it is.
    """
    result = CheckResult("files")
    files = model_files(export.folder)
    if isinstance(export, HfModel) and not trusted:
        code_is_correct = export.known_code
        auto_map = export.known_auto_map
    else:
        code_is_correct = dict.fromkeys(code_files(export.folder), True)
        auto_map = export.config.get("auto_map")

    for file in files:
        if matches(file, CODE_PATTERNS) and file not in code_is_correct:
            result.fail(file, f"{file} is code that parity did not run. Remove it, {_OR_TRUST}")
    is_upstream = isinstance(export, HfModel) and export.is_upstream
    correct = "the installed OLMo-core's" if is_upstream else "what convert writes"
    for file, is_correct in code_is_correct.items():
        if not is_correct:
            problem = f"{file} is not {correct}, so parity did not run it"
            result.fail(file, f"{problem}. Restore it, {_OR_TRUST}")

    _check_redirecting_keys(export, auto_map, result)
    # The load check reports weights that cannot be read.
    with suppress(Refusal):
        _check_weight_files(export, files, result)
    return result


def _check_redirecting_keys(export: HfFolder, auto_map: object, result: CheckResult) -> None:
    for file, keys in _REDIRECTING_KEYS.items():
        try:
            document = read_object(export.folder, file)
        except Refusal:
            # The tokenizer check reports a tokenizer config that cannot be read.
            continue
        expected = {"auto_map": auto_map} if file == CONFIG else {}
        for key in keys:
            # An empty value means the same as none.
            if (document.get(key) or None) != (expected.get(key) or None):
                value = shorten(document.get(key), 80)
                result.fail(file, f"{key} in {file} is {value}, not what parity ran")


def _check_weight_files(export: HfFolder, files: list[str], result: CheckResult) -> None:
    loaded = [*weight_files(export.folder), weight_listing(export.folder)]
    for file in files:
        if file.endswith((".safetensors", SHARD_INDEX)) and file not in loaded:
            result.fail(file, f"transformers ignores {file}, but other runtimes load it")

    if isinstance(export, HfModel):
        prefixes = export.family.loading.unused_tensors
        unused = [name for name in read_model_files(export.folder) if name.startswith(prefixes)]
        if unused or export.wrapper:
            skipped = join_names(unused, 2) or "the multimodal wrapper"
            result.unchecked.append(f"Only the language model was checked, not {skipped}.")


def check_precision(export: HfFolder, tensors: dict[str, StoredTensor]) -> CheckResult:
    """Check that every tensor is stored at least as exactly as the export says.

    Args:
        export: The export.
        tensors: Its stored tensors, by name.
    """
    result = CheckResult("precision")
    dtype = main_dtype(tensors)
    for key in ("dtype", "torch_dtype"):
        if export.config.get(key) not in (None, dtype):
            message = (
                f"{key} is {shorten(export.config[key], 40)}, which runtimes would cast the "
                f"weights to, but they are stored as {dtype}"
            )
            result.fail(CONFIG, message)
            fix = f"Set {key} to {dtype}, or convert again."
            result.diagnoses.append(Diagnosis(None, "precision", message, fix))

    for name, tensor in tensors.items():
        # Neither 16-bit type holds all the values of the other, so only float32 is more exact.
        if tensor.dtype.name not in (dtype, "float32"):
            layer = layer_of(name)
            how = f"stored as {tensor.dtype.name} in a {dtype} export"
            result.fail(name, f"{name} is {how}", layer)
            result.diagnoses.append(
                Diagnosis(layer, "precision", f"tensors are {how}", CONVERT_AGAIN)
            )
    return result
