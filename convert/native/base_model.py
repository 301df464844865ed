"""Build the experiment config of a step that has none, from a preset or from its base model."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal, join_names
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor
from olmo_hybrid.checkpoint.native.classes import CLASS, CLASSES, fields_of
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.checkpoint.storage.folders import Folder
from olmo_hybrid.convert.architecture import (
    Architecture,
    architecture_mismatches,
    summarize_mismatches,
)
from olmo_hybrid.convert.architecture.reader import read_native
from olmo_hybrid.convert.architecture.writer import checked_native
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.hf.model import text_model
from olmo_hybrid.convert.metadata.generation_settings import trained_length
from olmo_hybrid.convert.metadata.provenance import IMPORT_KEY, Provenance, provenance_of
from olmo_hybrid.convert.native.open_instruct import RunArguments, with_yarn
from olmo_hybrid.convert.parts import Experts
from olmo_hybrid.convert.settings.values import SIZE

NATIVE_EMBEDDINGS = "embeddings.weight"
NATIVE_HEAD = "lm_head.w_out.weight"
_ROWS_COMPARED = 64

Tensors = dict[str, StoredTensor]


@dataclass(frozen=True)
class ConfigSource:
    """An OLMo-core or Hugging Face config, and where it was found."""

    config: dict[str, Any]
    folder: Folder | None
    """The folder with the model's other files."""
    name: str
    """What messages call it."""
    repo: str | None = None

    @property
    def is_hugging_face(self) -> bool:
        return "model_type" in self.config

    @property
    def experiment(self) -> dict[str, Any]:
        """A copy of the OLMo-core config, which may have been given as only its `model` section."""
        return {"model": self.config} if "d_model" in self.config else dict(self.config)


def borrowed_experiment(base: ConfigSource, tensors: Tensors) -> dict[str, Any]:
    """Return an experiment config with the architecture of a Hugging Face model.

    Args:
        base: The Hugging Face model's config.
        tensors: The tensors of the step that needs the config.
    """
    architecture = _read_architecture(base, is_open_instruct=False)
    model = _native_model_config(architecture, tensors)
    return {"model": model, IMPORT_KEY: _provenance(base).to_record()}


def fine_tuned_experiment(
    run: RunArguments, trained: ConfigSource, base: ConfigSource, tensors: Tensors
) -> tuple[dict[str, Any], list[str]]:
    """Return the experiment config of an open-instruct run, and notes for the user.

    Args:
        run: The run's arguments.
        trained: The OLMo-core config that the run built its model from.
        base: The base model, which gives the tokenizer and the generation settings.
        tensors: The step's tensors.
    """
    model = fields_of(trained.experiment.get("model"), "model")
    model |= _embedding_settings(tensors, tied=bool(model.get("tie_word_embeddings")))
    if run.yarn:
        model = with_yarn(model, run.yarn)

    architecture, _ = read_native(current_model_config(model))
    changes = []
    # The base model's architecture is only used for a note, so it may be one that cannot be read.
    with suppress(Refusal):
        base_architecture = _read_architecture(base, is_open_instruct=True)
        mismatches = architecture_mismatches(architecture, base_architecture, "the base model")
        changes = summarize_mismatches(mismatches)
    notes = []
    if changes:
        notes.append(
            "The run's preset and rope_scaling_factor give another model than its base, and "
            f"the run's is used: {join_names(changes, 3)}."
        )

    # Fine-tuning on short texts does not shorten the context, unless it also changed the model.
    length = run.max_seq_length
    if base.is_hugging_face:
        origin = _provenance(base)
        if length and changes:
            origin = replace(origin, length=length)
        experiment = {IMPORT_KEY: origin.to_record()}
    else:
        experiment = base.experiment
        if length and not changes:
            length = max(length, trained_length(experiment) or 0)
    if length:
        experiment["train_module"] = {"max_sequence_length": length}
    return experiment | {"model": model}, notes


def without_yarn(base: ConfigSource, tensors: Tensors) -> ConfigSource:
    """Return the base model as a preset would have it, since YaRN comes only from the run."""
    if base.is_hugging_face:
        architecture = _read_architecture(base, is_open_instruct=True)
        experiment = {"model": _native_model_config(architecture, tensors)}
    else:
        experiment = base.experiment
    model = with_yarn(experiment.get("model", {}), None)
    return replace(base, config=experiment | {"model": model})


def _read_architecture(source: ConfigSource, *, is_open_instruct: bool) -> Architecture:
    if not source.is_hugging_face:
        architecture, _ = read_native(current_model_config(source.experiment.get("model")))
        return architecture
    config, family, _ = text_model(source.config)
    try:
        config, _ = family.resolve_config(config, None)
    except Refusal:
        if not is_open_instruct:
            raise Refusal(
                "ambiguous_config",
                f"{source.name} does not say whether the model has RoPE.",
                'Pass a copy of its config with "rope_parameters": {"rope_theta": null} for none, '
                "or with the theta.",
            ) from None
        # open-instruct builds every hybrid without RoPE.
        config, _ = family.resolve_config(config, "none")
    return family.read(config)


def _provenance(base: ConfigSource) -> Provenance:
    config, family, _ = text_model(base.config)
    vocab_size = HfConfig(config, family.defaults).get("vocab_size", SIZE)
    return provenance_of(base.folder, config, family, vocab_size, base.repo)


def _native_model_config(architecture: Architecture, tensors: Tensors) -> dict[str, Any]:
    """Write an architecture as an OLMo-core config, in the layout that the tensors have."""
    embedding_settings = _embedding_settings(tensors, tied=architecture.tie_word_embeddings)
    model, _ = checked_native(architecture)
    if any(".w_qkv." in name for name in tensors):
        for attention in _find_sections(model, "Attention"):
            attention["name"] = "fused_v2"
    for moe in _find_sections(model, "MoE"):
        moe["name"] = _moe_type(architecture, tensors)
    return model | embedding_settings


def _embedding_settings(tensors: Tensors, *, tied: bool) -> dict[str, Any]:
    """Return `vocab_size` and `tie_word_embeddings` as the stored tensors have them.

    A trainer may pad the vocabulary, and may give a tied model a head of its own.
    """
    embeddings = tensors.get(NATIVE_EMBEDDINGS)
    head = tensors.get(NATIVE_HEAD)
    if embeddings is None or len(embeddings.shape) != 2:
        return {}
    if tied and head and head.shape == embeddings.shape:
        rows = min(_ROWS_COMPARED, embeddings.shape[0])
        tied = np.array_equal(head.read(0, rows), embeddings.read(0, rows))
    return {"vocab_size": embeddings.shape[0], "tie_word_embeddings": tied}


def _moe_type(architecture: Architecture, tensors: Tensors) -> str:
    """Return "dropless" or "default". Each stores `w1` as the transpose of the other's."""
    if architecture.parts(Experts)[0].intermediate_size == architecture.hidden_size:
        raise Refusal(
            "ambiguous_config",
            "The experts are as wide as the model, so their shapes do not show which way round "
            "they are stored.",
            "Pass the experiment config as --config.",
        )
    num_columns = {
        tensor.shape[-1] for name, tensor in tensors.items() if name.endswith("experts.mlp.w1")
    }
    return "dropless" if num_columns == {architecture.hidden_size} else "default"


def _find_sections(config: Any, class_name: str) -> Iterator[dict[str, Any]]:
    """Yield the nested objects of an OLMo-core config that are of one class."""
    if not isinstance(config, dict):
        return
    if config.get(CLASS) == CLASSES[class_name]:
        yield config
        return
    for child in config.values():
        yield from _find_sections(child, class_name)
