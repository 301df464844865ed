"""How an export is to be used: its context length, special ids and generation defaults."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olmo_hybrid.checkpoint.errors import FatalError, Refusal, shorten
from olmo_hybrid.checkpoint.native.classes import bad_field
from olmo_hybrid.checkpoint.native.step import Checkpoint, nested_value
from olmo_hybrid.checkpoint.storage.documents import whole_floats_as_ints
from olmo_hybrid.convert.metadata.export_metadata import ExportMetadata
from olmo_hybrid.convert.metadata.generation import with_required_types
from olmo_hybrid.convert.metadata.provenance import BOS, EOS, ID_KEYS, PAD
from olmo_hybrid.convert.metadata.tokenizer import SourceTokenizer, token_ids
from olmo_hybrid.convert.settings.values import LENGTH, whole

_LENGTH_FIELDS = (
    ("train_module", "max_sequence_length"),
    ("dataset", "sequence_length"),
    ("dataset", "max_sequence_length"),
    ("training", "max_seq_length"),
)
_RENDER_SECONDS = 10
_TURNS = {
    "FIRSTQUESTION": "user",
    "FIRSTANSWER": "assistant",
    "NEXTQUESTION": "user",
    "NEXTANSWER": "assistant",
}


def trained_value(checkpoint: Checkpoint, key: str, most: int) -> int | None:
    """A field of the tokenizer config that the model was trained with."""
    value, kind = whole_floats_as_ints(checkpoint.tokenizer_setting(key)), whole(most, least=0)
    if value is not None and not kind.accepts(value):
        raise bad_field(f"tokenizer.{key}", value, kind.wanted)
    return value


def used_vocab(checkpoint: Checkpoint, vocab: int, tokenizer: SourceTokenizer | None) -> int | None:
    """How many embedding rows are tokens rather than padding, if that is known."""
    trained = trained_value(checkpoint, "vocab_size", vocab)
    return min(vocab, max(trained or 0, tokenizer.size if tokenizer else 0)) or None


@dataclass(frozen=True)
class GenerationSettings:
    length: int | None
    config_ids: dict[str, Any]
    generation: dict[str, Any]
    known_ids: dict[str, set[int]]
    """For each key, every id that the source gives that role somewhere."""
    template_problem: str
    """Why the chat template's stop token is unknown, if it is."""


def plan_generation_settings(
    checkpoint: Checkpoint, vocab: int, tokenizer: SourceTokenizer | None, told: ExportMetadata
) -> GenerationSettings:
    trained = {key: trained_value(checkpoint, key, vocab - 1) for key in ID_KEYS}
    own = {key: tokenizer.special_id(key[:3]) if tokenizer else None for key in ID_KEYS}
    turn_ends, problem = _turn_ends(tokenizer) if tokenizer else ([], "")
    # An imported model gets its own ids back, unless it has been given another tokenizer.
    origin = told.origin
    same_ids = origin is not None and told.tokenizer_digest is None
    if tokenizer:
        _check_fit(checkpoint, vocab, tokenizer, trained[EOS], is_imported=same_ids)
    config_was, generation_was = (
        {key: _within(ids.get(key), vocab) for key in ID_KEYS} if same_ids and ids else {}
        for ids in ((origin.token_ids, origin.generation) if origin else ({}, {}))
    )

    stops = _ids(
        own[EOS],
        trained[EOS],
        [i for i in (tokenizer.stop_ids if tokenizer else []) if i < vocab],
        generation_was.get(EOS),
        turn_ends,
        [_named_id(token, tokenizer, vocab) for token in told.eos_tokens],
    )
    # OLMo-core needs some pad id. transformers never trains that row, so it must not be EOS's.
    pads = _ids(own[PAD], None if trained[PAD] == trained[EOS] else trained[PAD])
    ids = {BOS: _first(_ids(trained[BOS], own[BOS])), PAD: _first(pads)}
    # Tools that read only config.json expect one end-of-text id.
    config = ids | config_was | {EOS: _first(stops)}
    if (earlier := _ids(config_was.get(EOS))) and set(earlier) <= set(stops):
        config[EOS] = config_was[EOS]
    generation = with_required_types(origin.generation if origin else {}) | ids | generation_was
    if set(stops) != set(_ids(generation_was.get(EOS))):
        generation[EOS] = stops[0] if len(stops) == 1 else stops
    elif not stops:
        generation[EOS] = None

    sources = (trained, own, config_was, generation_was, generation)
    return GenerationSettings(
        _length(checkpoint, told),
        config,
        {key: value for key, value in generation.items() if value is not None},
        {key: set(_ids(*(source.get(key) for source in sources))) for key in ID_KEYS},
        problem,
    )


