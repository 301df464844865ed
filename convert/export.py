"""`convert`: a native checkpoint to a Hugging Face folder."""

from dataclasses import replace

from olmo_hybrid.checkpoint.errors import FatalError, Refusal, errors_are_fatal, join_names, shorten
from olmo_hybrid.checkpoint.formats.dtypes import DTYPES, dtype_named
from olmo_hybrid.checkpoint.formats.safetensors_files import SafetensorsWriter
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.step import Checkpoint, require_shapes
from olmo_hybrid.checkpoint.storage.documents import MAX_BYTES, to_json
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation
from olmo_hybrid.checkpoint.storage.staging import AtomicOutputDir
from olmo_hybrid.convert.architecture import Architecture
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.support import assess_support
from olmo_hybrid.convert.hf.files import GENERATION, belongs_to_model, is_license_file
from olmo_hybrid.convert.metadata import export_metadata as memory
from olmo_hybrid.convert.metadata.export_metadata import ExportMetadata
from olmo_hybrid.convert.metadata.generation_settings import plan_generation_settings, used_vocab
from olmo_hybrid.convert.metadata.provenance import EOS, Lineage, trace_lineage
from olmo_hybrid.convert.metadata.tokenizer import (
    SourceTokenizer,
    find_tokenizer,
    open_tokenizer_folder,
    read_template,
    read_tokenizer,
)
from olmo_hybrid.convert.options import (
    ExportOptions,
    parse_size,
)
from olmo_hybrid.convert.weights.mapping import WeightMapping, source_shapes, target_shapes
from olmo_hybrid.convert.weights.plan import Plan


def export_destination(
    out: Location, checkpoint: Checkpoint, *, overwrite: bool
) -> AtomicOutputDir:
    return AtomicOutputDir(
        out,
        "export",
        overwrite=overwrite,
        inputs=checkpoint.local_paths,
        outdated=belongs_to_model,
    )


def plan_export(checkpoint: Checkpoint, options: ExportOptions) -> Plan:
    lineage = trace_lineage(checkpoint)
    told, tokenizer = read_options(options, ExportMetadata(origin=lineage.origin))
    support = assess_support(checkpoint.model)
    arch, family = support.architecture, support.family(custom_code=options.custom_code)
    mappings = checked_links(checkpoint, family, arch)
    if not (tokenizer or options.no_tokenizer):
        found = read_tokenizer(find_tokenizer(checkpoint, lineage))
        tokenizer = found.with_template(told.chat_template)
    vocab = _exported_vocab(checkpoint, arch.vocab_size, tokenizer, told, trim=options.trim_vocab)
    if vocab != arch.vocab_size:
        mappings = family.mappings(arch, vocab)
    # A tied head need not be stored.
    mappings = [mapping for mapping in mappings if mapping.source.name in checkpoint.tensors]
    usage = plan_generation_settings(checkpoint, vocab, tokenizer, told)
    if usage.length is None:
        raise Refusal(
            "missing_option",
            "The sequence length is not in the config.",
            "Pass --max-sequence-length.",
        )
    if usage.template_problem and not told.eos_tokens:
        raise (Refusal if told.chat_template is None else FatalError)(
            "invalid_chat_template",
            f"The chat template cannot render a plain conversation ({shorten(usage.template_problem)}), so its stop token is unknown.",
            "Pass a working --chat-template, or name the token with --eos-token.",
        )

    dtype, notes = dtype_named(options.dtype), [*checkpoint.notes, *support.notes(family)]
    config = family.write(arch) | usage.config_ids
    config |= {"vocab_size": vocab, "max_position_embeddings": usage.length, "dtype": dtype.name}
    documents = {
        **licence_files(lineage, notes),
        **(tokenizer.files(usage.length) if tokenizer else {}),
        **({family.bundle.file: family.bundle.code} if family.bundle else {}),
        GENERATION: to_json(usage.generation),
        CONFIG: to_json(config),
    }
    if dtype.name == "float16":
        notes.append(
            "Activations of OLMo models can overflow float16. bfloat16 is the safe choice."
        )
    if EOS not in usage.generation:
        notes.append(
            "No end-of-text token is known, so generation will not stop. Pass --eos-token."
        )
    shapes = target_shapes(mappings)
    dtypes = dict.fromkeys(shapes, dtype)
    kept = [name for name in told.origin.float32_tensors if name in shapes] if told.origin else []
    if kept and dtype.name != "float32":
        dtypes |= dict.fromkeys(kept, DTYPES["float32"])
        notes.append(f"Kept in float32, as in the imported model: {join_names(kept, 2)}.")
    sink = SafetensorsWriter(shapes, dtypes, parse_size(options.max_shard_size))
    return Plan(
        family.model_type,
        dtype,
        notes,
        mappings,
        documents,
        checkpoint.tensors,
        sink,
        check_source=checkpoint.check_files,
        remembered={memory.KEY: told.to_record()},
        chat_template=_template_source(tokenizer, options),
    )


