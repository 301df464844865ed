"""Check that the context length, the special ids and the generation defaults are the source's."""

import warnings
from typing import Any

import torch
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM

from olmo_hybrid.checkpoint.errors import Refusal, UnavailableError, shorten
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.storage.documents import read_object
from olmo_hybrid.convert.hf.files import GENERATION
from olmo_hybrid.convert.hf.model import HfFolder
from olmo_hybrid.convert.metadata.provenance import EOS, ID_KEYS
from olmo_hybrid.convert.metadata.tokenizer import token_ids
from olmo_hybrid.convert.settings.values import SIZE
from olmo_hybrid.parity.expected import Expected, Writer
from olmo_hybrid.parity.results import CheckResult, Finding

_KEYS_WITHOUT_EFFECT_ON_TEXT = {
    "_commit_hash",
    "_from_model_config",
    "output_attentions",
    "output_hidden_states",
    "transformers_version",
    "use_cache",
}
_KEYS_THAT_1_TURNS_OFF = {
    "length_penalty",
    "num_beams",
    "num_return_sequences",
    "repetition_penalty",
    "temperature",
    "top_p",
}
# For a port that gives its vocabulary size another name in the config.
_FALLBACK_VOCAB_SIZE = 1 << 20


def check_usage(export: HfFolder, expected: Expected) -> CheckResult:
    """Check the settings that decide how an export generates text.

    The report lists the findings under the config and tokenizer checks.

    Args:
        export: The export.
        expected: What its files should say.
    """
    result = CheckResult("usage")
    _check_length(export, expected, result)
    _check_ids(CONFIG, export.config, expected.settings.config_ids, expected, result)
    _check_generation(export, expected, result)
    if export.has_tokenizer and not expected.ids_are_known:
        # The source's tokenizer is missing. The tokenizer check says so once, for all of these.
        result.unchecked.clear()
    return result


def _check_generation(export: HfFolder, expected: Expected, result: CheckResult) -> None:
    if export.folder.has(GENERATION):
        file = GENERATION
        try:
            stored = read_object(export.folder, file)
        except UnavailableError:
            raise
        except Refusal as refusal:
            _fail(result, file, str(refusal).rstrip("."))
            return
    else:
        # transformers and vLLM fall back on config.json.
        file = CONFIG
        stored = export.config

    _check_stop_ids(file, token_ids(stored.get(EOS)), expected, export.has_tokenizer, result)
    if file == GENERATION:
        _check_ids(file, stored, expected.settings.generation, expected, result)
    _check_defaults(file, stored, expected, result)
    error = generation_error(export, file)
    if error is not None:
        _fail(result, file, f"transformers cannot generate with {file}: {error}")


def _check_length(export: HfFolder, expected: Expected, result: CheckResult) -> None:
    correct = expected.settings.length
    if export.length == correct:
        return
    message = (
        f"max_position_embeddings is {shorten(export.length, 40)}, "
        f"but the source's is {correct or 'unknown'}"
    )
    if expected.writer is Writer.CONVERT and correct:
        _fail(result, CONFIG, message)
    elif expected.writer is Writer.OLD_CONVERT:
        # That release wrote its option to two files, which the tokenizer check compares.
        result.notes.append(f"{message}.")
    else:
        result.unchecked.append(f"{message}. If that is meant, pass it as --max-sequence-length.")


def _check_ids(
    file: str,
    stored: dict[str, Any],
    correct: dict[str, Any],
    expected: Expected,
    result: CheckResult,
) -> None:
    """Check the BOS, EOS and pad ids in one file. `_check_stop_ids` covers generation's EOS."""
    for key in ID_KEYS:
        value = stored.get(key)
        correct_value = correct.get(key)
        if value == correct_value or (key == EOS and file == GENERATION):
            continue
        message = f"{key} in {file} is {shorten(value, 40)}, but the source's is {correct_value}"
        if expected.writer is Writer.CONVERT and expected.ids_are_known:
            _fail(result, file, message)
            continue

        # Another tool may leave an id out, or choose another that the source has for this role.
        ids = token_ids(value)
        is_well_formed = ids == (value if isinstance(value, list) else [value])
        if value is None or (is_well_formed and set(ids) <= expected.settings.known_ids[key]):
            continue
        if correct_value is None or not expected.ids_are_known:
            result.unchecked.append(f"{message}.")
        else:
            _fail(result, file, message)


