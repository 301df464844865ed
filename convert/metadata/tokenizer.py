"""Find the tokenizer of a checkpoint, and read its files as transformers would."""

import codecs
from copy import deepcopy
from functools import lru_cache
from typing import Any

from tokenizers import AddedToken, Tokenizer

from olmo_hybrid.checkpoint.errors import Refusal, UnavailableError, shorten
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.checkpoint.storage.documents import read_object, whole_floats_as_ints
from olmo_hybrid.checkpoint.storage.downloads import local_or_hub
from olmo_hybrid.checkpoint.storage.folders import Folder
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path
from olmo_hybrid.checkpoint.storage.opening import open_folder
from olmo_hybrid.convert.hf.files import GENERATION, TOKENIZER_PATTERNS, read_optional_object
from olmo_hybrid.convert.metadata.chat_templates import read_processor_template, read_templates
from olmo_hybrid.convert.metadata.provenance import EOS, Lineage
from olmo_hybrid.convert.metadata.source_tokenizer import (
    ADDED_TOKEN_FLAGS,
    FILE,
    SourceTokenizer,
    added_tokens,
)

_MAX_FILE_BYTES = 64 << 20
_KEPT_SETTINGS = ("clean_up_tokenization_spaces", "padding_side", "truncation_side")
_SETTINGS_KEPT_IF_SET = ("split_special_tokens", "response_template", "chat_control_tokens")
_EXTRA_TOKEN_KEYS = ("additional_special_tokens", "extra_special_tokens")
_SAVE_AGAIN = "Load and save the tokenizer with transformers."


def find_tokenizer(checkpoint: Checkpoint, lineage: Lineage, *, ask_hub: bool = True) -> Folder:
    """Return the folder of a checkpoint's tokenizer, or raise `Refusal`.

    It looks for `tokenizer/` in and beside the step, then for the tokenizer of the model that was
    imported, and last for the tokenizer that the config names.

    Args:
        checkpoint: The checkpoint.
        lineage: The model that its training started from.
        ask_hub: Whether the tokenizer may be downloaded.
    """
    steps = [checkpoint.step]
    base_folder = checkpoint.base.files if checkpoint.base else None
    # If the base model is a native checkpoint, it keeps its tokenizer as any step does.
    if base_folder and base_folder is not lineage.folder:
        steps.append(base_folder)
    for step in steps:
        for folder in (step / "tokenizer", step.parent / "tokenizer"):
            if folder.has(FILE) or folder.has("tokenizer_config.json"):
                return folder

    identifier = checkpoint.tokenizer_setting("identifier")
    reason = "The config names no tokenizer."
    try:
        # The identifier names no revision, so it cannot replace the imported tokenizer.
        if lineage.origin and lineage.origin.has_tokenizer:
            if lineage.folder or ask_hub:
                return lineage.files()
        elif isinstance(identifier, str) and ask_hub:
            return local_or_hub(identifier, TOKENIZER_PATTERNS)
    except Refusal as refusal:
        reason = refusal.cause
    raise Refusal(
        "tokenizer_not_found",
        f"There is no tokenizer/ in or beside {checkpoint.step}. {reason}",
        "Pass --tokenizer with a folder or a Hub id, or --no-tokenizer.",
    )


def own_tokenizer(
    checkpoint: Checkpoint, lineage: Lineage, *, ask_hub: bool
) -> SourceTokenizer | None:
    """Read the tokenizer that `find_tokenizer` finds, or return None. A damaged one is refused."""
    try:
        folder = find_tokenizer(checkpoint, lineage, ask_hub=ask_hub)
    except UnavailableError:
        raise
    except Refusal:
        return None
    return read_tokenizer(folder) if folder.has(FILE) else None


def open_tokenizer_folder(location: Location) -> Folder:
    """Return the folder for --tokenizer, which is a folder, its tokenizer.json or a Hub id."""
    if ParsedLocation(location).is_url or local_path(location).is_file():
        folder = open_folder(location)
        return folder.parent if folder.name == FILE else folder
    return local_or_hub(location, TOKENIZER_PATTERNS)


