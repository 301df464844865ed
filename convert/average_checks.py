"""Check that the steps of an average are of one model."""

import json
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, join_names, shorten
from olmo_hybrid.convert.architecture import architecture_mismatches, summarize_mismatches
from olmo_hybrid.convert.metadata.provenance import ID_KEYS
from olmo_hybrid.convert.metadata.tokenizer import find_tokenizer
from olmo_hybrid.convert.source import NativeSource
from olmo_hybrid.convert.weights.mapping import WeightMapping

_NEXT_STEP = "Average steps of one model."


def export_mappings(step: NativeSource) -> list[WeightMapping]:
    """Return the mappings of a step's export, or refuse a model that does not convert."""
    return step.mappings(step.support.family(custom_code=True))


def require_same_model(first: NativeSource, second: NativeSource) -> None:
    """Refuse two steps with different architectures or tokenizers. No tensor index is loaded."""
    if first.checkpoint.model != second.checkpoint.model:
        _require_same_architecture(first, second)
    _require_same_tokenizer(first, second)


def _require_same_architecture(first: NativeSource, second: NativeSource) -> None:
    mismatches = architecture_mismatches(first.architecture, second.architecture, "the second")
    differences = summarize_mismatches(mismatches)
    for key in ("vocab_size", "tie_word_embeddings"):
        differences += _difference(
            key, getattr(first.architecture, key), getattr(second.architecture, key)
        )
    if differences:
        raise Refusal(
            "architecture_mismatch",
            f"{first.name} and {second.name} have different architectures: "
            f"{join_names(differences, 3)}.",
            _NEXT_STEP,
        )
    for ours, theirs in zip(export_mappings(first), export_mappings(second), strict=False):
        if ours != theirs:
            raise Refusal(
                "architecture_mismatch",
                f"{first.name} and {second.name} lay out {ours.source.name} differently.",
                _NEXT_STEP,
            )


def _require_same_tokenizer(first: NativeSource, second: NativeSource) -> None:
    keys = list(ID_KEYS)
    differences = []
    in_one_folder = _tokenizer_folder(first) == _tokenizer_folder(second)
    if not in_one_folder and first.tokenizer and second.tokenizer:
        differences = first.tokenizer.differences(second.tokenizer)
    else:
        # There are no two sets of files to compare, so only the configs can show a difference.
        keys += ["identifier", "vocab_size"]
    for key in keys:
        differences += _difference(
            key, first.checkpoint.tokenizer_setting(key), second.checkpoint.tokenizer_setting(key)
        )
    if differences:
        raise Refusal(
            "tokenizer_mismatch",
            f"{first.name} and {second.name} have different tokenizers: "
            f"{join_names(differences, 3)}.",
            _NEXT_STEP,
        )


def _tokenizer_folder(step: NativeSource) -> str | None:
    try:
        return str(find_tokenizer(step.checkpoint, step.lineage, ask_hub=False))
    except Refusal:
        return None


def _difference(key: str, first: Any, second: Any) -> list[str]:
    """Describe how a setting differs. One that only one step records is no difference."""
    if first is None or second is None or first == second:
        return []
    return [
        f"{key} is {shorten(json.dumps(first))}, but the second has {shorten(json.dumps(second))}"
    ]
