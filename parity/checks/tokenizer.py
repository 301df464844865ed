"""Check that the tokenizer is the source's, as `AutoTokenizer` loads it and in all of its files."""

from typing import Any

from transformers import AutoConfig, AutoTokenizer

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.convert.hf.model import HfFolder
from olmo_hybrid.convert.metadata.chat_templates import read_processor_template
from olmo_hybrid.convert.metadata.source_tokenizer import (
    DEFAULT_SETTINGS,
    FILE,
    SourceTokenizer,
    added_tokens,
)
from olmo_hybrid.convert.metadata.tokenizer import read_tokenizer
from olmo_hybrid.parity.checks.tokenizer_files import file_differences, pipeline_differences
from olmo_hybrid.parity.expected import Expected, Writer
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_model
from olmo_hybrid.parity.results import CheckResult, Diagnosis

# Text on which pre-tokenizers differ: digits, contractions, white space, code and other scripts.
_TEST_TEXTS = (
    "The quick brown fox doesn't jump; IT'S 1234567890 or 3.14159, in 2024.",
    "def f(x):\n    return {'a': x**2}  # note\r\n\r\n\tdone.\n\n\n   ",
    " naïve café, Ελληνικά, русский, 中文, 日本語, العربية, 🙂👍🏽",
    '(https://example.com/a_b?c=1) -the .end "quoted" 10th 0x1F 1,000,000',
)
_NUM_SAMPLED_TOKENS = 2000
_MAX_ADDED_TOKENS_TESTED = 64
_DEFAULTS = DEFAULT_SETTINGS | {"model_input_names": ["input_ids", "attention_mask"]}
_USUAL_FIX = (
    "Convert again. If the export differs on purpose, say how with --tokenizer or --chat-template."
)


def check_tokenizer(export: HfFolder, expected: Expected, *, trusted: bool = False) -> CheckResult:
    """Compare an export's tokenizer with the source's.

    A difference fails the check if the source or convert's own record contradicts it. If they are
    silent about it, it is reported as unchecked.

    Args:
        export: The export.
        expected: What its files should say.
        trusted: Whether the export's own config class may run, as it does for a port's users.
    """
    source = expected.tokenizer
    if source is None or not export.has_tokenizer:
        return _report_missing_tokenizer(export, expected)

    result = CheckResult("tokenizer")
    try:
        with errors_blame_model("AutoTokenizer cannot load it"):
            config = None
            if trusted:
                config = AutoConfig.from_pretrained(
                    export.folder.path, trust_remote_code=True, local_files_only=True
                )
            loaded = AutoTokenizer.from_pretrained(
                export.folder.path, config=config, trust_remote_code=False, local_files_only=True
            )
            faults = _loaded_differences(loaded, source)
            additions = _additions(loaded, source, export, expected)
        with errors_blame_model("its files cannot be read"):
            faults_in_files = file_differences(export.folder, source)
            template = loaded.chat_template
            # A published model may leave its template to the processor, but an export may not.
            is_published = expected.is_import or source.template_is_processors
            if not template and is_published and expected.writer is Writer.OTHER:
                template = read_processor_template(export.folder)
    except ModelRunError as failure:
        result.fail("tokenizer", str(failure))
        return result

    fix = _USUAL_FIX
    class_name = type(loaded).__name__
    if faults and class_name != "TokenizersBackend" and _has_same_files(export, source):
        faults[0] += f", because {class_name} rebuilds the pipeline in {FILE}"
        fix = "Set tokenizer_class to PreTrainedTokenizerFast in tokenizer_config.json."
        if expected.is_import and expected.writer is Writer.OTHER:
            # This is the model that was imported. It disagrees with itself, not with the import.
            message = f"{faults[0]}. The import follows {FILE}."
            if all(loaded(text)["input_ids"] == source.encode(text) for text in _TEST_TEXTS):
                result.notes.append(message)
            else:
                result.unchecked.append(message)
            faults = []

    is_ours = expected.writer is Writer.CONVERT
    for difference in _template_differences(template, source.templates):
        if is_ours or (expected.writer is Writer.OTHER and source.templates):
            faults.append(difference)
        else:
            advice = "If that is meant, pass --chat-template."
            result.unchecked.append(f"{_as_sentence(difference)} {advice}")
    for addition in additions:
        if is_ours:
            faults.append(addition)
        else:
            result.unchecked.append(_as_sentence(addition))
    if export.folder.has("tokenizer.model"):
        result.unchecked.append(
            f"tokenizer.model cannot be checked. Remove it: {FILE} is used instead."
        )

    distinct_faults = list(dict.fromkeys(faults + faults_in_files))
    for fault in distinct_faults:
        result.fail("tokenizer", fault)
    if distinct_faults:
        result.diagnoses.append(Diagnosis(None, "tokenizer", "; ".join(distinct_faults), fix))
    return result