def read_options(
    options: ExportOptions, told: ExportMetadata
) -> tuple[ExportMetadata, SourceTokenizer | None]:
    """`told` with what the options set, and the tokenizer that they name."""
    with errors_are_fatal():
        template = options.chat_template and read_template(options.chat_template)
        told = replace(
            told,
            no_tokenizer=options.no_tokenizer or told.no_tokenizer,
            chat_template=str(template) if template else told.chat_template,
            eos_tokens=[str(token) for token in options.eos_tokens] or told.eos_tokens,
            max_sequence_length=options.max_sequence_length or told.max_sequence_length,
        )
        if options.tokenizer is None:
            return told, None
        given = read_tokenizer(open_tokenizer_folder(options.tokenizer))
    given = given.with_template(told.chat_template)
    told = replace(told, tokenizer_place=given.place, tokenizer_stops=given.stop_ids)
    return replace(told, tokenizer_digest=given.digest), given


def checked_links(
    checkpoint: Checkpoint, family: Family, arch: Architecture
) -> list[WeightMapping]:
    """The family's links, once it is certain that they use every stored tensor as it is."""
    mappings = family.mappings(arch, arch.vocab_size)
    require_shapes(
        checkpoint.tensors,
        source_shapes(mappings),
        optional=[mappings[-1].source.name] if arch.tie_word_embeddings else [],
    )
    return mappings


def _exported_vocab(
    checkpoint: Checkpoint,
    vocab: int,
    tokenizer: SourceTokenizer | None,
    told: ExportMetadata,
    *,
    trim: bool,
) -> int:
    if not (trim or told.origin):
        return vocab
    used = used_vocab(checkpoint, vocab, tokenizer)
    if told.origin and not trim:
        # Rows that the import added go again, unless tokens have been added for them.
        return min(vocab, max(told.origin.vocab, used or 0))
    if used is None:
        raise Refusal(
            "missing_option", "--trim-vocab needs the vocabulary's true size.", "Pass --tokenizer."
        )
    return used


def licence_files(lineage: Lineage, notes: list[str]) -> dict[str, bytes]:
    names = list(filter(is_license_file, lineage.origin.licence_files if lineage.origin else []))
    try:
        return {name: lineage.files().read_whole(name, MAX_BYTES) for name in names}
    except Refusal:
        notes.append(
            f"The imported model's {join_names(names)} could not be found. Copy it into the export."
        )
        return {}


def _template_source(tokenizer: SourceTokenizer | None, options: ExportOptions) -> str | None:
    if tokenizer is None or not tokenizer.templates:
        return None
    named = sorted(tokenizer.templates.keys() - {"default"})
    place = ParsedLocation(options.chat_template or tokenizer.place)
    return f"{place}, with the named templates {join_names(named)}" if named else str(place)
