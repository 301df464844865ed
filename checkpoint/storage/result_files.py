"""Check the path of a result file, so that writing it cannot damage a model or an input."""

import re
from collections.abc import Iterable
from pathlib import Path

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.storage.documents import parse_object
from olmo_hybrid.checkpoint.storage.locations import Location, local_path
from olmo_hybrid.checkpoint.storage.opening import read_file
from olmo_hybrid.checkpoint.storage.staging import MANIFEST, RECEIPT, local_output, writing

# A file that matches one of these becomes part of the model or checkpoint that it lands in.
_MODEL_FILE_PATTERNS = (
    MANIFEST,
    RECEIPT,
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "adapter_model.*",
    "model*.safetensors",
    "model.pt",
    "pytorch_model*.bin",
    "*.index.json",
    ".metadata",
    ".metadata.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.json",
    "*.jinja",
    "*.py",
    "README.md",
    "LICEN[CS]E*",
    "NOTICE*",
    "COPYING*",
    "*.distcp",
    "model_and_optim/*",
    ".series/*",
)

# For each kind of JSON result, the fields besides `version` that every release has written.
# No receipt, manifest or series record has all the fields of any row.
_RESULT_FIELDS = {
    "refusal": {"passed", "error"},
    "convert and import": {"model_type", "parameters", "tensors", "files"},
    "inspect": {"model_type", "verdict", "reasons"},
    "parity and demo": {"passed", "findings", "points"},
    "diff": {"same", "unpaired", "tensors"},
    "average": {"ingredients", "parameters", "nbytes"},
    "push": {"repo_id", "branch", "commit", "verified"},
    "series": {"passed", "steps", "warnings"},
    "verify": {"passed", "intact", "lost"},
    "record": {"trace"},
    "docs": {"pages", "text"},
}
_HTML_REPORT = re.compile(
    rb"\s*<!doctype html>.*<title>Parity (passed|failed)</title>", re.DOTALL | re.IGNORECASE
)
_HEAD_BYTES = 1024
_MAX_RESULT_BYTES = 64 << 20


def check_result_path(location: Location | None, other_paths: Iterable[object] = ()) -> None:
    """Raise an error unless a path is new, empty, a pipe or an earlier result.

    Args:
        location: The value of `--json` or `--html`, or None if the option was not given.
        other_paths: The command's other arguments. The result may not have the same path as any
            of them. Values that are not paths are ignored.
    """
    if location is None:
        return
    with writing(location):
        given = local_path(location)
        if given.is_char_device() or given.is_fifo():
            return
        path = local_output(location)
        if path.is_dir():
            raise Refusal(
                "unwritable_output", f"{path} is a folder.", "Name a file for the result."
            )
        check_not_model_file(location)
        if any(_is_same_path(path, other) for other in other_paths):
            raise Refusal(
                "output_is_input",
                f"{path} is also another input or output of this command.",
                "Choose another name for the result.",
            )
        if path.exists() and not _is_empty_or_result(path):
            raise Refusal(
                "output_exists",
                f"{path} exists and is not an earlier result of olmo-hybrid, so it is never "
                "replaced.",
                "--json and --html take the name of the file to write. Choose another name.",
            )


def check_not_model_file(location: Location) -> None:
    """Raise an error for a name that a model's own files use, even if no such file exists."""
    for path in (local_path(location).absolute(), local_output(location)):
        if any(path.match(pattern) for pattern in _MODEL_FILE_PATTERNS):
            raise Refusal(
                "reserved_name",
                f"{path} would be mistaken for one of a model's own files.",
                "Choose another name.",
            )


def _is_same_path(path: Path, other: object) -> bool:
    try:
        return local_path(other).resolve() == path  # type: ignore[arg-type]
    except (TypeError, ValueError, OSError, RuntimeError):
        # An argument may be a number, a prompt or a model object.
        return False


def _is_empty_or_result(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head or _HTML_REPORT.match(head):
        return True
    if not head.startswith(b"{"):
        return False
    try:
        document = parse_object(read_file(path, _MAX_RESULT_BYTES), str(path))
    except Refusal:
        return False
    if type(document.get("version")) is not int:
        return False
    return any(fields <= document.keys() for fields in _RESULT_FIELDS.values())
