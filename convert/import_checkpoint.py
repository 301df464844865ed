"""`import_model`: a Hugging Face model to a native checkpoint that OLMo-core trains from."""

import re
from dataclasses import replace
from typing import Any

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
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.checkpoint.storage.staging import AtomicOutputDir
from olmo_hybrid.convert.architecture.writer import checked_native
from olmo_hybrid.convert.families.family import EMBEDDINGS, HEAD
from olmo_hybrid.convert.families.router_losses import notes_on_missing_weights
from olmo_hybrid.convert.hf.files import GENERATION, PROCESSOR_TEMPLATE
from olmo_hybrid.convert.hf.fusion import Fusion
from olmo_hybrid.convert.hf.model import (
    HfModel,
    download_weights,
    open_without_weights,
    read_hf_model,
    stored_tensors,
)
from olmo_hybrid.convert.metadata import provenance as origins
from olmo_hybrid.convert.metadata import tokenizer as tokenizers
from olmo_hybrid.convert.metadata.provenance import EOS, PAD, Provenance
from olmo_hybrid.convert.options import ImportOptions
from olmo_hybrid.convert.parts import Experts
from olmo_hybrid.convert.weights.mapping import source_shapes, target_shapes
from olmo_hybrid.convert.weights.plan import Plan


@keyword_options(ImportOptions)
def import_model(model: Location, out: Location, options: ImportOptions) -> Plan:
    """Write a Hugging Face folder or Hub model as an OLMo-core checkpoint, or raise `Refusal`.

    `pad_vocab` adds rows of zeros until the vocabulary is a multiple of it. `rope_theta`, a
    number or "none", is for a hybrid whose config does not say whether it has RoPE.
    """
    dtype = (wanted := dtype_named(options.dtype)).name
    revision, pad_vocab, rope_theta = options.revision, options.pad_vocab, options.rope_theta
    overwrite, dry_run, progress = options.overwrite, options.dry_run, options.progress
    AtomicOutputDir(out, "import", overwrite=overwrite)  # Refuse before a long download, not after.
    source = read_hf_model(open_without_weights(model, revision))
    destination = AtomicOutputDir(out, "import", overwrite=overwrite, inputs=[source.folder.path])

    config, notes = source.family.as_meant(
        source.config, None if rope_theta is None else str(rope_theta)
    )
    original = source.family.read(config)
    arch = replace(original, vocab_size=-(-original.vocab_size // pad_vocab) * pad_vocab)
    native, arch = checked_native(arch)
    mappings = [mapping.reversed() for mapping in source.family.mappings(arch, original.vocab_size)]
    if arch.parts(Experts):
        notes += notes_on_missing_weights(config, source.family.loss_recipe)
    repo = source.folder.source.repo if isinstance(source.folder, Snapshot) else None
    origin = origins.provenance_of(
        source.folder, source.config, source.family, original.vocab_size, repo
    )
    tokenizer = tokenizers.read_tokenizer(source.folder) if origin.has_tokenizer else None

    # Every refusal that needs no weights has been raised by now.
    if isinstance(source.folder, Snapshot):
        download_weights(source.folder)
    stored = stored_tensors(source.folder, source.family, mended=True)
    if mended := [
        t.name for t in stored.values() if any(re.search(p, t.name) for p in source.family.misnamed)
    ]:
        notes.append(
            f"Mended {len(mended)} names that OLMo-core 3.0.0's converter gets wrong "
            f"({join_names(sorted(mended), 2)}). transformers fills those tensors at random, so "
            "parity with the original folder fails. Convert this checkpoint for a working model."
        )
    tensors = Fusion.of(source.family, source_shapes(mappings), len(arch.layers)).recut(stored)
    if arch.tie_word_embeddings and HEAD in tensors:
        # The tied weight may be stored under either name, or under both.
        tensors.setdefault(EMBEDDINGS, tensors[HEAD])
        mappings.append(replace(mappings[-1], source=replace(mappings[-1].source, name=HEAD)))
    require_shapes(tensors, source_shapes(mappings))

    origin = replace(origin, float32_tensors=_float32_exceptions(tensors))
    documents = _documents(source, native, origin, tokenizer)
    if not origin.has_tokenizer:
        notes.append(f"The model has no {tokenizers.FILE}, so the checkpoint has no tokenizer.")
    if tokenizer:
        processors = tokenizers.processor_template(source.folder)
        if processors not in (None, *tokenizer.templates.values()):
            notes.append(
                f"{PROCESSOR_TEMPLATE} holds another chat template than the tokenizer's own. "
                "Only the tokenizer's is imported."
            )
    if any(tensor.dtype != wanted for tensor in tensors.values()) and dtype != "float32":
        notes.append(
            f"Weights were rounded to {dtype}, so parity with the original will not be exact."
        )
    if any(mapping.transform.shift for mapping in mappings):
        notes.append(
            "Norm gains are stored minus one in this family. Adding it back rounds once, "
            f"to {dtype}."
        )
    if unused := source.family.unused_tensors:
        notes.append(
            "Only the language model is imported, "
            f"without any {' or '.join(f'{name}*' for name in unused)}."
        )
    tables = (mappings[0].target, mappings[-1].target)
    padding = [
        table.part(original.vocab_size, arch.vocab_size - original.vocab_size) for table in tables
    ]
    sink = DcpWriter(target_shapes(mappings), wanted)
    plan = Plan(
        source.family.model_type,
        wanted,
        notes,
        mappings,
        documents,
        tensors,
        sink,
        source.folder.check_unchanged,
        padding=padding,
        repeated=[mappings[-1].target.name] * arch.tie_word_embeddings,
    )
    if not dry_run:
        plan.write(destination, progress)
    return plan


def _float32_exceptions(tensors: dict[str, StoredTensor]) -> list[str]:
    """Return the names of the tensors that a 16-bit model keeps in float32."""
    if main_dtype(tensors) == "float32":
        return []
    return sorted(name for name, tensor in tensors.items() if tensor.dtype.name == "float32")


def _documents(
    source: HfModel,
    native: dict[str, Any],
    origin: Provenance,
    tokenizer: tokenizers.SourceTokenizer | None,
) -> dict[str, bytes]:
    files = {name: source.folder.read_whole(name, MAX_BYTES) for name in origin.licence_files}
    if tokenizer:
        files |= tokenizer.files(origin.length)
        if tokenizer.stop_ids:
            files[GENERATION] = to_json({EOS: tokenizer.stop_ids})

    def ids(key: str) -> list[int]:
        # The tokenizer's own ids come first: configs often keep a class's defaults.
        own = tokenizer.special_id(key[:3]) if tokenizer else None
        every = tokenizers.token_ids([own, *tokenizers.token_ids(origin.token_ids[key])])
        return [i for i in every if i < origin.vocab]

    # No BOS id: given one, OLMo-core ends a document only where BOS follows EOS.
    found = {EOS: ids(EOS), PAD: ids(PAD) + ids(EOS)}
    trained: dict[str, Any] = {key: every[0] for key, every in found.items() if every}
    trained |= {CLASS: "olmo_core.data.tokenizer.TokenizerConfig", "vocab_size": origin.vocab}
    if origin.repo and not origin.subfolder:
        trained["identifier"] = origin.repo
    experiment = {
        "model": native,
        "train_module": {"max_sequence_length": origin.length},
        "dataset": {"tokenizer": trained},
        origins.KEY: origin.to_record(),
    }
    documents = {f"tokenizer/{name}": data for name, data in files.items()}
    return documents | {CONFIG: to_json(experiment)}
