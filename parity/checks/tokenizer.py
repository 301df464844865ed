"""Is the tokenizer the source's, both as `AutoTokenizer` loads it and in each of its files?"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.storage.documents import MAX_BYTES, decode_text, read_object
from olmo_hybrid.checkpoint.storage.folders import Folder
from olmo_hybrid.convert.hf.model import HfFolder
from olmo_hybrid.convert.metadata.tokenizer import (
    DEFAULT_SETTINGS,
    FILE,
    SourceTokenizer,
    added_tokens,
    processor_template,
    read_tokenizer,
)
from olmo_hybrid.parity.checks.pipeline import pipeline_differences
from olmo_hybrid.parity.expected import Expected, Maker
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_model
from olmo_hybrid.parity.findings import Diagnosis, Finding, Note, Outcome, Ran, Unchecked

# Where pre-tokenizers part ways: digits, contractions, white space, code and other scripts.
_PROBES = (
    "The quick brown fox doesn't jump; IT'S 1234567890 or 3.14159, in 2024.",
    "def f(x):\n    return {'a': x**2}  # note\r\n\r\n\tdone.\n\n\n   ",
    " naïve café, Ελληνικά, русский, 中文, 日本語, العربية, 🙂👍🏽",
    '(https://example.com/a_b?c=1) -the .end "quoted" 10th 0x1F 1,000,000',
)
_SETTINGS = DEFAULT_SETTINGS | {"model_input_names": ["input_ids", "attention_mask"]}
_FIX = (
    "Convert again. If the export differs on purpose, say how with --tokenizer or --chat-template."
)


def check_tokenizer(export: HfFolder, expected: Expected) -> Iterator[Outcome]:
    source, fix, doubts = expected.tokenizer, _FIX, []
    if source is None or not export.has_tokenizer:
        yield from _one_is_missing(export, expected)
        return
    yield Ran("tokenizer")
    try:
        with errors_blame_model("AutoTokenizer cannot load it"):
            loaded = AutoTokenizer.from_pretrained(
                export.folder.path, trust_remote_code=False, local_files_only=True
            )
            faults = list(_loaded_faults(loaded, source))
            additions = list(_additions(loaded, source, export, expected))
        with errors_blame_model("its files cannot be read"):
            in_files = list(_file_faults(export.folder, source))
            template = loaded.chat_template
            # A published model may leave its template to the processor, but an export may not.
            is_published = expected.is_import or source.template_is_processors
            if not template and is_published and expected.maker is Maker.OTHER:
                template = processor_template(export.folder)
    except ModelRunError as failure:
        yield Finding("tokenizer", None, "tokenizer", str(failure))
        return

    if faults and type(loaded).__name__ != "TokenizersBackend" and _has_files_of(export, source):
        faults[0] += f", because {type(loaded).__name__} rebuilds the pipeline in {FILE}"
        fix = "Set tokenizer_class to PreTrainedTokenizerFast in tokenizer_config.json."
        # The model that an import was made from disagrees with itself, not with the import.
        if expected.is_import and expected.maker is Maker.OTHER:
            same_ids = all(loaded(text)["input_ids"] == source.encode(text) for text in _PROBES)
            yield (Note if same_ids else Unchecked)(f"{faults[0]}. The import follows {FILE}.")
            faults = []
    templates = list(_template_faults(template, source.templates))
    # Only a difference that the source or `convert` speaks against is a fault.
    if expected.maker is Maker.CONVERT or (expected.maker is Maker.OTHER and source.templates):
        faults += templates
    else:
        doubts += [f"T{text[1:]}. If that is meant, pass --chat-template." for text in templates]
    if expected.maker is Maker.CONVERT:
        faults += additions
    else:
        doubts += [f"T{text[1:]}." for text in additions]
    if export.folder.has("tokenizer.model"):
        doubts.append(f"tokenizer.model cannot be checked. Remove it: {FILE} serves instead.")

    faults = list(dict.fromkeys(faults + in_files))
    yield from (Finding("tokenizer", None, "tokenizer", fault) for fault in faults)
    yield from map(Unchecked, doubts)
    if faults:
        yield Diagnosis(None, "tokenizer", "; ".join(faults), fix)


def _one_is_missing(export: HfFolder, expected: Expected) -> Iterator[Outcome]:
    if not export.has_tokenizer:
        if expected.maker is Maker.CONVERT and not expected.told.no_tokenizer:
            yield Finding(
                "tokenizer", None, "tokenizer", "the tokenizer that convert wrote is gone"
            )
        else:
            yield Note("The export has no tokenizer to check.")
    elif expected.told.tokenizer_digest:
        message = (
            "the tokenizer's files have changed since convert wrote them, and the one that it "
            "was given is out of reach (name it with --tokenizer)"
        )
        yield Finding("tokenizer", None, "tokenizer", message)
    else:
        yield Unchecked(
            "The source's tokenizer could not be found. Pass --tokenizer to check the export's."
        )


def _has_files_of(export: HfFolder, source: SourceTokenizer) -> bool:
    with suppress(Refusal):
        return read_tokenizer(export.folder).digest == source.digest
    return False


def _loaded_faults(loaded: Any, source: SourceTokenizer) -> Iterator[str]:
    vocabulary = source.backend.get_vocab()
    if odd := sorted(vocabulary.items() ^ loaded.get_vocab().items()):
        yield f"the vocabulary differs from the source's, first at {odd[0][0]!r}"
    added = added_tokens(source.backend)
    # Words of the tokenizer's own exercise its merges, which fixed text may miss.
    own_words = source.backend.decode(
        sorted(vocabulary.values())[:: max(1, len(vocabulary) // 2000)]
    )
    specials = " a".join(token["content"] for token in list(added.values())[:64])
    for text in (*_PROBES, specials, own_words):
        if loaded(text)["input_ids"] != source.encode(text):
            yield f"AutoTokenizer gives other ids than the source's for {shorten(text, 40)!r}"
            break
    for key, token in source.special.items():
        actual, wanted = getattr(loaded, f"{key}_id", None), source.backend.token_to_id(token)
        if actual != wanted:
            yield f"the {key.replace('_', ' ')}'s id is {actual}, not {wanted}"
    yield from pipeline_differences(source.backend, loaded.backend_tokenizer, source.named_tokens)
    for key, usual in _SETTINGS.items():
        if (value := getattr(loaded, key)) != (wanted := source.settings.get(key, usual)):
            yield f"the tokenizer's {key} is {shorten(value, 60)}, not {wanted}"


def _additions(
    loaded: Any, source: SourceTokenizer, export: HfFolder, expected: Expected
) -> Iterator[str]:
    """Differences on which the source is silent."""
    for key in loaded.special_tokens_map.keys() - source.special.keys():
        yield f"the tokenizer has a {key}, and the source's has none"
    flagged = {t["content"] for t in added_tokens(source.backend).values() if t["special"]}
    if extra := set(loaded.all_special_tokens) - source.named_tokens - flagged:
        yield f"the tokenizer takes {shorten(min(extra), 40)!r} for a special token"
    length, limit = export.config.get("max_position_embeddings"), loaded.model_max_length
    is_enough = expected.maker is Maker.OTHER and type(length) is int and limit >= length
    if not (is_enough or limit in (length, expected.usage.length)):
        yield f"the tokenizer's model_max_length is {limit}, but the model's context is {length}"


def _template_faults(loaded: Any, wanted: dict[str, str]) -> Iterator[str]:
    templates = loaded if isinstance(loaded, dict) else {"default": loaded} if loaded else {}
    for name in sorted(templates.keys() | wanted.keys()):
        if templates.get(name) != wanted.get(name):
            state = "is not the source's" if name in templates else "is missing"
            yield f"the {shorten(name, 40)} chat template {state}"


def _file_faults(folder: Folder, source: SourceTokenizer) -> Iterator[str]:
    """Other runtimes and older releases read files that `AutoTokenizer` passes over."""

    def document(file: str) -> dict[str, Any]:
        return read_object(folder, file) if folder.has(file) else {}

    own = read_tokenizer(folder) if folder.has(FILE) else None
    if own and own.data != source.data:
        files = Tokenizer.from_buffer(source.data), Tokenizer.from_buffer(own.data)
        yield from pipeline_differences(source.backend, own.backend, source.named_tokens)
        if len({str((file.padding, file.truncation)) for file in files}) > 1:
            yield f"{FILE} pads or truncates otherwise than the source's"
    config = document("tokenizer_config.json")
    around = source.encode("")
    for role, place in (("bos", around[:1]), ("eos", around[-1:])):
        if config.get(f"add_{role}_token") and place != [source.special_id(role)]:
            yield f"add_{role}_token is set, but the source's tokenizer adds no such token"
    jinja = own.templates if own else {}
    if own and own.template_is_processors:
        jinja = source.templates
    for file in ("tokenizer_config.json", "chat_template.json"):
        text = document(file).get("chat_template")
        if isinstance(text, str) and text not in jinja.values():
            yield f"{file} holds another chat template than the one that is loaded"
    for key, token in document("special_tokens_map.json").items():
        text = token.get("content") if isinstance(token, dict) else token
        if source.special.get(key, text) != text:
            yield f"special_tokens_map.json has another {shorten(key, 40)} than the source's"
    for file in ("vocab.json", "added_tokens.json"):
        if any(source.backend.token_to_id(token) != i for token, i in document(file).items()):
            yield f"{file} is not the source's vocabulary"
    if folder.has("merges.txt"):
        lines = decode_text(folder.read_whole("merges.txt", MAX_BYTES), "merges.txt").split("\n")
        merges = json.loads(source.backend.to_str())["model"].get("merges", [])
        stored = [line for line in lines if line and not line.startswith("#version")]
        if stored != [" ".join(pair) for pair in merges]:
            yield "merges.txt is not the source's merges"
