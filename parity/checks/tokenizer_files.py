"""Compare a tokenizer's files with the source's.

Other runtimes and older releases of transformers read files that `AutoTokenizer` ignores.
"""

import json
from typing import Any

from tokenizers import Tokenizer

from olmo_hybrid.checkpoint.errors import shorten
from olmo_hybrid.checkpoint.storage.documents import MAX_BYTES, decode_text, read_object
from olmo_hybrid.checkpoint.storage.folders import Folder
from olmo_hybrid.convert.metadata.source_tokenizer import FILE, SourceTokenizer, added_tokens
from olmo_hybrid.convert.metadata.tokenizer import read_tokenizer
from olmo_hybrid.convert.metadata.tokenizer_stages import STAGES, model_settings, stage_steps


def file_differences(folder: Folder, source: SourceTokenizer) -> list[str]:
    """Return each way in which a folder's tokenizer files contradict the source's tokenizer."""
    differences = []
    stored = read_tokenizer(folder) if folder.has(FILE) else None
    if stored and stored.data != source.data:
        differences += pipeline_differences(source.backend, stored.backend, source.named_tokens)
        if _padding_and_truncation(stored) != _padding_and_truncation(source):
            differences.append(f"{FILE} pads or truncates differently from the source's")

    config = _read_if_present(folder, "tokenizer_config.json")
    added_ids = source.encode("")
    for role, ids_at_that_end in (("bos", added_ids[:1]), ("eos", added_ids[-1:])):
        if config.get(f"add_{role}_token") and ids_at_that_end != [source.special_id(role)]:
            differences.append(
                f"add_{role}_token is set, but the source's tokenizer adds no such token"
            )

    if stored is None:
        templates = {}
    elif stored.template_is_processors:
        templates = source.templates
    else:
        templates = stored.templates
    for file in ("tokenizer_config.json", "chat_template.json"):
        template = _read_if_present(folder, file).get("chat_template")
        if isinstance(template, str) and template not in templates.values():
            differences.append(f"{file} holds another chat template than the one that is loaded")

    return differences + _legacy_file_differences(folder, source)


def _legacy_file_differences(folder: Folder, source: SourceTokenizer) -> list[str]:
    """Compare the files that tokenizers had before tokenizer.json."""
    differences = []
    for key, token in _read_if_present(folder, "special_tokens_map.json").items():
        text = token.get("content") if isinstance(token, dict) else token
        if source.special_tokens.get(key, text) != text:
            differences.append(
                f"special_tokens_map.json has another {shorten(key, 40)} than the source's"
            )

    for file in ("vocab.json", "added_tokens.json"):
        entries = _read_if_present(folder, file).items()
        if any(source.backend.token_to_id(token) != token_id for token, token_id in entries):
            differences.append(f"{file} is not the source's vocabulary")

    if folder.has("merges.txt"):
        lines = decode_text(folder.read_whole("merges.txt", MAX_BYTES), "merges.txt").split("\n")
        stored = [line for line in lines if line and not line.startswith("#version")]
        merges = json.loads(source.backend.to_str())["model"].get("merges", [])
        if stored != [" ".join(pair) for pair in merges]:
            differences.append("merges.txt is not the source's merges")
    return differences


def pipeline_differences(
    source: Tokenizer, candidate: Tokenizer, special_tokens: set[str]
) -> list[str]:
    """Compare two tokenizers stage by stage, ignoring whatever changes no id and no text.

    Args:
        source: The source's tokenizer.
        candidate: The tokenizer to compare with it.
        special_tokens: The tokens that transformers adds and marks as special while it loads.
    """
    differences = []
    for stage in STAGES:
        if stage_steps(source, stage) != stage_steps(candidate, stage):
            differences.append(f"the {stage.replace('_', '-')} is not the source's")

    # Comparing the serialized models first is much faster than parsing them.
    if source.model.__getstate__() != candidate.model.__getstate__():
        source_model = model_settings(source)
        candidate_model = model_settings(candidate)
        for key in sorted(source_model.keys() | candidate_model.keys()):
            if source_model.get(key) != candidate_model.get(key):
                differences.append(f"the tokenizer model's {key} setting is not the source's")

    token = _first_differing_added_token(source, candidate, special_tokens)
    if token is not None:
        differences.append(f"the added token {shorten(token, 40)!r} is not as the source has it")
    return differences


def _first_differing_added_token(
    source: Tokenizer, candidate: Tokenizer, special_tokens: set[str]
) -> str | None:
    source_tokens = added_tokens(source)
    candidate_tokens = added_tokens(candidate)
    for token_id in sorted(source_tokens.keys() | candidate_tokens.keys(), key=int):
        in_source = source_tokens.get(token_id)
        in_candidate = candidate_tokens.get(token_id)
        text = (in_source or candidate_tokens[token_id])["content"]
        if text in special_tokens:
            # Loading adds a special token that is missing, and sets its flag.
            if in_source is None or in_candidate is None:
                continue
            in_source = in_source | {"special": True}
            in_candidate = in_candidate | {"special": True}
        if in_source != in_candidate:
            return text
    return None


def _padding_and_truncation(tokenizer: SourceTokenizer) -> str:
    as_stored = Tokenizer.from_buffer(tokenizer.data)
    return str((as_stored.padding, as_stored.truncation))


def _read_if_present(folder: Folder, file: str) -> dict[str, Any]:
    return read_object(folder, file) if folder.has(file) else {}
