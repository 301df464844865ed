"""Check that config.json describes the source to transformers, its cache, vLLM and mlx-lm.

The keys below were read in transformers 5.24, vLLM 0.32 and mlx-lm 0.32.
"""

import json
from collections.abc import Iterable
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.convert.architecture import (
    Architecture,
    architecture_mismatches,
    summarize_mismatches,
)
from olmo_hybrid.convert.families.family import missing_parts
from olmo_hybrid.convert.families.hf_config import Config
from olmo_hybrid.convert.hf.config_keys import INERT_KEYS, neutral_values
from olmo_hybrid.convert.hf.model import HfModel
from olmo_hybrid.parity.results import CheckResult

# Keys for which another runtime has a default of its own: the runtime, and that default.
_OTHER_DEFAULTS = {
    "linear_allow_neg_eigval": ("vLLM", False),
    "tie_word_embeddings": ("mlx-lm", True),
}
_OLDER_ROPE_KEYS = ("rope_theta", "rope_scaling")
# These have several correct spellings, so they are compared by meaning and not by value.
_COMPARED_BY_MEANING = ("hidden_act", "rope_parameters", *_OLDER_ROPE_KEYS, "auto_map")


def check_config(export: HfModel, source: Architecture | None) -> CheckResult:
    """Check an export's config.json.

    Args:
        export: The export.
        source: The source's architecture. If it is None, the check is only that every runtime
            builds the model that transformers builds.
    """
    result = CheckResult("config")
    try:
        built = export.family.read(export.config)
    except Refusal as refusal:
        result.fail(CONFIG, f"the source cannot have this config. {refusal.cause.rstrip('.')}")
        return result

    mismatches = architecture_mismatches(source or built, built, "the export")
    for message in summarize_mismatches(mismatches):
        result.fail(CONFIG, message)
    if source and built.tie_word_embeddings and not source.tie_word_embeddings:
        result.fail(CONFIG, "tie_word_embeddings is true, but the source has a head of its own")
    if result.findings or missing_parts(export.family, built):
        return result

    expected = export.family.write(built)
    _check_values(export, expected, result)
    if not export.wrapper:
        _check_missing_keys(export.config, expected, result)
    _check_rope(export, expected, result)
    return result


def _check_values(export: HfModel, expected: Config, result: CheckResult) -> None:
    """Check that each key has the value that convert writes, or one with the same effect."""
    skipped = {*INERT_KEYS, *_COMPARED_BY_MEANING, *export.family.free_keys}
    allowed_values = neutral_values(export.config, expected, export.family)
    for key, value in export.config.items():
        if key in skipped or key not in allowed_values:
            continue
        allowed = allowed_values[key]
        if value is None or value in allowed:
            continue
        correct = _as_json(allowed[0]) if allowed and allowed[0] is not None else "absent"
        result.fail(
            CONFIG, f"{key} is {_as_json(value)}, but for the source it should be {correct}"
        )


def _check_missing_keys(config: Config, expected: Config, result: CheckResult) -> None:
    """Check for keys that transformers can do without, but other runtimes cannot."""
    if not config.get("architectures"):
        result.fail(CONFIG, "architectures is missing, and vLLM chooses its model by that")
    for key, (runtime, default) in _OTHER_DEFAULTS.items():
        if config.get(key) is None and expected.get(key, default) != default:
            result.fail(CONFIG, f"{key} is missing, so {runtime} would assume {_as_json(default)}")


def _check_rope(export: HfModel, expected: Config, result: CheckResult) -> None:
    """Check each spelling of RoPE by itself, since runtimes differ in which one they read."""
    config = export.config
    theta = (expected | (expected.get("rope_parameters") or {})).get("rope_theta")
    if config.get("rope_theta", theta) != theta:
        stored = _as_json(config["rope_theta"])
        result.fail(CONFIG, f"rope_theta is {stored}, but should be {_as_json(theta)}")
        return

    if config.get("rope_parameters") and _differs_without(export, "rope_scaling", expected):
        result.fail(CONFIG, "rope_parameters alone gives another RoPE than the source's")

    uses_older_keys = "rope_theta" in expected and not export.family.bundle
    older_spelling = _without(expected, "rope_parameters")
    if uses_older_keys and _differs_without(export, "rope_parameters", older_spelling):
        if any(config.get(key) for key in _OLDER_ROPE_KEYS):
            result.fail(CONFIG, "rope_theta and rope_scaling give another RoPE than the source's")
        else:
            result.notes.append(
                "As save_pretrained leaves it, the config has no top-level rope_theta or "
                "rope_scaling. mlx-lm reads only those for most families."
            )

    rotary_factor = expected.get("partial_rotary_factor", 1)
    for parameters in _nested_dicts([config.get("rope_parameters"), config.get("rope_scaling")]):
        rope_type = parameters.get("rope_type", parameters.get("type"))
        if parameters.get("type", rope_type) != rope_type:
            stored = _as_json(parameters["type"])
            result.fail(CONFIG, f"RoPE's type is {stored}, but its rope_type is not")
        if parameters.get("partial_rotary_factor", rotary_factor) != rotary_factor:
            result.fail(CONFIG, f"RoPE's partial_rotary_factor should be {rotary_factor}")


def _differs_without(export: HfModel, key: str, expected: Config) -> bool:
    """Return whether a runtime that ignores `key` builds another model than `expected` gives."""
    try:
        built = export.family.read(_without(export.config, key))
        return any(architecture_mismatches(export.family.read(expected), built, ""))
    except Refusal:
        return True


def _without(config: Config, left_out: str) -> Config:
    return {key: value for key, value in config.items() if key != left_out}


def _nested_dicts(values: Iterable[Any]) -> list[Config]:
    """Return the dicts among `values`, and all the dicts within them."""
    found = []
    for value in values:
        if isinstance(value, dict):
            found.append(value)
            found += _nested_dicts(value.values())
    return found


def _as_json(value: Any) -> str:
    return shorten(json.dumps(value), 80)
