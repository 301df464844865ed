"""Find a tokenizer, and write it so that `AutoTokenizer` gives the ids of its `tokenizer.json`."""

import codecs
import hashlib
import json
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from tokenizers import AddedToken, Tokenizer

from olmo_hybrid.checkpoint.errors import Refusal, UnavailableError, shorten
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.checkpoint.storage.documents import (
    MAX_BYTES,
    decode_text,
    read_file,
    read_object,
    to_json,
    whole_floats_as_ints,
)
from olmo_hybrid.checkpoint.storage.downloads import local_or_hub
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path
from olmo_hybrid.checkpoint.storage.opening import open_folder
from olmo_hybrid.convert.hf.files import GENERATION, PROCESSOR_TEMPLATE, TOKENIZER_PATTERNS
from olmo_hybrid.convert.metadata.provenance import Lineage
from olmo_hybrid.convert.metadata.tokenizer_stages import STAGES, model_settings, stage_steps

FILE = "tokenizer.json"
TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"
DEFAULT_SETTINGS = {
    "clean_up_tokenization_spaces": False,
    "padding_side": "right",
    "truncation_side": "right",
    "split_special_tokens": False,
}
"""What transformers assumes where tokenizer_config.json is silent."""

_MAX_FILE_BYTES = 64 << 20
_KEPT_SETTINGS = ("clean_up_tokenization_spaces", "padding_side", "truncation_side")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_KEPT_IF_SET = ("split_special_tokens", "response_template", "chat_control_tokens")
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
    place: str = ""
    template_is_processors: bool = False
    """Whether its only chat template is from chat_template.json, which `AutoTokenizer` ignores."""

    @property
    def digest(self) -> str:
        """The same for a tokenizer and for the files that it writes."""
        described = json.dumps([self.special, self.settings, self.templates], sort_keys=True)
        return hashlib.sha256(described.encode() + self.data).hexdigest()

    @property
    def named_tokens(self) -> set[str]:
        return {*self.special.values(), *self.settings.get("additional_special_tokens", [])}

    def differences(self, other: "SourceTokenizer") -> list[str]:
        """In what they do, however their files spell it."""
        if self.digest == other.digest:
            return []
        ours, theirs = self._behaviour(), other._behaviour()
        return [
            f"{key} differs" for key in sorted(ours | theirs) if ours.get(key) != theirs.get(key)
        ]

    def _behaviour(self) -> dict[str, Any]:
        """Return all that decides its ids and text, with one spelling for each setting."""
        added = added_tokens(self.backend)
        for token in added.values():
            # transformers marks the named tokens as special when it loads them.
            token["special"] = token["special"] or token["content"] in self.named_tokens
        model = model_settings(self.backend)
        # A Unigram model's vocabulary is a list, which also has each token's score.
        if isinstance(model["vocab"], dict):
            del model["vocab"]
        settings: dict[str, Any] = DEFAULT_SETTINGS | self.settings
        settings.pop("added_tokens_decoder", None)
        settings["additional_special_tokens"] = set(settings.get("additional_special_tokens", []))
        return {
            **{stage: stage_steps(self.backend, stage) for stage in STAGES},
            **self.special,
            **settings,
            "vocabulary": self.backend.get_vocab(),
            "merges": model,
            "added_tokens": added,
            "padding": self.backend.padding,
            "truncation": self.backend.truncation,
            "chat template": {name: text for name, text in self.templates.items() if text},
        }

    def with_template(self, template: str | None) -> "SourceTokenizer":
        if template is None:
            return self
        templates = self.templates | {"default": template}
        return replace(self, templates=templates, template_is_processors=False)

    @cached_property
    def size(self) -> int:
        count = self.backend.get_vocab_size()
        if None not in map(self.backend.id_to_token, range(count)):
            return count
        return max(self.backend.get_vocab().values(), default=-1) + 1

    def encode(self, text: str) -> list[int]:
        backend, splits = self.backend, bool(self.settings.get("split_special_tokens"))
        # The file may hold padding and truncation settings, which transformers does not apply.
        if backend.padding or backend.truncation or splits:
            backend = deepcopy(backend)
            backend.no_padding()
            backend.no_truncation()
            backend.encode_special_tokens = splits
        return backend.encode(text).ids

    def special_id(self, role: str) -> int | None:
        token = self.special.get(f"{role}_token")
        return None if token is None else self.backend.token_to_id(token)

    def files(self, max_length: int | None) -> dict[str, bytes]:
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


