"""What the export's tokenizer and small files should say, worked out as `convert` does it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.checkpoint.storage.documents import read_object
from olmo_hybrid.checkpoint.storage.staging import MANIFEST, read_manifest
from olmo_hybrid.convert.export import read_options
from olmo_hybrid.convert.hf.files import GENERATION
from olmo_hybrid.convert.hf.model import HfFolder
from olmo_hybrid.convert.metadata.export_metadata import ExportMetadata, read_export_metadata
from olmo_hybrid.convert.metadata.generation_settings import (
    GenerationSettings,
    plan_generation_settings,
)
from olmo_hybrid.convert.metadata.provenance import ID_KEYS, trace_lineage
from olmo_hybrid.convert.metadata.tokenizer import (
    FILE,
    SourceTokenizer,
    open_tokenizer_folder,
    own_tokenizer,
    read_tokenizer,
    token_ids,
)
from olmo_hybrid.convert.options import ConvertOptions


class Maker(Enum):
    """Who wrote the export, which says how exactly its small files can be known."""

    CONVERT = auto()
    FORGETFUL_CONVERT = auto()
    """Release 0.1.0, which kept no record of its options."""
    OTHER = auto()


@dataclass(frozen=True)
class Expected:
    maker: Maker
    told: ExportMetadata
    tokenizer: SourceTokenizer | None
    usage: GenerationSettings
    is_import: bool
    """The source is an import that has not been trained."""
    is_whole: bool
    """No tokenizer is missing that might account for other ids."""


def expect(
    checkpoint: Checkpoint, vocab: int, export: HfFolder, options: ConvertOptions
) -> Expected:
    remembered, lineage = read_export_metadata(export.folder), trace_lineage(checkpoint)
    maker = Maker.FORGETFUL_CONVERT if export.folder.has(MANIFEST) else Maker.OTHER
    is_import = read_manifest(checkpoint.step).get("kind") == "import"
    # A receipt in the model that was imported tells of some earlier source.
    remembered = None if is_import and maker is Maker.OTHER else remembered
    told = remembered or ExportMetadata()
    told = replace(told, origin=lineage.origin or told.origin)
    told, tokenizer = read_options(options, told)
    if told.tokenizer_digest:
        tokenizer = tokenizer or _recall(told, export)
    elif export.has_tokenizer or not remembered:
        found = own_tokenizer(
            checkpoint, replace(lineage, origin=told.origin), ask_hub=export.has_tokenizer
        )
        tokenizer = found and found.with_template(told.chat_template)
    ignored_processor = maker is Maker.FORGETFUL_CONVERT
    if remembered:
        ignored_processor = not remembered.reads_processor_template
    if tokenizer and tokenizer.template_is_processors and ignored_processor:
        tokenizer = replace(tokenizer, templates={}, template_is_processors=False)
    without = told.no_tokenizer and not export.has_tokenizer
    is_whole = tokenizer is not None or without
    # Only a tokenizer can say which ids the remembered words have.
    known = (
        told if tokenizer else replace(told, eos_tokens=[*filter(str.isdecimal, told.eos_tokens)])
    )
    return Expected(
        Maker.CONVERT if remembered else maker,
        told,
        tokenizer,
        plan_generation_settings(checkpoint, vocab, None if without else tokenizer, known),
        is_import=is_import,
        is_whole=is_whole,
    )


def expect_like(original: HfFolder) -> Expected:
    """For a model that should be used just as another export is."""
    folder = original.folder
    tokenizer = read_tokenizer(folder) if folder.has(FILE) else None
    ids = {key: original.config.get(key) for key in ID_KEYS}
    generation = read_object(folder, GENERATION) if folder.has(GENERATION) else ids
    known = {key: {*token_ids(ids[key]), *token_ids(generation.get(key))} for key in ID_KEYS}
    usage = GenerationSettings(original.length, ids, generation, known, "")
    return Expected(Maker.OTHER, ExportMetadata(), tokenizer, usage, is_import=False, is_whole=True)


def _recall(told: ExportMetadata, export: HfFolder) -> SourceTokenizer | None:
    """The tokenizer that `convert` was given, from wherever its digest shows it to be."""
    for place in filter(None, (str(export.folder), told.tokenizer_place)):
        with suppress(Refusal):
            found = read_tokenizer(open_tokenizer_folder(place)).with_template(told.chat_template)
            if found.digest == told.tokenizer_digest:
                return replace(found, stop_ids=told.tokenizer_stops)
    return None