def _ids(*values: Any) -> list[int]:
    return list(dict.fromkeys(i for value in values for i in token_ids(value)))


def _first(ids: list[int]) -> int | None:
    return ids[0] if ids else None


def _within(value: Any, vocab: int) -> Any:
    """Configs often keep a class's default ids, which a small vocabulary does not have."""
    kept = [i for i in token_ids(value) if i < vocab]
    return kept or None if isinstance(value, list) else _first(kept)


def trained_length(experiment: dict[str, Any]) -> int | None:
    """Return the sequence length in an experiment config, if it has one."""
    lengths = (nested_value(experiment, *path) for path in _LENGTH_FIELDS)
    trained = whole_floats_as_ints(next((length for length in lengths if length is not None), None))
    if trained is not None and not LENGTH.accepts(trained):
        raise Refusal(
            "invalid_config",
            f"The sequence length is {shorten(trained)}.",
            "Pass a positive --max-sequence-length.",
        )
    return trained


def _length(checkpoint: Checkpoint, told: ExportMetadata) -> int | None:
    if told.max_sequence_length:
        return told.max_sequence_length
    trained = trained_length(checkpoint.experiment)
    # Fine-tuning on short texts does not shorten what the model learned before.
    return max(trained or 0, told.origin.length if told.origin else 0) or None


def _check_fit(
    checkpoint: Checkpoint,
    vocab: int,
    tokenizer: SourceTokenizer,
    eos: int | None,
    *,
    is_imported: bool,
) -> None:
    # A text model may be published with its multimodal sibling's image tokens.
    added = tokenizer.backend.get_added_tokens_decoder() if is_imported else {}
    if any(token not in added for token in range(vocab, tokenizer.size)):
        raise Refusal(
            "tokenizer_mismatch",
            f"The tokenizer has {tokenizer.size:,} tokens but the model has only {vocab:,} embeddings.",
            "Pass the tokenizer that it was trained with as --tokenizer.",
        )
    same_size = trained_value(checkpoint, "vocab_size", 1 << 24) == tokenizer.size
    special = (None, tokenizer.special_id("eos"), *tokenizer.backend.get_added_tokens_decoder())
    if not (same_size or eos in special):
        raise Refusal(
            "tokenizer_mismatch",
            f"The model was trained to end text with id {eos}, which is not a special token of this tokenizer.",
            "Pass the tokenizer that it was trained with as --tokenizer.",
        )


def _named_id(token: str, tokenizer: SourceTokenizer | None, vocab: int) -> int:
    if re.fullmatch(r"[0-9]{1,9}", token):
        found = int(token) if int(token) < vocab else None
    else:
        found = tokenizer.backend.token_to_id(token) if tokenizer else None
    if found is None:
        raise FatalError(
            "invalid_option",
            f"--eos-token {shorten(token)} is not in the vocabulary.",
            "Give one token's text, or its id.",
        )
    return found


def _turn_ends(tokenizer: SourceTokenizer) -> tuple[list[int], str]:
    """The added tokens that the chat template puts after an answer, or why it cannot say."""
    if "default" not in tokenizer.templates:
        return [], ""
    text, problem = _render(tokenizer.templates["default"], tokenizer.special)
    added = {
        i: t.content
        for i, t in tokenizer.backend.get_added_tokens_decoder().items()
        if t.content.strip()
    }

    def first_added(stretch: str) -> list[int]:
        found = [i for i, token in added.items() if stretch.lstrip().startswith(token.strip())]
        return sorted(found, key=lambda i: len(added[i]))[-1:]

    between = text.partition("FIRSTANSWER")[2].partition("NEXTQUESTION")[0]
    # A lone token between two turns may be what opens the second.
    closes_turn = sum(between.count(token) for token in added.values()) > 1 or not any(
        added[i] in text.partition("FIRSTQUESTION")[0] for i in first_added(between)
    )
    last = first_added(text.partition("NEXTANSWER")[2])
    return (first_added(between) if closes_turn else []) + last, problem


def _render(template: str, special: dict[str, str]) -> tuple[str, str]:
    """The rendered conversation, or what went wrong."""
    messages = [{"role": role, "content": content} for content, role in _TURNS.items()]
    request = {
        "template": template,
        "variables": special | {"messages": messages, "add_generation_prompt": False},
    }
    command = [sys.executable, "-P", str(Path(__file__).with_name("render_template.py"))]
    try:
        done = subprocess.run(
            command,
            input=json.dumps(request).encode(),
            capture_output=True,
            timeout=_RENDER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return "", f"it ran for over {_RENDER_SECONDS} s"
    if done.returncode:
        return "", done.stderr.decode(errors="replace") or "it was killed"
    return json.loads(done.stdout), ""
