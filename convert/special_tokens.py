"""The ids that begin, pad and stop generation."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, brief
from olmo_hybrid.checkpoint.model_config import bad_field
from olmo_hybrid.checkpoint.source import Checkpoint

from .tokenizer import SourceTokenizer
from .values import whole

_RENDER_SECONDS = 10
_TURNS = {
    "FIRSTQUESTION": "user",
    "FIRSTANSWER": "assistant",
    "NEXTQUESTION": "user",
    "NEXTANSWER": "assistant",
}


def trained_value(checkpoint: Checkpoint, key: str, most: int) -> int | None:
    """A field of the tokenizer config that the model was trained with."""
    value, kind = checkpoint.tokenizer_setting(key), whole(most, least=0)
    if value is not None and not kind.accepts(value):
        raise bad_field(f"tokenizer.{key}", value, kind.wanted)
    return value


def special_ids(
    checkpoint: Checkpoint,
    vocab: int,
    tokenizer: SourceTokenizer | None,
    eos_tokens: Sequence[str | int],
) -> dict[str, Any]:
    """The `*_token_id` keys of a generation config. `eos_token_id` lists every id that stops."""
    bos, pad, eos = (
        trained_value(checkpoint, f"{role}_token_id", vocab - 1) for role in ("bos", "pad", "eos")
    )
    stops = [eos]
    if tokenizer:
        if tokenizer.size > vocab:
            raise Refusal(
                f"The tokenizer has {tokenizer.size:,} tokens but the model has only {vocab:,} "
                "embeddings. Pass the tokenizer that it was trained with as --tokenizer."
            )
        own_eos = tokenizer.special_id("eos")
        same_size = trained_value(checkpoint, "vocab_size", 1 << 24) == tokenizer.size
        is_special = eos in (None, own_eos, *tokenizer.backend.get_added_tokens_decoder())
        if not (same_size or is_special):
            raise Refusal(
                f"The model was trained to end text with id {eos}, which is not a special token of "
                "this tokenizer. Pass the tokenizer that it was trained with as --tokenizer."
            )
        bos = next((i for i in (bos, tokenizer.special_id("bos")) if i is not None), None)
        pad = next((i for i in (tokenizer.special_id("pad"), pad) if i is not None), None)
        stops = [own_eos, eos, *(i for i in tokenizer.stop_ids if i < vocab)]
        stops += _turn_ends(tokenizer, required=not eos_tokens)
    stops += [_named_id(token, tokenizer, vocab) for token in eos_tokens]
    ids = [i for i in dict.fromkeys(stops) if i is not None]
    return {
        "bos_token_id": bos,
        "pad_token_id": pad,
        "eos_token_id": ids[0] if len(ids) == 1 else ids or None,
    }


def _named_id(token: str | int, tokenizer: SourceTokenizer | None, vocab: int) -> int:
    if re.fullmatch(r"[0-9]{1,9}", str(token)):
        found = int(token) if int(token) < vocab else None
    else:
        found = tokenizer.backend.token_to_id(str(token)) if tokenizer else None
    if found is None:
        raise Refusal(
            f"--eos-token {brief(token)} is not in the vocabulary. Give one token's text, "
            "or its id."
        )
    return found


def _turn_ends(tokenizer: SourceTokenizer, *, required: bool) -> list[int]:
    """The added tokens that the chat template puts straight after an assistant's words."""
    if "default" not in tokenizer.templates:
        return []
    text, problem = _render(tokenizer.templates["default"], tokenizer.special)
    if problem and required:
        raise Refusal(
            f"The chat template cannot render a plain conversation ({brief(problem)}), so its stop "
            "token is unknown. Pass a working --chat-template, or name the token with --eos-token."
        )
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
    return (first_added(between) if closes_turn else []) + first_added(
        text.partition("NEXTANSWER")[2]
    )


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
