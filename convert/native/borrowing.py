"""Build the experiment config of a step that has none, from a preset or its base model."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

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
from olmo_hybrid.convert.hf.model import text_model
from olmo_hybrid.convert.metadata import provenance as origins
from olmo_hybrid.convert.metadata.generation_settings import trained_length
from olmo_hybrid.convert.native.open_instruct import RunArguments, with_yarn
from olmo_hybrid.convert.parts import Experts
from olmo_hybrid.convert.settings.fields import Section
from olmo_hybrid.convert.settings.values import SIZE

_EMBEDDINGS, _HEAD = "embeddings.weight", "lm_head.w_out.weight"
_ROWS_COMPARED = 64

Tensors = dict[str, StoredTensor]


class ConfigSource(NamedTuple):
    """An OLMo-core or Hugging Face config, and where it was found."""

    config: dict[str, Any]
    folder: Folder | None
    """Where the model's other files are."""
    name: str
    repo: str | None = None

    @property
    def is_hugging_face(self) -> bool:
        return "model_type" in self.config

    @property
    def experiment(self) -> dict[str, Any]:
        """An OLMo-core config, which may have been given as only its `model` section."""
        return {"model": self.config} if "d_model" in self.config else dict(self.config)


def borrowed_experiment(base: ConfigSource, tensors: Tensors) -> dict[str, Any]:
    """Return an experiment config with the architecture of a Hugging Face model."""
    model = _native_model(_architecture(base, is_open_instruct=False), tensors)
    return {"model": model, origins.KEY: _origin(base).to_record()}


def fine_tuned_experiment(
    run: RunArguments, trained: ConfigSource, base: ConfigSource, tensors: Tensors
) -> tuple[dict[str, Any], list[str]]:
    """Return the experiment config of an open-instruct run, and notes for the user.

    `trained` is an OLMo-core config. `base` gives the tokenizer and generation settings.
    """
    model = fields_of(trained.experiment.get("model"), "model")
    model |= _stored_embeddings(tensors, tied=bool(model.get("tie_word_embeddings")))
    if run.yarn:
        model = with_yarn(model, run.yarn)

    architecture, _ = read_native(current_model_config(model))
    changes, notes = [], []
    # Nothing needs the base model's architecture, so it may be one that cannot be read.
    with suppress(Refusal):
        original = _architecture(base, is_open_instruct=True)
        changes = summarize_mismatches(
            architecture_mismatches(architecture, original, "the base model")
        )
    if changes:
        notes.append(
            "The run's preset and rope_scaling_factor give another model than its base, and "
            f"the run's is used: {join_names(changes, 3)}."
        )

    # Fine-tuning on short texts does not shorten a model, unless it also changed the model.
    length = run.max_seq_length
    if base.is_hugging_face:
        origin = _origin(base)
        if changes and length:
            origin = replace(origin, length=length)
        experiment = {origins.KEY: origin.to_record()}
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
        experiment = {"model": _native_model(_architecture(base, is_open_instruct=True), tensors)}
    else:
        experiment = base.experiment
    model = with_yarn(experiment.get("model", {}), None)
    return base._replace(config=experiment | {"model": model})


def _architecture(source: ConfigSource, *, is_open_instruct: bool) -> Architecture:
    if not source.is_hugging_face:
        return read_native(current_model_config(source.experiment.get("model")))[0]
    config, family, _ = text_model(source.config)
    try:
        meant, _ = family.as_meant(config, None)
    except Refusal:
        if not is_open_instruct:
            raise Refusal(
                "ambiguous_config",
                f"{source.name} does not say whether the model has RoPE.",
                'Pass a copy of its config with "rope_parameters": {"rope_theta": null} for none, or with the theta.',
            ) from None
        # open-instruct builds every hybrid without RoPE.
        meant, _ = family.as_meant(config, "none")
    return family.read(meant)


def _origin(base: ConfigSource) -> origins.Provenance:
    config, family, _ = text_model(base.config)
    vocab_size = family.view(config).get("vocab_size", SIZE)
    return origins.provenance_of(base.folder, config, family, vocab_size, base.repo)


def _native_model(architecture: Architecture, tensors: Tensors) -> Section:
    """Write a Hugging Face model's architecture in the layout that the tensors have."""
    stored = _stored_embeddings(tensors, tied=architecture.tie_word_embeddings)
    native, _ = checked_native(architecture)
    for mixer in _sections(native, "Attention"):
        mixer |= {"name": "fused_v2"} if any(".w_qkv." in name for name in tensors) else {}
    for experts in _sections(native, "MoE"):
        experts["name"] = _kind_of_experts(architecture, tensors)
    return native | stored


def _stored_embeddings(tensors: Tensors, *, tied: bool) -> Section:
    """A trainer pads the vocabulary as it likes, and may give a tied model a head of its own."""
    embeddings, head = tensors.get(_EMBEDDINGS), tensors.get(_HEAD)
    if embeddings is None or len(embeddings.shape) != 2:
        return {}
    if tied and head and head.shape == embeddings.shape:
        rows = min(_ROWS_COMPARED, embeddings.shape[0])
        tied = np.array_equal(head.read(0, rows), embeddings.read(0, rows))
    return {"vocab_size": embeddings.shape[0], "tie_word_embeddings": tied}


def _kind_of_experts(arch: Architecture, tensors: Tensors) -> str:
    """The two kinds store a matrix transposed to each other."""
    if arch.parts(Experts)[0].width == arch.hidden_size:
        raise Refusal(
            "ambiguous_config",
            "The experts are as wide as the model, so their shapes do not show which way round they are stored.",
            "Pass the experiment config as --config.",
        )
    widths = {t.shape[-1] for name, t in tensors.items() if name.endswith("experts.mlp.w1")}
    return "dropless" if widths == {arch.hidden_size} else "default"


def _sections(value: Any, kind: str) -> Iterator[Section]:
    if isinstance(value, dict):
        if value.get(CLASS) == CLASSES[kind]:
            yield value
        else:
            for child in value.values():
                yield from _sections(child, kind)
