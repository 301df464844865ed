"""Are the context length, the special ids and the generation defaults the source's?"""

from collections.abc import Iterator
from typing import Any

from transformers import GenerationConfig

from olmo_hybrid.checkpoint.errors import Refusal, UnavailableError, shorten
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.storage.documents import read_object
from olmo_hybrid.convert.hf.files import GENERATION
from olmo_hybrid.convert.hf.model import HfFolder
from olmo_hybrid.convert.metadata.provenance import EOS, ID_KEYS
from olmo_hybrid.convert.metadata.tokenizer import token_ids
from olmo_hybrid.parity.checks.generation_config import check_generation_config
from olmo_hybrid.parity.expected import Expected, Maker
from olmo_hybrid.parity.findings import Finding, Note, Outcome, Unchecked

_NO_EFFECT_ON_TEXT = """_commit_hash _from_model_config output_attentions output_hidden_states
transformers_version use_cache"""
_ONE_IS_OFF = "length_penalty num_beams num_return_sequences repetition_penalty temperature top_p"


def check_usage(export: HfFolder, expected: Expected) -> Iterator[Outcome]:
    # Ids that only the missing tokenizer could explain are one doubt, which its check raises.
    covered = export.has_tokenizer and not expected.is_whole
    return (o for o in _check_all(export, expected) if not (covered and isinstance(o, Unchecked)))


def _check_all(export: HfFolder, expected: Expected) -> Iterator[Outcome]:
    yield from _check_length(export, expected)
    yield from _check_ids(CONFIG, export.config, expected.usage.config_ids, expected)
    # transformers and vLLM fall back on config.json.
    file = GENERATION if export.folder.has(GENERATION) else CONFIG
    try:
        generation = read_object(export.folder, file) if file == GENERATION else export.config
    except UnavailableError:
        raise
    except Refusal as refusal:
        yield Finding("config", None, file, str(refusal).rstrip("."))
        return
    yield from _check_stops(file, token_ids(generation.get(EOS)), expected, export.has_tokenizer)
    if file == GENERATION:
        yield from _check_ids(file, generation, expected.usage.generation, expected)
    yield from _check_defaults(file, generation, expected)
    yield from check_generation_config(export, file)


def _check_length(export: HfFolder, expected: Expected) -> Iterator[Outcome]:
    key, wanted = "max_position_embeddings", expected.usage.length
    length = export.length
    if length == wanted:
        return
    message = f"{key} is {shorten(length, 40)}, but the source's is {wanted or 'unknown'}"
    if expected.maker is Maker.CONVERT and wanted:
        yield Finding("config", None, CONFIG, message)
    elif expected.maker is Maker.FORGETFUL_CONVERT:
        # That release wrote its option to both files, which the tokenizer check compares.
        yield Note(f"{message}.")
    else:
        yield Unchecked(f"{message}. If that is meant, pass it as --max-sequence-length.")


def _check_ids(
    file: str, stored: dict[str, Any], wanted: dict[str, Any], expected: Expected
) -> Iterator[Outcome]:
    for key in ID_KEYS:
        value, right = stored.get(key), wanted.get(key)
        if value == right or (key, file) == (EOS, GENERATION):
            continue
        message = f"{key} in {file} is {shorten(value, 40)}, but the source's is {right}"
        ids = token_ids(value)
        well_formed = ids == (value if isinstance(value, list) else [value])
        if expected.maker is Maker.CONVERT and expected.is_whole:
            yield Finding("config", None, file, message)
        elif value is None or (well_formed and set(ids) <= expected.usage.known_ids[key]):
            continue
        elif right is None or not expected.is_whole:
            yield Unchecked(f"{message}.")
        else:
            yield Finding("config", None, file, message)


def _check_stops(
    file: str, stops: list[int], expected: Expected, has_tokenizer: bool
) -> Iterator[Outcome]:
    wanted = token_ids(expected.usage.generation.get(EOS))
    missing, extra = set(wanted) - set(stops), set(stops) - set(wanted)
    message = f"generation stops at {stops}, but the source's stops at {wanted}"
    if (wanted and missing == set(wanted)) or (
        expected.is_whole
        and (
            (expected.maker is Maker.CONVERT and (missing or extra))
            or (expected.maker is Maker.OTHER and extra)
        )
    ):
        advice = " (if more are meant, pass them as --eos-token)" if extra else ""
        yield Finding("tokenizer" if has_tokenizer else "config", None, file, message + advice)
    elif extra:
        yield Unchecked(f"G{message[1:]}. If more are meant, pass them as --eos-token.")
    elif missing and has_tokenizer:
        yield Unchecked(f"G{message[1:]}. Add the others to {file}.")


def _check_defaults(file: str, stored: dict[str, Any], expected: Expected) -> Iterator[Outcome]:
    wanted = expected.usage.generation
    keys = GenerationConfig().to_dict().keys() - {*ID_KEYS, *_NO_EFFECT_ON_TEXT.split()}
    for key in sorted(keys):
        value, right = (_effective(key, settings.get(key)) for settings in (stored, wanted))
        if value != right:
            message = f"{key} in {file} is {shorten(value, 40)}, but the source's is {right}"
            if expected.maker is Maker.CONVERT or None not in (value, right):
                yield Finding("config", None, file, message)
            elif right is None:
                yield Unchecked(f"{file} sets {key}, of which the source says nothing.")
            else:
                yield Note(f"{message}.")


def _effective(key: str, value: Any) -> Any:
    return None if value is False or (value == 1 and key in _ONE_IS_OFF.split()) else value
