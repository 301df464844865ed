"""A tokenizer that has been read. It can be compared with another, and written into an export."""

import hashlib
import json
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from olmo_hybrid.checkpoint.storage.documents import to_json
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
"""What transformers assumes for keys that tokenizer_config.json does not have."""
ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass
class SourceTokenizer:
    """The tokenizer of a model, as far as transformers would read it."""

    data: bytes
    """The contents of tokenizer.json."""
    backend: Tokenizer
    """The parsed tokenizer, with any tokens that only the config lists."""
    special_tokens: dict[str, str]
    """The text of each special token, by its key, such as `eos_token`."""
    settings: dict[str, Any]
    """The other keys of tokenizer_config.json that an export keeps."""
    templates: dict[str, str] = field(default_factory=dict)
    """The chat templates by name. The usual one is called `default`."""
    stop_ids: list[int] = field(default_factory=list)
    """The EOS ids in a generation_config.json beside the tokenizer."""
    location: str = ""
    """The folder that it was read from."""
    template_is_processors: bool = False
    """Whether its only chat template is from chat_template.json, which `AutoTokenizer` ignores."""

    @property
    def digest(self) -> str:
        """A hash that stays the same when the tokenizer is written and read again."""
        description = json.dumps(
            [self.special_tokens, self.settings, self.templates], sort_keys=True
        )
        return hashlib.sha256(description.encode() + self.data).hexdigest()

    @property
    def named_tokens(self) -> set[str]:
        """The text of every token that the config calls special."""
        return {*self.special_tokens.values(), *self.settings.get("additional_special_tokens", [])}

    @cached_property
    def size(self) -> int:
        """The largest token id plus one."""
        count = self.backend.get_vocab_size()
        # Listing the whole vocabulary is slow, and only needed if the ids have gaps.
        if None not in map(self.backend.id_to_token, range(count)):
            return count
        return max(self.backend.get_vocab().values(), default=-1) + 1

    def special_id(self, role: str) -> int | None:
        """Return the id of the token for a role, which is "bos", "eos" or "pad"."""
        token = self.special_tokens.get(f"{role}_token")
        return None if token is None else self.backend.token_to_id(token)

    def encode(self, text: str) -> list[int]:
        """Return the ids that transformers would give for a text."""
        backend = self.backend
        split_special_tokens = bool(self.settings.get("split_special_tokens"))
        # The file may hold padding and truncation settings, which transformers does not apply.
        if backend.padding or backend.truncation or split_special_tokens:
            backend = deepcopy(backend)
            backend.no_padding()
            backend.no_truncation()
            backend.encode_special_tokens = split_special_tokens
        return backend.encode(text).ids

    def with_template(self, template: str | None) -> "SourceTokenizer":
        """Return the tokenizer with another default chat template, if one is given."""
        if template is None:
            return self
        templates = self.templates | {"default": template}
        return replace(self, templates=templates, template_is_processors=False)

    def files(self, max_length: int | None) -> dict[str, bytes]:
        """Return files from which `AutoTokenizer` gives the same ids as tokenizer.json."""
        # A named class such as GPT2Tokenizer would rebuild the pipeline and change the ids.
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": max_length}
        files = {
            FILE: self.data,
            "tokenizer_config.json": to_json(self.settings | self.special_tokens | config),
        }
        for name, template in self.templates.items():
            file = TEMPLATE if name == "default" else f"{NAMED_TEMPLATES}/{name}.jinja"
            files[file] = template.encode()
        return files

    def differences(self, other: "SourceTokenizer") -> list[str]:
        """Return how two tokenizers differ in what they do, however their files spell it."""
        if self.digest == other.digest:
            return []
        ours = self._behavior()
        theirs = other._behavior()
        return [
            f"{key} differs" for key in sorted(ours | theirs) if ours.get(key) != theirs.get(key)
        ]

    def _behavior(self) -> dict[str, Any]:
        """Return all that decides its ids and text, with one spelling for each setting."""
        added = added_tokens(self.backend)
        for token in added.values():
            # transformers marks the named tokens as special when it loads them.
            if token["content"] in self.named_tokens:
                token["special"] = True
        model = model_settings(self.backend)
        # A Unigram model's vocabulary is a list, which also has each token's score.
        if isinstance(model["vocab"], dict):
            del model["vocab"]
        settings: dict[str, Any] = DEFAULT_SETTINGS | self.settings
        settings.pop("added_tokens_decoder", None)
        settings["additional_special_tokens"] = set(settings.get("additional_special_tokens", []))
        return {
            **{stage: stage_steps(self.backend, stage) for stage in STAGES},
            **self.special_tokens,
            **settings,
            "vocabulary": self.backend.get_vocab(),
            "merges": model,
            "added_tokens": added,
            "padding": self.backend.padding,
            "truncation": self.backend.truncation,
            "chat template": {name: text for name, text in self.templates.items() if text},
        }


def added_tokens(backend: Tokenizer) -> dict[str, dict[str, Any]]:
    """Return a tokenizer's added tokens, in the format of the config's `added_tokens_decoder`."""
    return {
        str(token_id): {key: getattr(token, key) for key in ("content", *ADDED_TOKEN_FLAGS)}
        for token_id, token in backend.get_added_tokens_decoder().items()
    }
