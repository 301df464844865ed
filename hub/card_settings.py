"""What the user's options put in a model card: a license, base models, tags and a template."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.storage.downloads import is_repo_id
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation
from olmo_hybrid.checkpoint.storage.opening import read_file
from olmo_hybrid.convert.hf.files import is_license_file
from olmo_hybrid.hub.card_metadata import CardMetadata, Value, decode_card
from olmo_hybrid.hub.options import CardOptions

PLACEHOLDER = re.compile(r"\{\{ *(\w+) *\}\}")
_MAX_FILE_BYTES = 1 << 20
_LICENSE_KEYS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class CardSettings:
    """The `CardOptions`, checked, and with their files read."""

    license: str | None = None
    base_models: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    template: str | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    """The license file, under the name that it gets in the repo."""

    @property
    def digest(self) -> str:
        """A digest of the settings, or an empty string if none is set."""
        if self == CardSettings():
            return ""
        # Stored states hold this digest. If the text changed, `series` would push every step again.
        text = (
            f"Release(license={self.license!r}, base_models={self.base_models!r}, "
            f"tags={self.tags!r}, template={self.template!r}, files={self.files!r})"
        )
        return hashlib.sha256(text.encode()).hexdigest()

    def is_applied(self, pushed_digest: str | None) -> bool:
        """Return whether a card that was pushed with that digest needs no change from these."""
        return self.digest in ("", pushed_digest)

    def add_metadata(self, card: str, defaults: dict[str, Value]) -> str:
        """Return the card with the license, base models and tags in its metadata.

        Args:
            card: The card's text.
            defaults: Values for the keys that neither the card nor these settings give.
        """
        if not (defaults or self.license or self.base_models or self.tags):
            return card
        metadata = CardMetadata(card, "The model card")
        values = {key: value for key, value in defaults.items() if key not in metadata.values}
        # A default license's name and link must not appear beside another license.
        chosen_license = self.license or metadata.values.get("license")
        if chosen_license and chosen_license != defaults.get("license"):
            for key in _LICENSE_KEYS:
                values.pop(key, None)
        if self.license:
            values["license"] = self.license
        if self.base_models and metadata.values.get("base_model") != self.base_models:
            is_single = len(self.base_models) == 1
            values["base_model"] = self.base_models[0] if is_single else self.base_models

        default_tags = values.pop("tags", [])
        for key, value in values.items():
            metadata.set(key, value)
        tags = _split_items([*default_tags, *self.tags])
        if tags:
            metadata.extend("tags", tags)
        return metadata.edited_card()


def read_card_settings(options: CardOptions) -> CardSettings:
    """Check the card's options, and read the files that they name."""
    license_id = options.license
    if license_id is not None and not re.fullmatch(r"[\w.-]{1,64}", license_id, re.ASCII):
        raise Refusal(
            "invalid_option",
            f"--license is '{shorten(license_id, 60)}'.",
            "Give the Hub's id for it, such as apache-2.0 or other. Its text goes in "
            "--license-file.",
        )
    base_models = _split_items(options.base_model)
    for name in base_models:
        if not is_repo_id(name):
            raise Refusal(
                "invalid_option",
                f"--base-model is '{shorten(name)}'.",
                "Give a Hub id, like org/model.",
            )
    template = None
    if options.card_template is not None:
        template = _read_template(options.card_template)
    files = {}
    if options.license_file is not None:
        name = re.split(r"[/\\]", str(ParsedLocation(options.license_file)))[-1]
        if not is_license_file(name):
            name = "LICENSE"
        files[name] = read_file(options.license_file, _MAX_FILE_BYTES)
    return CardSettings(
        license=license_id.lower() if license_id else None,
        base_models=base_models,
        tags=_split_items(options.tags),
        template=template,
        files=files,
    )


def _read_template(location: Location) -> str:
    name = str(ParsedLocation(location))
    template = decode_card(read_file(location, _MAX_FILE_BYTES), name)
    if not template.strip():
        raise Refusal(
            "invalid_option", f"{name} is empty.", "Write the card in it, or drop --card-template."
        )
    # Parsing refuses bad metadata now, before any work. A placeholder's braces are not valid YAML.
    CardMetadata(PLACEHOLDER.sub(r"\1", template), name)
    return template


def _split_items(given: str | Sequence[str]) -> list[str]:
    """Return the values of a repeatable option, split at commas and without repeats."""
    texts = [given] if isinstance(given, str) else given
    items = []
    for text in texts:
        for part in text.split(","):
            item = " ".join(part.split())
            if item:
                items.append(item)
    return list(dict.fromkeys(items))
