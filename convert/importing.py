"""`import_model`: a Hugging Face model to a native checkpoint that OLMo-core trains from."""

from dataclasses import replace
from typing import Any

from olmo_hybrid.checkpoint.dcp_sink import DcpSink
from olmo_hybrid.checkpoint.documents import to_json
from olmo_hybrid.checkpoint.downloads import is_hub_id
from olmo_hybrid.checkpoint.dtypes import dtype_named
from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.folders import Location
from olmo_hybrid.checkpoint.model_config import CLASS, current_model_config
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.source import CONFIG, check_shapes
from olmo_hybrid.checkpoint.staging import Destination

from . import tokenizer as tokenizers
from . import values as v
from .architecture import Architecture, differences, summarise
from .family import EMBEDDINGS, HEAD
from .hf_model import HfModel, open_hf_folder, read_hf_model, released_layout
from .links import source_shapes, target_shapes
from .native_reader import read_native
from .native_writer import write_native
from .plan import Plan


def import_model(
    model: Location,
    out: Location,
    *,
    revision: str | None = None,
    dtype: str = "float32",
    pad_vocab: int = 1,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Plan:
    """Write a Hugging Face folder or Hub model as an OLMo-core checkpoint, or raise `Refusal`.

    `pad_vocab` adds rows of zeros until the vocabulary is a multiple of it.
    """
    wanted = dtype_named(dtype)
    if not v.whole(65_536).accepts(pad_vocab):
        raise Refusal(f"--pad-vocab is {pad_vocab}. Give a multiple from 1 to 65,536, such as 128.")
    Destination(out, "import", overwrite=overwrite)  # Refuse before a long download, not after.
    source = read_hf_model(open_hf_folder(model, revision))
    destination = Destination(out, "import", overwrite=overwrite, inputs=[source.folder.path])

    original = source.family.read(source.config)
    arch = replace(original, vocab=-(-original.vocab // pad_vocab) * pad_vocab)
    native = _native_config(arch)
    links = [link.reversed() for link in source.family.links(arch, original.vocab)]
    shapes = source_shapes(links)
    tensors = released_layout(source.tensors(), shapes)
    if arch.tied and HEAD in tensors:
        # The tied weight may be stored under either name, or under both.
        tensors.setdefault(EMBEDDINGS, tensors[HEAD])
        links.append(replace(links[-1], source=replace(links[-1].source, name=HEAD)))
    check_shapes(tensors, source_shapes(links))

    identifier = str(model) if is_hub_id(model) else None
    documents, notes = _documents(source, native, original.vocab, identifier)
    if any(tensor.dtype != wanted for tensor in tensors.values()) and dtype != "float32":
        notes.append(
            f"Weights were rounded to {dtype}, so parity with the original will not be exact."
        )
    if any(link.change.shift for link in links):
        notes.append(
            "Norm gains are stored minus one in this family. Adding it back rounds once, "
            f"to {dtype}."
        )
    if unused := source.family.unused_tensors:
        notes.append(
            "Only the language model is imported, "
            f"without any {' or '.join(f'{name}*' for name in unused)}."
        )
    sink = DcpSink(target_shapes(links), wanted)
    plan = Plan(source.family.model_type, wanted, notes, links, documents, tensors, sink)
    if not dry_run:
        plan.write(destination, progress)
    return plan


def _native_config(arch: Architecture) -> dict[str, Any]:
    native = write_native(arch)
    echoed, _ = read_native(current_model_config(native))
    if reasons := summarise(differences(arch, echoed, "the nearest OLMo-core model")):
        lines = ["OLMo-core cannot express this model:", *(f"  {reason}" for reason in reasons)]
        raise Refusal("\n".join([*lines, "See docs/support.md for what converts."]))
    return native


def _documents(
    source: HfModel, native: dict[str, Any], vocab: int, identifier: str | None
) -> tuple[dict[str, bytes], list[str]]:
    length = source.family.view(source.config).get("max_position_embeddings", v.LENGTH)
    ids = {
        role: [i for i in tokenizers.token_ids(source.config.get(f"{role}_token_id")) if i < vocab]
        for role in ("eos", "pad", "bos")
    }
    documents, notes = {}, []
    if source.folder.has(tokenizers.FILE):
        tokenizer = tokenizers.read_tokenizer(source.folder)
        for role, found in ids.items():
            own = tokenizer.special_id(role)
            # The tokenizer's own ids come first: configs often keep a class's defaults.
            found[:0] = [] if own is None else [own]
        files = tokenizer.files(length)
        if tokenizer.stop_ids:
            files["generation_config.json"] = to_json({"eos_token_id": tokenizer.stop_ids})
        documents = {f"tokenizer/{name}": data for name, data in files.items()}
    else:
        notes.append(f"The model has no {tokenizers.FILE}, so the checkpoint has no tokenizer.")

    experiment: dict[str, Any] = {"model": native, "train_module": {"max_sequence_length": length}}
    ids["pad"] += ids["eos"]
    trained = {f"{role}_token_id": found[0] for role, found in ids.items() if found} | {
        "vocab_size": vocab
    }
    labels = {CLASS: "olmo_core.data.tokenizer.TokenizerConfig"} | (
        {"identifier": identifier} if identifier else {}
    )
    experiment["dataset"] = {"tokenizer": trained | labels}
    return documents | {CONFIG: to_json(experiment)}, notes