def find_tokenizer(checkpoint: Checkpoint, lineage: Lineage, *, ask_hub: bool = True) -> Folder:
    base = checkpoint.base and checkpoint.base.files
    # A native base keeps its tokenizer as any step does.
    steps = [checkpoint.step, *([base] if base and base is not lineage.folder else [])]
    for folder in (place / "tokenizer" for step in steps for place in (step, step.parent)):
        if folder.has(FILE) or folder.has("tokenizer_config.json"):
            return folder
    identifier = checkpoint.tokenizer_setting("identifier")
    try:
        # The identifier names no revision, so it is never a stand-in for what was imported.
        if lineage.origin and lineage.origin.has_tokenizer:
            if lineage.folder or ask_hub:
                return lineage.files()
        elif isinstance(identifier, str) and ask_hub:
            return local_or_hub(identifier, TOKENIZER_PATTERNS)
        cause = "the config names none"
    except Refusal as refusal:
        cause = refusal.cause.removesuffix(".")
    raise Refusal(
        "tokenizer_not_found",
        f"There is no tokenizer/ in or beside {checkpoint.step}, and {cause}.",
        "Pass --tokenizer with a folder or a Hub id, or --no-tokenizer.",
    )


def own_tokenizer(
    checkpoint: Checkpoint, lineage: Lineage, *, ask_hub: bool
) -> SourceTokenizer | None:
    """None if there is none to be found. One that is there but damaged is refused."""
    try:
        folder = find_tokenizer(checkpoint, lineage, ask_hub=ask_hub)
    except UnavailableError:
        raise
    except Refusal:
        return None
    return read_tokenizer(folder) if folder.has(FILE) else None


def open_tokenizer_folder(location: Location) -> Folder:
    if ParsedLocation(location).is_url or local_path(location).is_file():
        folder = open_folder(location)
        return folder.parent if folder.name == FILE else folder
    return local_or_hub(location, TOKENIZER_PATTERNS)


def read_tokenizer(folder: Folder) -> SourceTokenizer:
    if not folder.has(FILE):
        raise Refusal(
            "tokenizer_not_found",
            f"{folder} has no {FILE}.",
            "Pass --tokenizer with a folder that has one (AutoTokenizer's save_pretrained writes it), or --no-tokenizer.",
        )
    # No runtime reads this file with a byte-order mark.
    data = folder.read_whole(FILE, _MAX_FILE_BYTES).removeprefix(codecs.BOM_UTF8)
    try:
        backend = _parsed(data)
    except Exception as error:
        raise Refusal(
            "invalid_tokenizer",
            f"{folder}/{FILE} is not a tokenizer: {shorten(error)}.",
            "Copy it again.",
        ) from None
    config, older, generation = (
        read_object(folder, file) if folder.has(file) else {}
        for file in ("tokenizer_config.json", "special_tokens_map.json", GENERATION)
    )
    # transformers reads the older file, and prefers it, only in the absence of this key.
    config = config if "added_tokens_decoder" in config else config | older

    backend, listed = _with_listed_tokens(backend, folder, config)

    def known(token: Any) -> str:
        text = token.get("content") if isinstance(token, dict) else token
        found = backend.token_to_id(text) if isinstance(text, str) else None
        if found is None:
            raise Refusal(
                "invalid_tokenizer",
                f"The tokenizer config in {folder} has the token {shorten(repr(text))}, but {FILE} lacks it.",
                "Load and save the tokenizer with transformers.",
            )
        return str(text)

    named = {key: value for key, value in config.items() if key.endswith("_token")}
    settings = {
        key: config[key] for key in _KEPT_SETTINGS if isinstance(config.get(key), bool | str)
    }
    settings |= {key: config[key] for key in _KEPT_IF_SET if config.get(key)}
    settings |= {"added_tokens_decoder": listed} if listed else {}
    for key in _TOKEN_LISTS:
        if isinstance(config.get(key), list):
            settings["additional_special_tokens"] = [known(token) for token in config[key]]
        elif isinstance(config.get(key), dict):
            named |= config[key]
    special = {
        key: known(token) for key, token in named.items() if token and isinstance(token, str | dict)
    }
    templates = _templates(folder, config.get("chat_template"))
    fallback = None if templates else processor_template(folder)
    return SourceTokenizer(
        data,
        backend,
        special,
        settings,
        {"default": fallback} if fallback else templates,
        token_ids(generation.get("eos_token_id")),
        str(folder),
        template_is_processors=fallback is not None,
    )


