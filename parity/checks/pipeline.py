"""Compare two tokenizers stage by stage, leaving aside what changes no id and no text."""

import json
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer

from olmo_hybrid.checkpoint.errors import brief
from olmo_hybrid.convert.usage.tokenizer import added_tokens

_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


def pipeline_differences(wanted: Tokenizer, actual: Tokenizer, named: set[str]) -> Iterator[str]:
    """`named` are the special tokens, which transformers adds and flags as it loads."""
    for stage in _STAGES:
        ours, theirs = (_steps(stage, _state(getattr(t, stage))) for t in (wanted, actual))
        if ours != theirs:
            yield f"the {stage.replace('_', '-')} is not the source's"
    if wanted.model.__getstate__() != actual.model.__getstate__():
        models = _state(wanted.model), _state(actual.model)
        for key in sorted(models[0].keys() | models[1].keys()):
            if (models[0].get(key) or None) != (models[1].get(key) or None):
                yield f"the tokenizer model's {key} setting is not the source's"
    listed, loaded = added_tokens(wanted), added_tokens(actual)
    for token_id in sorted(listed.keys() | loaded.keys(), key=int):
        tokens = [side[token_id] for side in (listed, loaded) if token_id in side]
        if tokens[0]["content"] in named:
            tokens = [token | {"special": True} for token in (tokens[0], tokens[-1])]
        if len(tokens) == 1 or tokens[0] != tokens[1]:
            yield f"the added token {brief(tokens[0]['content'], 40)!r} is not as the source has it"
            break


def _state(part: Any) -> Any:
    return part and json.loads(part.__getstate__())


def _steps(stage: str, state: Any) -> list[dict[str, Any]]:
    if state is None:
        return []
    if state["type"] == "Sequence":
        (inner,) = (value for value in state.values() if isinstance(value, list))
        return [step for part in inner for step in _steps(stage, part)]
    # After the model, ByteLevel's options only move offsets.
    if state["type"] == "ByteLevel" and stage != "pre_tokenizer":
        return [] if stage == "post_processor" else [{"type": "ByteLevel"}]
    # transformers puts in a template that adds nothing, where there is no post-processor.
    if state["type"] == "TemplateProcessing":
        pieces = [[name for piece in state[kind] for name in piece] for kind in ("single", "pair")]
        if pieces == [["Sequence"], ["Sequence"] * 2]:
            return []
    return [{key: value for key, value in state.items() if key != "trim_offsets"}]
