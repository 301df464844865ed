"""What a release says of itself: its licence, base model and tags, and the user's own card."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

import yaml

from olmo_hybrid.checkpoint.errors import Fatal, Refusal, brief
from olmo_hybrid.checkpoint.storage.documents import decode_text, read_file
from olmo_hybrid.checkpoint.storage.downloads import is_repo_id
from olmo_hybrid.checkpoint.storage.places import Location, Place
from olmo_hybrid.convert.hf.files import is_licence

PLACEHOLDER = re.compile(r"\{\{ *(\w+) *\}\}")
_MAX_BYTES = 1 << 20
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Release:
    license: str | None = None
    base_models: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    template: str | None = None
    files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        license: str | None,
        base_model: str | Sequence[str],
        tags: str | Sequence[str],
        card_template: Location | None,
        license_file: Location | None,
    ) -> "Release":
        if license is not None and not re.fullmatch(r"[\w.-]{1,64}", license, re.ASCII):
            raise Refusal(
                f"--license is '{brief(license, 60)}'. Give the Hub's id for it, such as "
                "apache-2.0 or other. Its text goes in --license-file."
            )
        bases, template, files = _words(base_model), None, {}
        for name in bases:
            if not is_repo_id(name):
                raise Refusal(f"--base-model is '{brief(name)}'. Give a Hub id, like org/model.")
        if card_template is not None:
            shown = str(Place(card_template))
            template = decode_text(read_file(card_template, _MAX_BYTES), shown)
            if not template.strip():
                raise Refusal(f"{shown} is empty. Write the card in it, or drop --card-template.")
            _split(template, shown)
        if license_file is not None:
            name = re.split(r"[/\\]", str(Place(license_file)))[-1]
            files[name if is_licence(name) else "LICENSE"] = read_file(license_file, _MAX_BYTES)
        return cls(license and license.lower(), bases, _words(tags), template, files)

    @property
    def digest(self) -> str:
        """Empty if it says nothing."""
        return hashlib.sha256(repr(self).encode()).hexdigest() if any(astuple(self)) else ""

    def labelled(self, card: str, defaults: dict[str, Any]) -> str:
        """The card with this metadata, and with `defaults` where it has none of its own."""
        if not (defaults or self.license or self.base_models or self.tags):
            return card
        own, body = _split(card, "The model card")
        fields = defaults | own
        if self.license and fields.get("license") != self.license:
            if "license" not in own or own["license"] == "other":
                fields.pop("license_name", None), fields.pop("license_link", None)
            fields["license"] = self.license
        if self.base_models:
            fields["base_model"] = self.base_models if self.base_models[1:] else self.base_models[0]
        if self.tags:
            tags = fields.get("tags") or []
            tags = tags if isinstance(tags, list) else [tags]
            fields["tags"] = tags + [tag for tag in self.tags if tag not in tags]
        if fields == own:
            return card
        front = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)
        return f"---\n{front}---\n\n" + body.lstrip("\n")


def _words(given: str | Sequence[str]) -> list[str]:
    items = [given] if isinstance(given, str) else given
    words = (" ".join(word.split()) for item in items for word in item.split(","))
    return list(dict.fromkeys(filter(None, words)))


def _split(card: str, name: str) -> tuple[dict[str, Any], str]:
    """The front matter and the rest."""
    if not (found := _FRONT_MATTER.match(card)):
        return {}, card
    try:
        # A template's own fields may stand there too.
        fields = yaml.safe_load(PLACEHOLDER.sub(r"\1", found[1])) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise Fatal(
            f"{name} has front matter that is not YAML ({brief(error)}). Mend it."
        ) from None
    if not isinstance(fields, dict):
        raise Fatal(f"{name} has front matter without keys. Write it like `license: mit`.")
    return fields, card[found.end() :]
