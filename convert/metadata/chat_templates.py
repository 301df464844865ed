"""Read chat templates, and find the token with which a template ends an answer."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.storage.documents import MAX_BYTES, decode_text, read_object
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation
from olmo_hybrid.checkpoint.storage.opening import read_file
from olmo_hybrid.convert.hf.files import PROCESSOR_TEMPLATE
from olmo_hybrid.convert.metadata.source_tokenizer import NAMED_TEMPLATES, TEMPLATE, SourceTokenizer

_RENDER_SECONDS = 10
# Each message is one word that is easy to find in the rendered text.
_CONVERSATION = [
    {"role": "user", "content": "FIRSTQUESTION"},
    {"role": "assistant", "content": "FIRSTANSWER"},
    {"role": "user", "content": "NEXTQUESTION"},
    {"role": "assistant", "content": "NEXTANSWER"},
]


class TemplateRenderError(Exception):
    """A chat template cannot render a plain conversation."""


def read_template_file(location: Location) -> str:
    """Return the template that a user gave as --chat-template."""
    name = str(ParsedLocation(location))
    template = decode_text(read_file(location), name)
    if "messages" not in template:
        raise Refusal(
            "invalid_chat_template", f"{name} never uses `messages`.", "Pass a Jinja chat template."
        )
    return template


def read_templates(folder: Folder, in_config: Any) -> dict[str, str]:
    """Return a tokenizer's chat templates by name. As in transformers, files win over the config.

    Args:
        folder: The tokenizer's folder.
        in_config: The value of `chat_template` in its tokenizer_config.json.
    """
    files = {"default": TEMPLATE} if folder.has(TEMPLATE) else {}
    if isinstance(folder, LocalFolder):
        for path in sorted((folder.path / NAMED_TEMPLATES).glob("*.jinja")):
            files[path.stem] = f"{NAMED_TEMPLATES}/{path.name}"
    if files:
        return {
            name: decode_text(folder.read_whole(file, MAX_BYTES), f"{folder}/{file}")
            for name, file in files.items()
        }

    if not in_config:
        return {}
    if not isinstance(in_config, list):
        in_config = [{"name": "default", "template": in_config}]
    templates = {}
    for entry in in_config:
        match entry:
            # The name becomes a file name, so it must be a plain word.
            case {"name": str(name), "template": str(text)} if _is_plain_word(name):
                templates[name] = text
            case _:
                raise Refusal(
                    "invalid_chat_template",
                    f"The chat_template in {folder}/tokenizer_config.json is malformed.",
                    "Fix it.",
                )
    return templates


def _is_plain_word(name: str) -> bool:
    return name.replace("-", "_").isidentifier()


def read_processor_template(folder: Folder) -> str | None:
    """Return the chat template that a multimodal model's processor saved, if there is one."""
    if not folder.has(PROCESSOR_TEMPLATE):
        return None
    template = read_object(folder, PROCESSOR_TEMPLATE).get("chat_template")
    if not isinstance(template, str | None):
        raise Refusal(
            "invalid_chat_template",
            f"The chat_template in {folder}/{PROCESSOR_TEMPLATE} is not text.",
            "Fix it.",
        )
    return template or None


def end_of_turn_ids(tokenizer: SourceTokenizer) -> list[int]:
    """Return the ids of the added tokens that the chat template puts right after an answer.

    Generation must stop at these. Some templates end the last answer with another token than
    earlier answers, so there may be two.

    Raises:
        TemplateRenderError: If the template fails.
    """
    if "default" not in tokenizer.templates:
        return []
    text = _render(tokenizer.templates["default"], tokenizer.special_tokens)
    before_first_question = text.partition("FIRSTQUESTION")[0]
    between_turns = text.partition("FIRSTANSWER")[2].partition("NEXTQUESTION")[0]
    after_last_answer = text.partition("NEXTANSWER")[2]

    added_tokens = {
        token_id: token.content
        for token_id, token in tokenizer.backend.get_added_tokens_decoder().items()
        if token.content.strip()
    }
    ids = []
    middle_id = _leading_token_id(between_turns, added_tokens)
    if middle_id is not None:
        # A lone token between two turns may open the question rather than close the answer.
        is_alone = sum(between_turns.count(token) for token in added_tokens.values()) <= 1
        opens_question = is_alone and added_tokens[middle_id] in before_first_question
        if not opens_question:
            ids.append(middle_id)
    last_id = _leading_token_id(after_last_answer, added_tokens)
    if last_id is not None:
        ids.append(last_id)
    return ids


def _leading_token_id(text: str, tokens: dict[int, str]) -> int | None:
    """Return the id of the longest token that the text starts with, ignoring whitespace."""
    text = text.lstrip()
    matches = [token_id for token_id, token in tokens.items() if text.startswith(token.strip())]
    matches.sort(key=lambda token_id: len(tokens[token_id]))
    return matches[-1] if matches else None


def _render(template: str, special_tokens: dict[str, str]) -> str:
    """Render the test conversation, in a subprocess with limited time and memory."""
    variables = special_tokens | {"messages": _CONVERSATION, "add_generation_prompt": False}
    request = json.dumps({"template": template, "variables": variables})
    command = [sys.executable, "-P", str(Path(__file__).with_name("render_template.py"))]
    try:
        process = subprocess.run(
            command, input=request.encode(), capture_output=True, timeout=_RENDER_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise TemplateRenderError(f"it ran for over {_RENDER_SECONDS} s") from None
    if process.returncode:
        message = process.stderr.decode(errors="replace") or "it was killed"
        raise TemplateRenderError(shorten(message))
    return json.loads(process.stdout)
