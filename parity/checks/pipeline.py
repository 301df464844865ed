"""Compare two tokenizers stage by stage, leaving aside what changes no id and no text."""

from collections.abc import Iterator

from tokenizers import Tokenizer

from olmo_hybrid.checkpoint.errors import shorten
from olmo_hybrid.convert.metadata.tokenizer import added_tokens
from olmo_hybrid.convert.metadata.tokenizer_stages import STAGES, model_settings, stage_steps


def pipeline_differences(wanted: Tokenizer, actual: Tokenizer, named: set[str]) -> Iterator[str]:
    """`named` are the special tokens, which transformers adds and flags as it loads."""
    for stage in STAGES:
        if stage_steps(wanted, stage) != stage_steps(actual, stage):
            yield f"the {stage.replace('_', '-')} is not the source's"
    if wanted.model.__getstate__() != actual.model.__getstate__():
        models = model_settings(wanted), model_settings(actual)
        for key in sorted(models[0].keys() | models[1].keys()):
            if models[0].get(key) != models[1].get(key):
                yield f"the tokenizer model's {key} setting is not the source's"
    listed, loaded = added_tokens(wanted), added_tokens(actual)
    for token_id in sorted(listed.keys() | loaded.keys(), key=int):
        tokens = [side[token_id] for side in (listed, loaded) if token_id in side]
        if tokens[0]["content"] in named:
            tokens = [token | {"special": True} for token in (tokens[0], tokens[-1])]
        if len(tokens) == 1 or tokens[0] != tokens[1]:
            yield f"the added token {shorten(tokens[0]['content'], 40)!r} is not as the source has it"
            break