def _report_missing_tokenizer(export: HfFolder, expected: Expected) -> CheckResult:
    """Return the result for when the export or the source has no tokenizer."""
    result = CheckResult("tokenizer", ran=False)
    if not export.has_tokenizer:
        if expected.writer is Writer.CONVERT and not expected.metadata.no_tokenizer:
            result.fail("tokenizer", "the tokenizer that convert wrote is gone")
        else:
            result.notes.append("The export has no tokenizer to check.")
    elif expected.metadata.tokenizer_digest:
        result.fail(
            "tokenizer",
            "the tokenizer's files have changed since convert wrote them, and the one that it "
            "was given cannot be found (name it with --tokenizer)",
        )
    else:
        result.unchecked.append(
            "The source's tokenizer could not be found. Pass --tokenizer to check the export's."
        )
    return result


def _has_same_files(export: HfFolder, source: SourceTokenizer) -> bool:
    try:
        return read_tokenizer(export.folder).digest == source.digest
    except Refusal:
        return False


def _loaded_differences(loaded: Any, source: SourceTokenizer) -> list[str]:
    """Return the ways in which the tokenizer that transformers loaded contradicts the source."""
    differences = []
    vocabulary = source.backend.get_vocab()
    unshared = vocabulary.items() ^ loaded.get_vocab().items()
    if unshared:
        first_token, _ = min(unshared)
        differences.append(f"the vocabulary differs from the source's, first at {first_token!r}")

    # Text made from the vocabulary itself exercises merges that fixed text may miss.
    stride = max(1, len(vocabulary) // _NUM_SAMPLED_TOKENS)
    vocabulary_text = source.backend.decode(sorted(vocabulary.values())[::stride])
    added = list(added_tokens(source.backend).values())[:_MAX_ADDED_TOKENS_TESTED]
    added_text = " a".join(token["content"] for token in added)
    for text in (*_TEST_TEXTS, added_text, vocabulary_text):
        if loaded(text)["input_ids"] != source.encode(text):
            quoted = repr(shorten(text, 40))
            differences.append(f"AutoTokenizer gives other ids than the source's for {quoted}")
            break

    for key, token in source.special_tokens.items():
        token_id = getattr(loaded, f"{key}_id", None)
        correct_id = source.backend.token_to_id(token)
        if token_id != correct_id:
            differences.append(f"the {key.replace('_', ' ')}'s id is {token_id}, not {correct_id}")

    differences += pipeline_differences(
        source.backend, loaded.backend_tokenizer, source.named_tokens
    )
    for key, default in _DEFAULTS.items():
        value = getattr(loaded, key)
        correct = source.settings.get(key, default)
        if value != correct:
            differences.append(f"the tokenizer's {key} is {shorten(value, 60)}, not {correct}")
    return differences


def _additions(
    loaded: Any, source: SourceTokenizer, export: HfFolder, expected: Expected
) -> list[str]:
    """Return what the loaded tokenizer has that the source says nothing about."""
    additions = []
    for key in loaded.special_tokens_map.keys() - source.special_tokens.keys():
        additions.append(f"the tokenizer has a {key}, and the source's has none")

    added = added_tokens(source.backend).values()
    marked_special = {token["content"] for token in added if token["special"]}
    extra = set(loaded.all_special_tokens) - source.named_tokens - marked_special
    if extra:
        additions.append(f"the tokenizer treats {shorten(min(extra), 40)!r} as a special token")

    context = export.config.get("max_position_embeddings")
    limit = loaded.model_max_length
    is_enough = expected.writer is Writer.OTHER and type(context) is int and limit >= context
    if not is_enough and limit not in (context, expected.settings.length):
        additions.append(
            f"the tokenizer's model_max_length is {limit}, but the model's context is {context}"
        )
    return additions


def _template_differences(loaded: Any, correct: dict[str, str]) -> list[str]:
    """Compare chat templates. transformers gives a dict of them by name, one string, or None."""
    if isinstance(loaded, dict):
        templates = loaded
    elif loaded:
        templates = {"default": loaded}
    else:
        templates = {}
    differences = []
    for name in sorted(templates.keys() | correct.keys()):
        if templates.get(name) != correct.get(name):
            problem = "is not the source's" if name in templates else "is missing"
            differences.append(f"the {shorten(name, 40)} chat template {problem}")
    return differences


def _as_sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."