def _check_stop_ids(
    file: str, stop_ids: list[int], expected: Expected, has_tokenizer: bool, result: CheckResult
) -> None:
    correct = token_ids(expected.settings.generation.get(EOS))
    missing = set(correct) - set(stop_ids)
    extra = set(stop_ids) - set(correct)

    if correct and missing == set(correct):
        is_wrong = True
    elif expected.ids_are_known and expected.writer is Writer.CONVERT:
        is_wrong = bool(missing or extra)
    elif expected.ids_are_known and expected.writer is Writer.OTHER:
        is_wrong = bool(extra)
    else:
        is_wrong = False

    difference = f"stops at {stop_ids}, but the source's stops at {correct}"
    if is_wrong:
        message = f"generation {difference}"
        if extra:
            message += " (if more are meant, pass them as --eos-token)"
        check = "tokenizer" if has_tokenizer else "config"
        result.findings.append(Finding(check, None, file, message))
    elif extra:
        result.unchecked.append(
            f"Generation {difference}. If more are meant, pass them as --eos-token."
        )
    elif missing and has_tokenizer:
        result.unchecked.append(f"Generation {difference}. Add the others to {file}.")


def _check_defaults(
    file: str, stored: dict[str, Any], expected: Expected, result: CheckResult
) -> None:
    """Check the generation defaults, such as the temperature."""
    keys = GenerationConfig().to_dict().keys() - {*ID_KEYS, *_KEYS_WITHOUT_EFFECT_ON_TEXT}
    for key in sorted(keys):
        value = _value_in_effect(stored, key)
        correct = _value_in_effect(expected.settings.generation, key)
        if value == correct:
            continue
        message = f"{key} in {file} is {shorten(value, 40)}, but the source's is {correct}"
        if expected.writer is Writer.CONVERT or (value is not None and correct is not None):
            _fail(result, file, message)
        elif correct is None:
            result.unchecked.append(f"{file} sets {key}, of which the source says nothing.")
        else:
            result.notes.append(f"{message}.")


def _value_in_effect(settings: dict[str, Any], key: str) -> Any:
    """Return a generation setting, or None if its value turns it off."""
    value = settings.get(key)
    if value is False or (value == 1 and key in _KEYS_THAT_1_TURNS_OFF):
        return None
    return value


def _fail(result: CheckResult, file: str, message: str) -> None:
    result.findings.append(Finding("config", None, file, message))


def generation_error(export: HfFolder, file: str) -> str | None:
    """Return the error that transformers raises with these generation settings, or None.

    This uses none of our own readers, since a mistake shared with the converter would cancel out.

    Args:
        export: The export.
        file: The file that transformers takes the generation settings from.
    """
    vocab_size: Any = export.config.get("vocab_size")
    if not SIZE.accepts(vocab_size):
        vocab_size = _FALLBACK_VOCAB_SIZE
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            settings = GenerationConfig.from_pretrained(
                export.folder.path, config_file_name=file, _from_model_config=file == CONFIG
            )
            _start_generating(settings, vocab_size)
    except MemoryError:
        raise
    except Exception as error:
        return shorten(error).rstrip(".")
    return None


def _start_generating(settings: GenerationConfig, vocab_size: int) -> None:
    """Call `generate` on a model without layers, and stop once the logits processors have run."""
    config: Any = LlamaConfig.from_dict(
        {
            "vocab_size": vocab_size,
            "hidden_size": 2,
            "num_attention_heads": 1,
            "num_hidden_layers": 0,
            "tie_word_embeddings": True,
        }
    )
    model: Any = LlamaForCausalLM(config)
    model.generation_config = settings

    def process_logits(_model: Any, input_ids: Any, logits_processor: Any, **_: Any) -> None:
        logits_processor(input_ids, torch.zeros(len(input_ids), vocab_size))

    # The settings that are overridden depend on the caller's prompt, tokenizer and machine.
    model.generate(
        torch.zeros(1, 2, dtype=torch.long),
        custom_generate=process_logits,
        max_new_tokens=settings.max_new_tokens or 1,
        stop_strings=None,
        token_healing=False,
        cache_implementation=None,
        use_cache=False,
    )
