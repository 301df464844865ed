"""What `convert` knew besides the checkpoint: its options, and the model that was imported.

An export stores this record, so that users need not repeat their options to `parity`.
"""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from olmo_hybrid.checkpoint.errors import errors_are_fatal
from olmo_hybrid.checkpoint.records import parse_record
from olmo_hybrid.checkpoint.storage.documents import read_object, whole_floats_as_ints
from olmo_hybrid.checkpoint.storage.folders import Folder
from olmo_hybrid.checkpoint.storage.staging import MANIFEST, RECEIPT, read_manifest
from olmo_hybrid.convert.metadata.chat_templates import read_template_file
from olmo_hybrid.convert.metadata.provenance import Provenance
from olmo_hybrid.convert.metadata.source_tokenizer import SourceTokenizer
from olmo_hybrid.convert.metadata.tokenizer import open_tokenizer_folder, read_tokenizer
from olmo_hybrid.convert.options import MAX_SEQUENCE_LENGTH, ExportOptions, SourceOptions

KEY = "told"
"""The record's key in a manifest or a receipt."""


@dataclass(frozen=True)
class ExportMetadata:
    """The record. Its field names are JSON keys, so they cannot change."""

    no_tokenizer: bool = False
    tokenizer_digest: str | None = None
    """The digest of the tokenizer that was given as --tokenizer."""
    tokenizer_place: str | None = None
    """The folder that it was read from."""
    tokenizer_stops: list[int] = field(default_factory=list)
    """The EOS ids in the generation_config.json of that folder."""
    chat_template: str | None = None
    """The text of the template that was given as --chat-template."""
    eos_tokens: list[str] = field(default_factory=list)
    max_sequence_length: int | None = field(
        default=None, metadata={"ge": 1, "le": MAX_SEQUENCE_LENGTH}
    )
    origin: Provenance | None = None
    """The Hugging Face model that training started from."""
    reads_processor_template: bool = True
    """False for an export of a release that ignored the tokenizer's chat_template.json."""

    def to_record(self) -> dict[str, Any]:
        """Return the JSON object to store."""
        return asdict(self) | {"origin": self.origin.to_record() if self.origin else None}


def read_export_metadata(export: Folder) -> ExportMetadata | None:
    """Return the record that an export stores, if it has one."""
    # A copy from the Hub has no manifest, but its receipt repeats the record.
    if not export.has(MANIFEST) and export.has(RECEIPT):
        where = f"{export}/{RECEIPT}"
        record = read_object(export, RECEIPT).get(KEY)
    else:
        where = f"{export}/{MANIFEST}"
        record = read_manifest(export).told
    if record is None:
        return None

    origin = None
    if isinstance(record, dict):
        if record.get("origin"):
            origin = Provenance.from_record(record["origin"], where)
        record = whole_floats_as_ints(record | {"origin": None})
        record.setdefault("reads_processor_template", False)
    return replace(parse_record(ExportMetadata, record, where), origin=origin)


def read_options(
    options: SourceOptions, metadata: ExportMetadata
) -> tuple[ExportMetadata, SourceTokenizer | None]:
    """Read the files that the options name, and record the options.

    Args:
        options: The options of `convert`, `series`, `parity` or `record`.
        metadata: What is known already. An option that is given overrides it.

    Returns:
        The updated record, and the tokenizer if the options name one.
    """
    if isinstance(options, ExportOptions) and options.no_tokenizer:
        metadata = replace(metadata, no_tokenizer=True)
    if options.eos_tokens:
        metadata = replace(metadata, eos_tokens=[str(token) for token in options.eos_tokens])
    if options.max_sequence_length:
        metadata = replace(metadata, max_sequence_length=options.max_sequence_length)
    with errors_are_fatal():
        if options.chat_template:
            metadata = replace(metadata, chat_template=read_template_file(options.chat_template))
        if options.tokenizer is None:
            return metadata, None
        tokenizer = read_tokenizer(open_tokenizer_folder(options.tokenizer))

    tokenizer = tokenizer.with_template(metadata.chat_template)
    metadata = replace(
        metadata,
        tokenizer_digest=tokenizer.digest,
        tokenizer_place=tokenizer.location,
        tokenizer_stops=tokenizer.stop_ids,
    )
    return metadata, tokenizer
