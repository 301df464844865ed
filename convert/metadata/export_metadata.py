"""What `convert` knew besides the checkpoint. The export keeps it, so parity needs no repeat."""

from dataclasses import asdict, dataclass, field
from typing import Any

from olmo_hybrid.checkpoint.storage.documents import read_object
from olmo_hybrid.checkpoint.storage.folders import Folder
from olmo_hybrid.checkpoint.storage.staging import MANIFEST, RECEIPT, read_manifest
from olmo_hybrid.convert.metadata.provenance import Provenance
from olmo_hybrid.convert.settings import values as v

KEY = "told"


@dataclass(frozen=True)
class ExportMetadata:
    no_tokenizer: bool = False
    tokenizer_digest: str | None = None
    """Of the one given as --tokenizer."""
    tokenizer_place: str | None = None
    tokenizer_stops: list[int] = field(default_factory=list)
    chat_template: str | None = None
    eos_tokens: list[str] = field(default_factory=list)
    max_sequence_length: int | None = None
    origin: Provenance | None = None
    reads_processor_template: bool = True
    """False for an export of a release that ignored the tokenizer's chat_template.json."""

    def to_record(self) -> dict[str, Any]:
        return asdict(self) | {"origin": self.origin and self.origin.to_record()}


_KINDS = {
    "no_tokenizer": v.FLAG,
    "tokenizer_digest": v.optional(v.TEXT),
    "tokenizer_place": v.optional(v.TEXT),
    "tokenizer_stops": v.any_number_of(v.TOKEN_ID),
    "chat_template": v.optional(v.TEXT),
    "eos_tokens": v.any_number_of(v.TEXT),
    "max_sequence_length": v.optional(v.LENGTH),
    "origin": v.optional(v.OBJECT),
    "reads_processor_template": v.FLAG,
}


def read_export_metadata(export: Folder) -> ExportMetadata | None:
    """From the manifest, or in a copy from the Hub, which has none, from the receipt."""
    file, record = MANIFEST, read_manifest(export).get(KEY)
    if not export.has(MANIFEST) and export.has(RECEIPT):
        file, record = RECEIPT, read_object(export, RECEIPT).get(KEY)
    if record is None:
        return None
    if isinstance(record, dict):
        record = {"reads_processor_template": False} | record
    fields = v.checked_record(record, _KINDS, f"{export}/{file}")
    origin = fields.pop("origin")
    return ExportMetadata(
        **fields, origin=origin and Provenance.from_record(origin, f"{export}/{file}")
    )
