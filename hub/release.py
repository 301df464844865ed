"""What a release says of itself: its licence, base model and tags, and the user's own card."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.storage.documents import read_file
from olmo_hybrid.checkpoint.storage.downloads import is_repo_id
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation
from olmo_hybrid.convert.hf.files import is_license_file
from olmo_hybrid.hub.card_metadata import CardMetadata, Value, decode_card

PLACEHOLDER = re.compile(r"\{\{ *(\w+) *\}\}")
_MAX_BYTES = 1 << 20
_LICENSE_KEYS = ("license", "license_name", "license_link")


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
                f"--license is '{shorten(license, 60)}'. Give the Hub's id for it, such as "
                "apache-2.0 or other. Its text goes in --license-file."
            )
        bases, template, files = _words(base_model), None, {}
        for name in bases:
            if not is_repo_id(name):
                raise Refusal(f"--base-model is '{shorten(name)}'. Give a Hub id, like org/model.")
        if card_template is not None:
            shown = str(ParsedLocation(card_template))
            template = decode_card(read_file(card_template, _MAX_BYTES), shown)
            if not template.strip():
                raise Refusal(f"{shown} is empty. Write the card in it, or drop --card-template.")
            # Refuse bad metadata now. Placeholders may stand in it, and are not YAML yet.
            CardMetadata(PLACEHOLDER.sub(r"\1", template), shown)
        if license_file is not None:
            name = re.split(r"[/\\]", str(ParsedLocation(license_file)))[-1]
            files[name if is_license_file(name) else "LICENSE"] = read_file(
                license_file, _MAX_BYTES
            )
        return cls(license and license.lower(), bases, _words(tags), template, files)

    @property
    def digest(self) -> str:
        """Empty if it says nothing."""
        return hashlib.sha256(repr(self).encode()).hexdigest() if any(astuple(self)) else ""

    def labelled(self, card: str, defaults: dict[str, Value]) -> str:
        """The card with this metadata, and with `defaults` where it has none of its own."""
        if not (defaults or self.license or self.base_models or self.tags):
            return card
        metadata = CardMetadata(card, "The model card")
        fields = {key: value for key, value in defaults.items() if key not in metadata.values}
        # A default licence's name and link must not stand beside another licence.
        chosen_license = self.license or metadata.values.get("license")
        if chosen_license and chosen_license != defaults.get("license"):
            fields = {key: value for key, value in fields.items() if key not in _LICENSE_KEYS}
        if self.license:
            fields["license"] = self.license
        if self.base_models and metadata.values.get("base_model") != self.base_models:
            is_single = len(self.base_models) == 1
            fields["base_model"] = self.base_models[0] if is_single else self.base_models
        tags = _words([*fields.pop("tags", []), *self.tags])
        for key, value in fields.items():
            metadata.set(key, value)
        if tags:
            metadata.extend("tags", tags)
        return metadata.edited_card()


def _words(given: str | Sequence[str]) -> list[str]:
    items = [given] if isinstance(given, str) else given
    words = (" ".join(word.split()) for item in items for word in item.split(","))
    return list(dict.fromkeys(filter(None, words)))