def processor_template(folder: Folder) -> str | None:
    """Return the chat template that a multimodal model's processor saved, if there is one."""
    if not folder.has(PROCESSOR_TEMPLATE):
        return None
    template = read_object(folder, PROCESSOR_TEMPLATE).get("chat_template")
    if not isinstance(template, str | None):
        raise Refusal(
            "invalid_chat_template",
            f"The chat_template in {folder}/{PROCESSOR_TEMPLATE} is not text.",
            "Fix it.",
        )
    return template or None


@lru_cache(maxsize=1)
def _parsed(data: bytes) -> Tokenizer:
    """A run reads the same file several times. The result is shared, so change only a copy."""
    return Tokenizer.from_buffer(data)


def read_template(location: Location) -> str:
    template = decode_text(read_file(location), str(ParsedLocation(location)))
    if "messages" not in template:
        raise Refusal(
            "invalid_chat_template",
            f"{ParsedLocation(location)} never uses `messages`.",
            "Pass a Jinja chat template.",
        )
    return template


def added_tokens(backend: Tokenizer) -> dict[str, dict[str, Any]]:
    """As `added_tokens_decoder` lists them."""
    return {
        str(token_id): {key: getattr(token, key) for key in ("content", *_TOKEN_FLAGS)}
        for token_id, token in backend.get_added_tokens_decoder().items()
    }


def _with_listed_tokens(
    shared: Tokenizer, folder: Folder, config: dict[str, Any]
) -> tuple[Tokenizer, Any]:
    """Add the tokens that only the config lists, as transformers does.

    Also gives the whole list if tokenizer.json alone would not.
    """
    backend, own, listed = shared, added_tokens(shared), config.get("added_tokens_decoder")
    try:
        if listed is None and folder.has("added_tokens.json"):
            ids = whole_floats_as_ints(read_object(folder, "added_tokens.json")).items()
            listed = {str(i): {"content": text} for text, i in ids if str(i) not in own}
        for token_id, token in sorted((listed or {}).items(), key=lambda item: int(item[0])):
            if not token.items() <= own.get(token_id, {}).items():
                flags = {key: token[key] for key in _TOKEN_FLAGS if key in token}
                backend = deepcopy(shared) if backend is shared else backend
                backend.add_tokens([AddedToken(token["content"], **flags)])
            if (found := backend.token_to_id(token["content"])) != int(token_id):
                raise Refusal(
                    "invalid_tokenizer",
                    f"The tokenizer config in {folder} gives {shorten(repr(token['content']))} the id {token_id}, but with {FILE} it gets {found}.",
                    "Load and save the tokenizer with transformers.",
                )
    except (AttributeError, KeyError, TypeError, ValueError):
        raise Refusal(
            "invalid_tokenizer", f"The list of added tokens in {folder} is malformed.", "Mend it."
        ) from None
    return backend, every if (every := added_tokens(backend)) != own else None


def token_ids(value: Any) -> list[int]:
    """The ids in a config value that may be one id, a list of them, or null."""
    return [
        item
        for item in whole_floats_as_ints(value if isinstance(value, list) else [value])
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
                "invalid_chat_template",
                f"The chat_template in {folder}/tokenizer_config.json is malformed.",
                "Mend it.",
            )
        templates[name] = text
    return templates
