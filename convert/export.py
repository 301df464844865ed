"""Plan an export: the weights, config, tokenizer and other files of a Hugging Face model."""

import numpy as np

from olmo_hybrid.checkpoint.errors import FatalError, Refusal, join_names
from olmo_hybrid.checkpoint.formats.dtypes import DTYPES, dtype_named
from olmo_hybrid.checkpoint.formats.safetensors_files import SafetensorsWriter
from olmo_hybrid.checkpoint.formats.tensors import Shape
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation
from olmo_hybrid.checkpoint.storage.staging import AtomicOutputDir
from olmo_hybrid.convert.families.family import weight_mappings
from olmo_hybrid.convert.hf.files import GENERATION, belongs_to_model
from olmo_hybrid.convert.metadata.export_metadata import KEY, ExportMetadata, read_options
from olmo_hybrid.convert.metadata.generation_settings import (
    GenerationSettings,
    plan_generation_settings,
    used_vocab,
)
from olmo_hybrid.convert.metadata.provenance import EOS, Provenance
from olmo_hybrid.convert.metadata.source_tokenizer import SourceTokenizer
from olmo_hybrid.convert.metadata.tokenizer import find_tokenizer, read_tokenizer
from olmo_hybrid.convert.options import ExportOptions, parse_size
from olmo_hybrid.convert.source import NativeSource
from olmo_hybrid.convert.weights.mapping import target_shapes
from olmo_hybrid.convert.weights.plan import Plan


def export_destination(
    out: Location, checkpoint: Checkpoint, *, overwrite: bool
) -> AtomicOutputDir:
    """Return the output folder for an export, or refuse one that may not be written.

    Args:
        out: The folder.
        checkpoint: The source, whose files must not be overwritten.
        overwrite: Whether an earlier export in the folder may be replaced.
    """
    return AtomicOutputDir(
        out,
        "export",
        overwrite=overwrite,
        inputs=checkpoint.local_paths,
        outdated=belongs_to_model,
    )


def plan_export(source: NativeSource, options: ExportOptions) -> Plan:
    """Work out every file of an export from metadata alone, or raise `Refusal`.

    Args:
        source: The checkpoint to export.
        options: The user's options.
    """
    checkpoint = source.checkpoint
    origin = source.lineage.origin
    metadata, tokenizer = read_options(options, ExportMetadata(origin=origin))
    architecture = source.architecture
    family = source.support.family(custom_code=options.custom_code)
    mappings = source.mappings(family)
    source.check_shapes(mappings)

    if tokenizer is None and not options.no_tokenizer:
        tokenizer = read_tokenizer(find_tokenizer(checkpoint, source.lineage))
        tokenizer = tokenizer.with_template(metadata.chat_template)
    vocab_size = _exported_vocab_size(source, tokenizer, trim=options.trim_vocab)
    if vocab_size != architecture.vocab_size:
        mappings = weight_mappings(family, architecture, vocab_size)
    # A checkpoint may leave out a head that is tied to the embeddings.
    mappings = [mapping for mapping in mappings if mapping.source.name in source.tensors]
    settings = plan_generation_settings(checkpoint, vocab_size, tokenizer, metadata)
    _require_complete(settings, options)

    dtype = dtype_named(options.dtype)
    config = family.write(architecture) | settings.config_ids
    config["vocab_size"] = vocab_size
    config["max_position_embeddings"] = settings.length
    config["dtype"] = dtype.name

    notes = [*checkpoint.notes, *source.support.notes(family)]
    documents = source.lineage.license_files(notes)
    if tokenizer:
        documents |= tokenizer.files(settings.length)
    if family.bundle:
        documents |= family.bundle.files
    documents[GENERATION] = to_json(settings.generation)
    documents[CONFIG] = to_json(config)

    if dtype.name == "float16":
        notes.append(
            "Activations of OLMo models can overflow float16. bfloat16 is the safe choice."
        )
    if EOS not in settings.generation:
        notes.append(
            "No end-of-text token is known, so generation will not stop. Pass --eos-token."
        )
    shapes = target_shapes(mappings)
    dtypes = _tensor_dtypes(shapes, dtype, origin, notes)
    return Plan(
        model_type=family.model_type,
        dtype=dtype,
        notes=notes,
        mappings=mappings,
        documents=documents,
        sources=source.tensors,
        writer=SafetensorsWriter(shapes, dtypes, parse_size(options.max_shard_size)),
        check_source=source.check_unchanged,
        manifest_fields={KEY: metadata.to_record()},
        chat_template=_describe_template_source(tokenizer, options),
    )


def _exported_vocab_size(
    source: NativeSource, tokenizer: SourceTokenizer | None, *, trim: bool
) -> int:
    """Return the number of embedding rows to export."""
    vocab_size = source.architecture.vocab_size
    if trim:
        used_rows = used_vocab(source.checkpoint, vocab_size, tokenizer)
        if used_rows is None:
            raise Refusal(
                "missing_option",
                "--trim-vocab needs the vocabulary's true size.",
                "Pass --tokenizer.",
            )
        return used_rows
    origin = source.lineage.origin
    if origin:
        # Drop the rows that the import added, unless tokens have been added for them.
        used_rows = used_vocab(source.checkpoint, vocab_size, tokenizer)
        return min(vocab_size, max(origin.vocab, used_rows or 0))
    return vocab_size


def _require_complete(settings: GenerationSettings, options: ExportOptions) -> None:
    """Refuse an export whose context length or stop token is unknown."""
    if settings.length is None:
        raise Refusal(
            "missing_option",
            "The sequence length is not in the config.",
            "Pass --max-sequence-length.",
        )
    if settings.template_problem:
        # A template that the user gave would fail for every other checkpoint too.
        error_class = FatalError if options.chat_template else Refusal
        raise error_class(
            "invalid_chat_template",
            f"The chat template cannot render a plain conversation ({settings.template_problem}), "
            "so its stop token is unknown.",
            "Pass a working --chat-template, or name the token with --eos-token.",
        )


def _tensor_dtypes(
    shapes: dict[str, Shape], dtype: np.dtype, origin: Provenance | None, notes: list[str]
) -> dict[str, np.dtype]:
    """Return each tensor's dtype. Tensors that an imported model kept in float32 keep it."""
    dtypes = dict.fromkeys(shapes, dtype)
    if origin is None or dtype.name == "float32":
        return dtypes
    float32_names = [name for name in origin.float32_tensors if name in shapes]
    if float32_names:
        dtypes |= dict.fromkeys(float32_names, DTYPES["float32"])
        notes.append(f"Kept in float32, as in the imported model: {join_names(float32_names, 2)}.")
    return dtypes


def _describe_template_source(
    tokenizer: SourceTokenizer | None, options: ExportOptions
) -> str | None:
    """Return where the export's chat templates come from, or None if it has none."""
    if tokenizer is None or not tokenizer.templates:
        return None
    location = ParsedLocation(options.chat_template or tokenizer.location)
    other_names = sorted(tokenizer.templates.keys() - {"default"})
    if other_names:
        return f"{location}, with the named templates {join_names(other_names)}"
    return str(location)
