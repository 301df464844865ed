"""Find a tokenizer, and write it so that `AutoTokenizer` gives the ids of its `tokenizer.json`."""

import codecs
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from olmo_hybrid.checkpoint.documents import MAX_BYTES, decode_text, read_object, to_json
from olmo_hybrid.checkpoint.downloads import local_or_hub
from olmo_hybrid.checkpoint.errors import Refusal, brief
from olmo_hybrid.checkpoint.folders import Folder, LocalFolder, Location, is_url, open_folder
from olmo_hybrid.checkpoint.source import Checkpoint

from .model_files import TOKENIZER_PATTERNS

FILE = "tokenizer.json"
TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"

_MAX_FILE_BYTES = 64 << 20
_KEPT_SETTINGS = ("clean_up_tokenization_spaces", "padding_side", "truncation_side")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


@dataclass
class SourceTokenizer:
    data: bytes
    backend: Tokenizer
    special: dict[str, str]
    """Such as `eos_token`, to its text."""
    settings: dict[str, Any]
    templates: dict[str, str] = field(default_factory=dict)
    stop_ids: list[int] = field(default_factory=list)
    """From a `generation_config.json` beside the tokenizer."""

    @cached_property
    def size(self) -> int:
        return max(self.backend.get_vocab().values(), default=-1) + 1

    def encode(self, text: str) -> list[int]:
        # The file may hold padding and truncation settings, which transformers does not apply.
        self.backend.no_padding()
        self.backend.no_truncation()
        return self.backend.encode(text).ids

    def special_id(self, role: str) -> int | None:
        token = self.special.get(f"{role}_token")
        return None if token is None else self.backend.token_to_id(token)

    def files(self, max_length: int) -> dict[str, bytes]:
        # A named class such as GPT2Tokenizer would rebuild the pipeline and change the ids.
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": max_length}
        files = {
            FILE: self.data,
            "tokenizer_config.json": to_json(self.settings | self.special | config),
        }
        for name, template in self.templates.items():
            files[TEMPLATE if name == "default" else f"{NAMED_TEMPLATES}/{name}.jinja"] = (
                template.encode()
            )
        return files


def find_tokenizer(
    checkpoint: Checkpoint, given: Location | None, *, ask_hub: bool = True
) -> Folder:
    if given is not None:
        return open_tokenizer_folder(given)
    for folder in (checkpoint.step / "tokenizer", checkpoint.step.parent / "tokenizer"):
        if folder.has(FILE) or folder.has("tokenizer_config.json"):
            return folder
    advice = "Pass --tokenizer with a folder or a Hub id, or --no-tokenizer."
    identifier = checkpoint.tokenizer_setting("identifier")
    if not (isinstance(identifier, str) and ask_hub):
        raise Refusal(
            f"There is no tokenizer/ in or beside {checkpoint.step}, and the config names none. "
            f"{advice}"
        )
    try:
        return local_or_hub(identifier, TOKENIZER_PATTERNS)
    except Refusal as refusal:
        cause = str(refusal).partition(". ")[0]
        raise Refusal(f"The config names a tokenizer, but {cause}. {advice}") from None


def open_tokenizer_folder(location: Location) -> Folder:
    if is_url(location) or Path(location).is_file():
        folder = open_folder(location)
        return folder.parent if folder.name == FILE else folder
    return local_or_hub(location, TOKENIZER_PATTERNS)


def read_tokenizer(folder: Folder) -> SourceTokenizer:
    if not folder.has(FILE):
        raise Refusal(
            f"{folder} has no {FILE}. Pass --tokenizer with a folder that has one "
            "(AutoTokenizer's save_pretrained writes it), or --no-tokenizer."
        )
    # No runtime reads this file with a byte-order mark.
    data = folder.read_whole(FILE, _MAX_FILE_BYTES).removeprefix(codecs.BOM_UTF8)
    try:
        backend = Tokenizer.from_buffer(data)
    except Exception as error:
        raise Refusal(
            f"{folder}/{FILE} is not a tokenizer: {brief(error)}. Copy it again."
        ) from None
    config, older, generation = (
        read_object(folder, file) if folder.has(file) else {}
        for file in ("tokenizer_config.json", "special_tokens_map.json", "generation_config.json")
    )
    # transformers reads the older file, and prefers it, only in the absence of this key.
    config = config if "added_tokens_decoder" in config else config | older

    def known(token: Any, wanted_id: str | None = None) -> str:
        text = token.get("content") if isinstance(token, dict) else token
        found = backend.token_to_id(text) if isinstance(text, str) else None
        if found is None or wanted_id not in (None, str(found)):
            raise Refusal(
                f"The tokenizer config in {folder} has the token {brief(repr(text))}, but {FILE} "
                "lacks it or gives it another id. Load and save the tokenizer with transformers."
            )
        return str(text)

    if isinstance(added := config.get("added_tokens_decoder"), dict):
        for token_id, token in added.items():
            known(token, token_id)
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    settings = {
        key: config[key] for key in _KEPT_SETTINGS if isinstance(config.get(key), bool | str)
    }
    for key in _TOKEN_LISTS:
        if isinstance(config.get(key), list):
            settings["additional_special_tokens"] = [known(token) for token in config[key]]
        elif isinstance(config.get(key), dict):
            named |= config[key]
    special = {
        key: known(token) for key, token in named.items() if token and isinstance(token, str | dict)
    }
    templates = _templates(folder, config.get("chat_template"))
    return SourceTokenizer(
        data, backend, special, settings, templates, token_ids(generation.get("eos_token_id"))
    )


def token_ids(value: Any) -> list[int]:
    """The ids in a config value that may be one id, a list of them, or null."""
    return [
        item
        for item in (value if isinstance(value, list) else [value])
        if type(item) is int and item >= 0
    ]


def _templates(folder: Folder, in_config: Any) -> dict[str, str]:
    files = {"default": TEMPLATE} if folder.has(TEMPLATE) else {}
    if isinstance(folder, LocalFolder):
        paths = sorted((folder.path / NAMED_TEMPLATES).glob("*.jinja"))
        files |= {path.stem: f"{NAMED_TEMPLATES}/{path.name}" for path in paths}
    if files:
        return {
            name: decode_text(folder.read_whole(file, MAX_BYTES), f"{folder}/{file}")
            for name, file in files.items()
        }
    entries = (
        in_config if isinstance(in_config, list) else [{"name": "default", "template": in_config}]
    )
    templates = {}
    for entry in entries if in_config else []:
        name, text = (
            entry.get(key) if isinstance(entry, dict) else None for key in ("name", "template")
        )
        # The name becomes a file name.
        if not (
            isinstance(text, str)
            and isinstance(name, str)
            and name.replace("-", "_").isidentifier()
        ):
            raise Refusal(
                f"The chat_template in {folder}/tokenizer_config.json is malformed. Mend it."
            )
        templates[name] = text
    return templates
