"""Describe a tokenizer's pipeline so that two spellings of one behaviour compare equal.

The tokenizers library fills in defaults and updates old formats as it serialises each part.
"""

import json
from typing import Any

from tokenizers import Tokenizer

STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


def stage_steps(tokenizer: Tokenizer, stage: str) -> list[dict[str, Any]]:
    """Return the steps of one stage, without those that change no id and no text."""
    part = getattr(tokenizer, stage)
    return [] if part is None else _steps(stage, json.loads(part.__getstate__()))


def model_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the model's vocabulary, merges and options, without the options that are empty."""
    settings = json.loads(tokenizer.model.__getstate__())
    if not settings.get("dropout"):
        settings.pop("dropout", None)
    return {key: value for key, value in settings.items() if value not in (None, "")}


def _steps(stage: str, state: Any) -> list[dict[str, Any]]:
    if state["type"] == "Sequence":
        # The list's key differs from stage to stage.
        parts = next(value for value in state.values() if isinstance(value, list))
        return [step for part in parts for step in _steps(stage, part)]
    # After the model, ByteLevel's options only move offsets.
    if state["type"] == "ByteLevel" and stage != "pre_tokenizer":
        return [] if stage == "post_processor" else [{"type": "ByteLevel"}]
    # transformers puts in a template that adds nothing, where there is no post-processor.
    if state["type"] == "TemplateProcessing":
        single = [kind for piece in state["single"] for kind in piece]
        pair = [kind for piece in state["pair"] for kind in piece]
        if single == ["Sequence"] and pair == ["Sequence", "Sequence"]:
            return []
    return [{key: value for key, value in state.items() if key != "trim_offsets"}]
