"""The `extract` command: write a checkpoint's weights under OLMo-core's names, to start a port."""

from typing import Any

from olmo_hybrid.checkpoint.formats.dtypes import dtype_named
from olmo_hybrid.checkpoint.formats.safetensors_files import SafetensorsWriter
from olmo_hybrid.checkpoint.formats.tensors import Shape, at_least_1d
from olmo_hybrid.checkpoint.native.platforms import require_olmo_core
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.checkpoint.options import keyword_options
from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.folders import LocalFolder
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.checkpoint.storage.staging import AtomicOutputDir
from olmo_hybrid.convert.hf.files import GENERATION, read_optional_object
from olmo_hybrid.convert.metadata.export_metadata import KEY, ExportMetadata, read_options
from olmo_hybrid.convert.metadata.generation_settings import plan_generation_settings
from olmo_hybrid.convert.metadata.tokenizer import own_tokenizer
from olmo_hybrid.convert.native.base_model import NATIVE_HEAD
from olmo_hybrid.convert.options import parse_size
from olmo_hybrid.convert.source import open_model
from olmo_hybrid.convert.weights.mapping import TensorSlice, WeightMapping
from olmo_hybrid.convert.weights.plan import Plan
from olmo_hybrid.convert.weights.transforms import Chain
from olmo_hybrid.parity.options import ExtractOptions

_EMBEDDINGS = "embeddings.weight"


@keyword_options(ExtractOptions)
def extract(source: Location, out: Location, options: ExtractOptions) -> Plan:
    """Write any checkpoint's weights as a safetensors model, under OLMo-core's names.

    The folder also gets the tokenizer, the generation settings and the start of a config.json.

    Args:
        source: A step folder, its `model_and_optim` or an unsharded model, as a path or a URL.
        out: The folder to write.
    """
    dtype = dtype_named(options.dtype)
    model = open_model(source, only="native", config=options.config)
    checkpoint = model.checkpoint
    checkpoint.check_required_fields()
    destination = AtomicOutputDir(
        out, "extract", overwrite=options.overwrite, inputs=checkpoint.local_paths
    )
    notes = list(checkpoint.notes)

    metadata, tokenizer = read_options(options, ExportMetadata(origin=model.lineage.origin))
    if tokenizer is None:
        tokenizer = own_tokenizer(checkpoint, model.lineage, ask_hub=True)
        if tokenizer:
            tokenizer = tokenizer.with_template(metadata.chat_template)
    settings = plan_generation_settings(checkpoint, checkpoint.vocab_size, tokenizer, metadata)
    documents = model.lineage.license_files(notes)
    if tokenizer:
        documents |= tokenizer.files(settings.length)
    else:
        notes.append("No tokenizer was found, so none was written. Pass --tokenizer to add one.")
    documents[GENERATION] = to_json(settings.generation)

    is_tied = checkpoint.model.get("tie_word_embeddings") is True
    # Writing the folder again keeps the keys that the user has added to its config.
    config: dict[str, Any] = read_optional_object(LocalFolder(destination.path), CONFIG)
    config |= settings.config_ids
    config["vocab_size"] = checkpoint.vocab_size
    config["hidden_size"] = checkpoint.model["d_model"]
    config["num_hidden_layers"] = checkpoint.model["n_layers"]
    config["tie_word_embeddings"] = is_tied
    config["dtype"] = dtype.name
    if settings.length is not None:
        config["max_position_embeddings"] = settings.length
    documents[CONFIG] = to_json(config)

    shapes = _true_shapes(checkpoint, options)
    mappings = []
    for name, shape in shapes.items():
        # A tied head is written once. Mapping both copies to it checks that they are equal.
        target_name = _EMBEDDINGS if is_tied and name == NATIVE_HEAD else name
        rows = shape or (1,)
        source_slice = TensorSlice.whole(name, *rows)
        target_slice = TensorSlice.whole(target_name, *rows)
        mappings.append(WeightMapping(source_slice, target_slice, Chain(), layer=None))
    written = {mapping.target.name: shapes[mapping.source.name] for mapping in mappings}

    plan = Plan(
        model_type="olmo_core",
        dtype=dtype,
        notes=notes,
        mappings=mappings,
        documents=documents,
        sources={name: at_least_1d(tensor) for name, tensor in checkpoint.tensors.items()},
        writer=SafetensorsWriter(
            written, dict.fromkeys(written, dtype), parse_size(options.max_shard_size)
        ),
        check_source=model.check_unchanged,
        manifest_fields={KEY: metadata.to_record()},
    )
    plan.write(destination, options.progress)
    return plan


def _true_shapes(checkpoint: Checkpoint, options: ExtractOptions) -> dict[str, Shape]:
    """Return each tensor's shape. Only weights that were saved flat need the built model for it."""
    if not any(tensor.is_flat for tensor in checkpoint.tensors.values()):
        return {name: tensor.shape for name, tensor in checkpoint.tensors.items()}

    require_olmo_core()
    from olmo_hybrid_ref.model import build_model, model_tensors

    model = build_model(checkpoint.model, "meta", import_modules=options.import_modules)
    state = model.state_dict()
    return {name: tuple(state[name].shape) for name in model_tensors(model, checkpoint)}
