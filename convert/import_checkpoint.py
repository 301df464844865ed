"""The `import` command: write a Hugging Face model as a checkpoint that OLMo-core trains from."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from olmo_hybrid.checkpoint.errors import join_names
from olmo_hybrid.checkpoint.formats.dcp_writer import DcpWriter
from olmo_hybrid.checkpoint.formats.dtypes import dtype_named
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, main_dtype
from olmo_hybrid.checkpoint.native.classes import CLASS
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.step import require_shapes
from olmo_hybrid.checkpoint.options import keyword_options
from olmo_hybrid.checkpoint.storage.documents import MAX_BYTES, to_json
from olmo_hybrid.checkpoint.storage.downloads import Snapshot
from olmo_hybrid.checkpoint.storage.folders import Folder
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.checkpoint.storage.staging import AtomicOutputDir
from olmo_hybrid.convert.architecture.writer import checked_native
from olmo_hybrid.convert.families.family import HEAD, Family, weight_mappings
from olmo_hybrid.convert.families.router_losses import notes_on_missing_weights
from olmo_hybrid.convert.hf.files import GENERATION, PROCESSOR_TEMPLATE
from olmo_hybrid.convert.hf.model import stored_tensors
from olmo_hybrid.convert.metadata.chat_templates import read_processor_template
from olmo_hybrid.convert.metadata.provenance import EOS, IMPORT_KEY, PAD, Provenance, provenance_of
from olmo_hybrid.convert.metadata.source_tokenizer import FILE, SourceTokenizer
from olmo_hybrid.convert.metadata.tokenizer import token_ids
from olmo_hybrid.convert.options import ImportOptions
from olmo_hybrid.convert.parts import Experts
from olmo_hybrid.convert.source import HfSource, open_model, released_layout
from olmo_hybrid.convert.weights.mapping import WeightMapping, source_shapes, target_shapes
from olmo_hybrid.convert.weights.plan import Plan


@keyword_options(ImportOptions)
def import_model(model: Location, out: Location, options: ImportOptions) -> Plan:
    """Write a Hugging Face model as an OLMo-core checkpoint. Bad input raises `Refusal`.

    Args:
        model: A Hugging Face folder or a Hub id.
        out: The folder to write.
    """
    # This refuses a bad output folder before anything is downloaded.
    AtomicOutputDir(out, "import", overwrite=options.overwrite)
    source = open_model(model, only="hf", revision=options.revision)
    folder = source.require_plain().folder
    destination = AtomicOutputDir(out, "import", overwrite=options.overwrite, inputs=[folder.path])
    plan = _plan_import(source, options)
    if not options.dry_run:
        plan.write(destination, options.progress)
    return plan


def _plan_import(source: HfSource, options: ImportOptions) -> Plan:
    family = source.family
    rope_theta = None if options.rope_theta is None else str(options.rope_theta)
    config, notes = family.resolve_config(source.model.config, rope_theta)
    architecture = family.read(config)
    vocab_size = architecture.vocab_size
    padded_vocab_size = math.ceil(vocab_size / options.pad_vocab) * options.pad_vocab
    model_config, architecture = checked_native(replace(architecture, vocab_size=padded_vocab_size))
    mappings = [mapping.reversed() for mapping in weight_mappings(family, architecture, vocab_size)]
    embeddings_mapping = mappings[0]
    head_mapping = mappings[-1]
    if architecture.parts(Experts):
        notes += notes_on_missing_weights(config, family.loss_recipe)

    repo = source.folder.source.repo if isinstance(source.folder, Snapshot) else None
    origin = provenance_of(source.folder, source.model.config, family, vocab_size, repo)
    tokenizer = source.tokenizer

    # Every refusal that needs no weights has been raised by now.
    source.download_weights()
    stored = stored_tensors(source.folder, family, fix_names=True)
    tensors = released_layout(stored, family, architecture, source_shapes(mappings))
    if architecture.tie_word_embeddings and HEAD in tensors:
        # With a second mapping to the same target, the two stored copies are compared.
        mappings.append(replace(head_mapping, source=replace(head_mapping.source, name=HEAD)))
    require_shapes(tensors, source_shapes(mappings))

    dtype = dtype_named(options.dtype)
    origin = replace(origin, float32_tensors=_float32_exceptions(tensors))
    documents = _documents(source.folder, model_config, origin, tokenizer)
    notes += _notes_on_wrong_names(stored, family)
    notes += _notes_on_tokenizer(source.folder, tokenizer)
    notes += _notes_on_weights(tensors, mappings, family, dtype)
    return Plan(
        model_type=family.model_type,
        dtype=dtype,
        notes=notes,
        mappings=mappings,
        documents=documents,
        sources=tensors,
        writer=DcpWriter(target_shapes(mappings), dtype),
        check_source=source.check_unchanged,
        padding=[
            mapping.target.part(vocab_size, padded_vocab_size - vocab_size)
            for mapping in (embeddings_mapping, head_mapping)
        ],
        tied_copies=[head_mapping.target.name] if architecture.tie_word_embeddings else [],
    )


def _float32_exceptions(tensors: dict[str, StoredTensor]) -> list[str]:
    """Return the names of the tensors that a 16-bit model keeps in float32."""
    if main_dtype(tensors) == "float32":
        return []
    return sorted(name for name, tensor in tensors.items() if tensor.dtype.name == "float32")


def _documents(
    folder: Folder,
    model_config: dict[str, Any],
    origin: Provenance,
    tokenizer: SourceTokenizer | None,
) -> dict[str, bytes]:
    """Return the experiment config, and a `tokenizer` folder that also holds the license."""
    files = {name: folder.read_whole(name, MAX_BYTES) for name in origin.licence_files}
    if tokenizer:
        files |= tokenizer.files(origin.length)
        if tokenizer.stop_ids:
            files[GENERATION] = to_json({EOS: tokenizer.stop_ids})
    experiment = {
        "model": model_config,
        "train_module": {"max_sequence_length": origin.length},
        "dataset": {"tokenizer": _tokenizer_config(origin, tokenizer)},
        IMPORT_KEY: origin.to_record(),
    }
    documents = {f"tokenizer/{name}": data for name, data in files.items()}
    return documents | {CONFIG: to_json(experiment)}


def _tokenizer_config(origin: Provenance, tokenizer: SourceTokenizer | None) -> dict[str, Any]:
    """Return OLMo-core's `TokenizerConfig`.

    It has no BOS id. Given one, OLMo-core would end a document only where BOS follows EOS.
    """

    def candidate_ids(role: str) -> list[int]:
        # The tokenizer's own id comes first, since configs often keep their class's defaults.
        ids = token_ids(tokenizer.special_id(role)) if tokenizer else []
        ids += token_ids(origin.token_ids[f"{role}_token_id"])
        return [token_id for token_id in ids if token_id < origin.vocab]

    config = {CLASS: "olmo_core.data.tokenizer.TokenizerConfig", "vocab_size": origin.vocab}
    eos_ids = candidate_ids("eos")
    pad_ids = candidate_ids("pad") + eos_ids
    if eos_ids:
        config[EOS] = eos_ids[0]
    if pad_ids:
        config[PAD] = pad_ids[0]
    if origin.repo and not origin.subfolder:
        config["identifier"] = origin.repo
    return config


def _notes_on_wrong_names(stored: dict[str, StoredTensor], family: Family) -> list[str]:
    wrong_names = sorted(
        tensor.name
        for tensor in stored.values()
        if any(re.search(pattern, tensor.name) for pattern in family.loading.misnamed)
    )
    if not wrong_names:
        return []
    return [
        f"Fixed {len(wrong_names)} names that OLMo-core 3.0.0's converter gets wrong "
        f"({join_names(wrong_names, 2)}). transformers fills those tensors at random, so "
        "parity with the original folder fails. Convert this checkpoint for a working model."
    ]


def _notes_on_tokenizer(folder: Folder, tokenizer: SourceTokenizer | None) -> list[str]:
    if tokenizer is None:
        return [f"The model has no {FILE}, so the checkpoint has no tokenizer."]
    processor_template = read_processor_template(folder)
    if processor_template and processor_template not in tokenizer.templates.values():
        return [
            f"{PROCESSOR_TEMPLATE} holds another chat template than the tokenizer's own. "
            "Only the tokenizer's is imported."
        ]
    return []


def _notes_on_weights(
    tensors: dict[str, StoredTensor], mappings: list[WeightMapping], family: Family, dtype: np.dtype
) -> list[str]:
    notes = []
    if dtype.name != "float32" and any(tensor.dtype != dtype for tensor in tensors.values()):
        notes.append(
            f"Weights were rounded to {dtype.name}, so parity with the original will not be exact."
        )
    if any(mapping.transform.shift for mapping in mappings):
        notes.append(
            "Norm weights are stored minus one in this family. Adding it back rounds once, "
            f"to {dtype.name}."
        )
    if family.loading.unused_tensors:
        patterns = " or ".join(f"{prefix}*" for prefix in family.loading.unused_tensors)
        notes.append(f"Only the language model is imported, without any {patterns}.")
    return notes
