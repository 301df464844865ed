"""Work out what an export's tokenizer and settings should be, in the way that convert does."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.checkpoint.storage.documents import read_object
from olmo_hybrid.checkpoint.storage.staging import MANIFEST, read_manifest
from olmo_hybrid.convert.hf.files import GENERATION
from olmo_hybrid.convert.hf.model import HfFolder
from olmo_hybrid.convert.metadata.export_metadata import (
    ExportMetadata,
    read_export_metadata,
    read_options,
)
from olmo_hybrid.convert.metadata.generation_settings import (
    GenerationSettings,
    plan_generation_settings,
)
from olmo_hybrid.convert.metadata.provenance import ID_KEYS, trace_lineage
from olmo_hybrid.convert.metadata.source_tokenizer import FILE, SourceTokenizer
from olmo_hybrid.convert.metadata.tokenizer import (
    open_tokenizer_folder,
    own_tokenizer,
    read_tokenizer,
    token_ids,
)
from olmo_hybrid.convert.options import SourceOptions


class Writer(Enum):
    """The tool that wrote an export. This decides how exactly its files can be predicted."""

    CONVERT = auto()
    OLD_CONVERT = auto()
    """Release 0.1.0, which kept no record of its options."""
    OTHER = auto()


@dataclass(frozen=True)
class Expected:
    """What the tokenizer and usage checks compare an export with."""

    writer: Writer
    metadata: ExportMetadata
    """The options that convert recorded, updated with those that parity was given."""
    tokenizer: SourceTokenizer | None
    settings: GenerationSettings
    is_import: bool
    """Whether the source is an import that has not been trained since."""
    ids_are_known: bool
    """False if the source's tokenizer is missing, since it might explain other special ids."""


def expect(
    checkpoint: Checkpoint, vocab_size: int, export: HfFolder, options: SourceOptions
) -> Expected:
    """Return what an export of a checkpoint should contain.

    Args:
        checkpoint: The source.
        vocab_size: The number of rows in the source's embedding matrix.
        export: The export, which may have recorded the options that it was converted with.
        options: The options of convert that parity was given.
    """
    recorded = read_export_metadata(export.folder)
    lineage = trace_lineage(checkpoint)
    is_import = read_manifest(checkpoint.step).kind == "import"
    has_manifest = export.folder.has(MANIFEST)
    if is_import and not has_manifest:
        # This is the model that was imported, so its receipt describes some earlier source.
        recorded = None

    if recorded:
        writer = Writer.CONVERT
    elif has_manifest:
        writer = Writer.OLD_CONVERT
    else:
        writer = Writer.OTHER

    metadata = recorded or ExportMetadata()
    metadata = replace(metadata, origin=lineage.origin or metadata.origin)
    metadata, tokenizer = read_options(options, metadata)
    if metadata.tokenizer_digest:
        tokenizer = tokenizer or _find_recorded_tokenizer(metadata, export)
    elif export.has_tokenizer or not recorded:
        lineage = replace(lineage, origin=metadata.origin)
        tokenizer = own_tokenizer(checkpoint, lineage, ask_hub=export.has_tokenizer)
        if tokenizer:
            tokenizer = tokenizer.with_template(metadata.chat_template)

    # Earlier releases ignored a template that only the processor's chat_template.json holds.
    if recorded:
        ignored_processor = not recorded.reads_processor_template
    else:
        ignored_processor = writer is Writer.OLD_CONVERT
    if tokenizer and tokenizer.template_is_processors and ignored_processor:
        tokenizer = replace(tokenizer, templates={}, template_is_processors=False)

    usable_metadata = metadata
    if tokenizer is None:
        # Only a tokenizer could give the ids of the stop tokens that were named as text.
        numeric_tokens = [token for token in metadata.eos_tokens if token.isdecimal()]
        usable_metadata = replace(metadata, eos_tokens=numeric_tokens)
    is_left_out = metadata.no_tokenizer and not export.has_tokenizer
    settings = plan_generation_settings(
        checkpoint, vocab_size, None if is_left_out else tokenizer, usable_metadata
    )
    ids_are_known = tokenizer is not None or is_left_out
    return Expected(writer, metadata, tokenizer, settings, is_import, ids_are_known)


def expect_like(original: HfFolder) -> Expected:
    """Return what a model should contain if it is to behave like another Hugging Face model."""
    folder = original.folder
    tokenizer = read_tokenizer(folder) if folder.has(FILE) else None
    config_ids = {key: original.config.get(key) for key in ID_KEYS}
    generation = read_object(folder, GENERATION) if folder.has(GENERATION) else config_ids
    known_ids = {}
    for key in ID_KEYS:
        known_ids[key] = {*token_ids(config_ids[key]), *token_ids(generation.get(key))}
    settings = GenerationSettings(original.length, config_ids, generation, known_ids, "")
    return Expected(
        Writer.OTHER, ExportMetadata(), tokenizer, settings, is_import=False, ids_are_known=True
    )


def _find_recorded_tokenizer(metadata: ExportMetadata, export: HfFolder) -> SourceTokenizer | None:
    """Return the tokenizer that convert was given, from the export or from where it was then."""
    for location in (str(export.folder), metadata.tokenizer_place):
        if not location:
            continue
        try:
            tokenizer = read_tokenizer(open_tokenizer_folder(location))
            tokenizer = tokenizer.with_template(metadata.chat_template)
            if tokenizer.digest == metadata.tokenizer_digest:
                return replace(tokenizer, stop_ids=metadata.tokenizer_stops)
        except Refusal:
            continue
    return None