def read_tokenizer(folder: Folder) -> SourceTokenizer:
    """Read the tokenizer in a folder, or raise `Refusal`."""
    if not folder.has(FILE):
        raise Refusal(
            "tokenizer_not_found",
            f"{folder} has no {FILE}.",
            "Pass --tokenizer with a folder that has one (AutoTokenizer's save_pretrained writes "
            "it), or --no-tokenizer.",
        )
    # No runtime can read this file if it starts with a byte-order mark.
    data = folder.read_whole(FILE, _MAX_FILE_BYTES).removeprefix(codecs.BOM_UTF8)
    try:
        parsed = _parse(data)
    except Exception as error:
        raise Refusal(
            "invalid_tokenizer",
            f"{folder}/{FILE} is not a tokenizer: {shorten(error)}.",
            "Copy it again.",
        ) from None

    config = read_optional_object(folder, "tokenizer_config.json")
    special_tokens_map = read_optional_object(folder, "special_tokens_map.json")
    generation_config = read_optional_object(folder, GENERATION)
    # transformers reads special_tokens_map.json, and prefers it, only if this key is absent.
    if "added_tokens_decoder" not in config:
        config |= special_tokens_map

    backend = _with_config_tokens(parsed, folder, config)
    settings = _kept_settings(config)
    if backend is not parsed and added_tokens(backend) != added_tokens(parsed):
        settings["added_tokens_decoder"] = added_tokens(backend)

    named_tokens = {key: value for key, value in config.items() if key.endswith("_token")}
    for key in _EXTRA_TOKEN_KEYS:
        extra_tokens = config.get(key)
        if isinstance(extra_tokens, list):
            settings["additional_special_tokens"] = [
                _token_text(token, backend, folder) for token in extra_tokens
            ]
        elif isinstance(extra_tokens, dict):
            named_tokens |= extra_tokens
    special_tokens = {
        key: _token_text(token, backend, folder)
        for key, token in named_tokens.items()
        if token and isinstance(token, str | dict)
    }

    templates = read_templates(folder, config.get("chat_template"))
    processor_template = None if templates else read_processor_template(folder)
    if processor_template:
        templates = {"default": processor_template}
    return SourceTokenizer(
        data=data,
        backend=backend,
        special_tokens=special_tokens,
        settings=settings,
        templates=templates,
        stop_ids=token_ids(generation_config.get(EOS)),
        location=str(folder),
        template_is_processors=processor_template is not None,
    )


def token_ids(value: Any) -> list[int]:
    """Return the ids in a config value, which may be one id, a list of them, or null."""
    items = value if isinstance(value, list) else [value]
    return [item for item in whole_floats_as_ints(items) if type(item) is int and item >= 0]


@lru_cache(maxsize=1)
def _parse(data: bytes) -> Tokenizer:
    """Parse tokenizer.json. The result is cached and shared, so change only a copy of it."""
    return Tokenizer.from_buffer(data)


def _kept_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in tokenizer_config.json that an export keeps."""
    settings = {}
    for key in _KEPT_SETTINGS:
        if isinstance(config.get(key), bool | str):
            settings[key] = config[key]
    for key in _SETTINGS_KEPT_IF_SET:
        if config.get(key):
            settings[key] = config[key]
    return settings


def _token_text(token: Any, backend: Tokenizer, folder: Folder) -> str:
    """Return the text of a token in the config, which must be in the vocabulary."""
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str) or backend.token_to_id(text) is None:
        raise Refusal(
            "invalid_tokenizer",
            f"The tokenizer config in {folder} has the token {shorten(repr(text))}, but {FILE} "
            "lacks it.",
            _SAVE_AGAIN,
        )
    return text


def _with_config_tokens(parsed: Tokenizer, folder: Folder, config: dict[str, Any]) -> Tokenizer:
    """Return the tokenizer with the tokens that only its config lists, as transformers does."""
    backend = parsed
    already_added = added_tokens(parsed)
    listed = config.get("added_tokens_decoder")
    try:
        if listed is None and folder.has("added_tokens.json"):
            ids_by_text = whole_floats_as_ints(read_object(folder, "added_tokens.json"))
            listed = {
                str(token_id): {"content": text}
                for text, token_id in ids_by_text.items()
                if str(token_id) not in already_added
            }
        for token_id, token in sorted((listed or {}).items(), key=lambda item: int(item[0])):
            is_known = token.items() <= already_added.get(token_id, {}).items()
            if not is_known:
                if backend is parsed:
                    backend = deepcopy(parsed)
                flags = {key: token[key] for key in ADDED_TOKEN_FLAGS if key in token}
                backend.add_tokens([AddedToken(token["content"], **flags)])
            actual_id = backend.token_to_id(token["content"])
            if actual_id != int(token_id):
                raise Refusal(
                    "invalid_tokenizer",
                    f"The tokenizer config in {folder} gives {shorten(repr(token['content']))} the "
                    f"id {token_id}, but with {FILE} it gets {actual_id}.",
                    _SAVE_AGAIN,
                )
    except (AttributeError, KeyError, TypeError, ValueError):
        raise Refusal(
            "invalid_tokenizer", f"The list of added tokens in {folder} is malformed.", "Fix it."
        ) from None
    return backend
