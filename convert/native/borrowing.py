"""An experiment config for a step that has none, from the model that it was trained from."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor
from olmo_hybrid.checkpoint.native.classes import CLASS, CLASSES
from olmo_hybrid.checkpoint.storage.folders import Folder

from ..architecture import Architecture
from ..hf.model import text_model
from ..parts import Experts
from ..usage import origin as origins
from .fields import Section, section
from .writer import checked_native

_EMBEDDINGS, _HEAD = "embeddings.weight", "lm_head.w_out.weight"
_YARN_ARGUMENTS = {"factor": None, "beta_fast": 32, "beta_slow": 1, "old_context_len": 8192}
_ROWS_COMPARED = 64

Tensors = dict[str, StoredTensor]


class Lender(NamedTuple):
    config: dict[str, Any]
    folder: Folder | None
    """Where its other files are."""
    place: str = ""
    repo: str | None = None


def borrowed(
    lender: Lender, tensors: Tensors, run: dict[str, Any] | None
) -> tuple[dict[str, Any], list[str]]:
    """The experiment config, and notes. `run` holds open-instruct's arguments, if it trained."""
    if "model_type" in lender.config:
        experiment = _from_hugging_face(lender, tensors, is_open_instruct=run is not None)
    else:
        experiment = dict(lender.config)
    if run is None:
        return experiment, []
    notes = [
        "open-instruct does not save its tokenizer. If the run had another one or another chat "
        "template than the base model, pass --tokenizer or --chat-template."
    ]
    if run.get("max_seq_length"):
        experiment["training"] = {"max_seq_length": run["max_seq_length"]}
    if "model_type" not in lender.config and run.get("rope_scaling_factor"):
        raise Refusal(
            "The run added RoPE scaling to a native base model. Pass an export of that model, "
            "with this scaling in its config, as --config."
        )
    if (
        "model_type" in lender.config
        and "rope_scaling_factor" in run
        and _set_yarn(experiment["model"], run)
    ):
        notes.append(
            "The run's rope_scaling_factor gives another RoPE scaling than the base model's. "
            "The run's is used; --config BASE gives the base model's."
        )
    return experiment, notes


def _from_hugging_face(
    lender: Lender, tensors: Tensors, *, is_open_instruct: bool
) -> dict[str, Any]:
    config, family, _ = text_model(lender.config)
    try:
        meant, _ = family.as_meant(config, None)
    except Refusal:
        if not is_open_instruct:
            raise Refusal(
                f"{lender.place} does not say whether the model has RoPE. Pass a copy of its "
                'config with "rope_parameters": {"rope_theta": null} for none, or with the theta.'
            ) from None
        # open-instruct builds every hybrid without RoPE.
        meant, _ = family.as_meant(config, "none")
    base = family.read(meant)
    native, _ = checked_native(_as_stored(base, tensors))
    for mixer in _sections(native, "Attention"):
        mixer |= {"name": "fused_v2"} if any(".w_qkv." in name for name in tensors) else {}
    for experts in _sections(native, "MoE"):
        experts["name"] = _kind_of_experts(base, tensors)
    origin = origins.origin_of(lender.folder, config, family, base.vocab, lender.repo)
    return {"model": native, origins.KEY: origin.to_record()}


def _as_stored(arch: Architecture, tensors: Tensors) -> Architecture:
    """A trainer pads the vocabulary as it likes, and may give a tied model a head of its own."""
    table, head = tensors.get(_EMBEDDINGS), tensors.get(_HEAD)
    if table is None or len(table.shape) != 2:
        return arch
    tied, rows = arch.tied, min(_ROWS_COMPARED, table.shape[0])
    if tied and head and head.shape == table.shape:
        tied = np.array_equal(head.read(0, rows), table.read(0, rows))
    return replace(arch, vocab=table.shape[0], tied=tied)


def _kind_of_experts(arch: Architecture, tensors: Tensors) -> str:
    """The two kinds store a matrix transposed to each other."""
    if arch.parts(Experts)[0].width == arch.width:
        raise Refusal(
            "The experts are as wide as the model, so their shapes do not show which way round "
            "they are stored. Pass the experiment config as --config."
        )
    widths = {t.shape[-1] for name, t in tensors.items() if name.endswith("experts.mlp.w1")}
    return "dropless" if widths == {arch.width} else "default"


def _set_yarn(model: Any, run: dict[str, Any]) -> bool:
    """open-instruct starts from a model without YaRN, and adds its own to the full layers."""
    given = {key: run.get(f"rope_scaling_{key}", usual) for key, usual in _YARN_ARGUMENTS.items()}
    yarn = section("YaRNRoPEScaling", **given) if given["factor"] else None
    changed = False
    for mixer in _sections(model, "Attention"):
        rope = mixer.get("rope")
        if not isinstance(rope, dict):
            continue
        had = rope.get("scaling")
        wanted = None if "sliding_window" in mixer else yarn
        if wanted or any(_sections(had, "YaRNRoPEScaling")):
            changed |= had != wanted
            rope["scaling"] = wanted
    return changed


def _sections(value: Any, kind: str) -> Iterator[Section]:
    if isinstance(value, dict):
        if value.get(CLASS) == CLASSES[kind]:
            yield value
        else:
            for child in value.values():
                yield from _sections(child, kind)
