"""Does config.json describe the source to every reader: transformers, its cache, vLLM and mlx-lm?

The keys below were read in transformers 5.24, vLLM 0.32 and mlx-lm 0.32.
"""

import json
from collections.abc import Iterator
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.convert.architecture import (
    Architecture,
    architecture_mismatches,
    summarize_mismatches,
)
from olmo_hybrid.convert.families.keys import Config
from olmo_hybrid.convert.hf.config_keys import INERT, neutral_values
from olmo_hybrid.convert.hf.model import HfModel
from olmo_hybrid.parity.findings import Finding, Note, Outcome

_OTHER_DEFAULTS = {
    "linear_allow_neg_eigval": ("vLLM", False),
    "tie_word_embeddings": ("mlx-lm", True),
}
_OLDER_ROPE = ("rope_theta", "rope_scaling")
# Reading the config has judged these by what they mean.
_SPELLED_MANY_WAYS = (
    "hidden_act",
    "rope_parameters",
    *_OLDER_ROPE,
    "auto_map",
)


def check_config(export: HfModel, source: Architecture | None) -> Iterator[Outcome]:
    """Without `source`, the model that transformers builds is what other readers are held to."""
    try:
        built = export.family.read(export.config)
    except Refusal as refusal:
        yield _fault(str(refusal).partition(", but ")[0] + ", which the source cannot have")
        return
    faults = summarize_mismatches(architecture_mismatches(source or built, built, "the export"))
    if source and built.tie_word_embeddings and not source.tie_word_embeddings:
        faults.append("tie_word_embeddings is true, but the source has a head of its own")
    yield from map(_fault, faults)
    if not faults and not export.family.misfits(built):
        written = export.family.write(built)
        yield from _check_keys(export, written)
        yield from _check_rope(export, written)


def _check_keys(export: HfModel, written: Config) -> Iterator[Outcome]:
    config, inert = export.config, " ".join(INERT.values()).split()
    allowed = neutral_values(config, written, export.family)
    for key, value in config.items():
        if key in allowed and key not in (*inert, *_SPELLED_MANY_WAYS, *export.family.free_keys):
            right = allowed[key]
            if value is not None and value not in right:
                wanted = _shown(right[0]) if right and right[0] is not None else "absent"
                yield _fault(f"{key} is {_shown(value)}, but for the source it should be {wanted}")
    if not (export.wrapper or config.get("architectures")):
        yield _fault("architectures is missing, and vLLM chooses its model by that")
    for key, (runtime, assumed) in _OTHER_DEFAULTS.items():
        if not export.wrapper and config.get(key) is None and written.get(key, assumed) != assumed:
            yield _fault(f"{key} is missing, so {runtime} would take it for {_shown(assumed)}")


def _check_rope(export: HfModel, written: Config) -> Iterator[Outcome]:
    """Runtimes differ in which spelling they read, so each must be right by itself."""
    config, family = export.config, export.family
    theta = (written | (written["rope_parameters"] or {}))["rope_theta"]
    if config.get("rope_theta", theta) != theta:
        yield _fault(f"rope_theta is {_shown(config['rope_theta'])}, but should be {_shown(theta)}")
        return

    def differs(left_out: str, wanted: Config) -> bool:
        try:
            alone = family.read({key: value for key, value in config.items() if key != left_out})
            return any(architecture_mismatches(family.read(wanted), alone, ""))
        except Refusal:
            return True

    if config.get("rope_parameters") and differs("rope_scaling", written):
        yield _fault("rope_parameters alone gives another RoPE than the source's")
    older = {key: value for key, value in written.items() if key != "rope_parameters"}
    if "rope_theta" in written and not family.bundle and differs("rope_parameters", older):
        if any(config.get(key) for key in _OLDER_ROPE):
            yield _fault("rope_theta and rope_scaling give another RoPE than the source's")
        else:
            yield Note(
                "As save_pretrained leaves it, the config has no top-level rope_theta or "
                "rope_scaling. mlx-lm reads only those for most families."
            )
    for parameters in _rope_objects([config.get("rope_parameters"), config.get("rope_scaling")]):
        kind = parameters.get("rope_type", parameters.get("type"))
        if parameters.get("type", kind) != kind:
            yield _fault(f"RoPE's type is {_shown(parameters['type'])}, but its rope_type is not")
        fraction = written.get("partial_rotary_factor", 1)
        if parameters.get("partial_rotary_factor", fraction) != fraction:
            yield _fault(f"RoPE's partial_rotary_factor should be {fraction}")


def _rope_objects(values: Any) -> Iterator[Config]:
    for value in values:
        if isinstance(value, dict):
            yield value
            yield from _rope_objects(value.values())


def _fault(message: str) -> Finding:
    return Finding("config", None, CONFIG, message)


def _shown(value: Any) -> str:
    return shorten(json.dumps(value), 80)
