"""Does `AutoTokenizer` on the export give the source's ids and special tokens?"""

from typing import Any

from transformers import AutoTokenizer

from olmo_hybrid.checkpoint.documents import read_object
from olmo_hybrid.checkpoint.errors import brief
from olmo_hybrid.checkpoint.staging import MANIFEST
from olmo_hybrid.convert.hf_model import HfModel
from olmo_hybrid.convert.tokenizer import FILE, SourceTokenizer, token_ids

from .report import Diagnosis, Report
from .source_side import Source

# Where pre-tokenizers part ways: digits, contractions, white space, code and other scripts.
_PROBES = (
    "The quick brown fox doesn't jump; IT'S 1234567890 or 3.14159, in 2024.",
    "def f(x):\n    return {'a': x**2}  # note\r\n\r\n\tdone.\n\n\n   ",
    " naïve café, Ελληνικά, русский, 中文, 日本語, العربية, 🙂👍🏽",
    '(https://example.com/a_b?c=1) -the .end "quoted" 10th 0x1F 1,000,000',
)


def has_tokenizer(export: HfModel) -> bool:
    return any(export.folder.has(file) for file in (FILE, "tokenizer_config.json", "vocab.json"))


def check_tokenizer(
    export: HfModel, native: Source, source: SourceTokenizer, report: Report
) -> None:
    report.ran.add("tokenizer")
    try:
        loaded = AutoTokenizer.from_pretrained(
            export.folder.path, trust_remote_code=False, local_files_only=True
        )
    except Exception as error:
        report.fail("tokenizer", None, "tokenizer", f"AutoTokenizer cannot load it: {brief(error)}")
        return
    fix = "Convert again. If the export has another tokenizer on purpose, name it with --tokenizer."
    faults = _faults(export, loaded, source, native.trained_eos)
    own = export.folder.path / FILE
    if "ids" in faults and own.is_file() and own.read_bytes() == source.data:
        faults["ids"] += f", because {type(loaded).__name__} rebuilds the pipeline in {FILE}"
        fix = "Set tokenizer_class to PreTrainedTokenizerFast in tokenizer_config.json."
        # The model that an import was made from disagrees with itself, not with the import.
        if native.checkpoint.step.has(MANIFEST) and not export.folder.has(MANIFEST):
            report.notes.append(f"{faults.pop('ids')}. The import follows {FILE}.")
    for fault in faults.values():
        report.fail("tokenizer", None, "tokenizer", fault)
    if faults:
        report.diagnoses.append(Diagnosis(None, "tokenizer", "; ".join(faults.values()), fix))


def _faults(
    export: HfModel, loaded: Any, source: SourceTokenizer, trained_eos: int | None
) -> dict[str, str]:
    faults = {}
    vocabulary = source.backend.get_vocab()
    if odd := sorted(vocabulary.items() ^ loaded.get_vocab().items()):
        faults["vocabulary"] = f"the vocabulary differs from the source's, first at {odd[0][0]!r}"
    added = [token.content for token in source.backend.get_added_tokens_decoder().values()]
    # Words of the tokenizer's own exercise its merges, which fixed text may miss.
    own_words = source.backend.decode(
        sorted(vocabulary.values())[:: max(1, len(vocabulary) // 2000)]
    )
    for text in (*_PROBES, " a".join(added[:64]), own_words):
        if loaded(text)["input_ids"] != source.encode(text):
            faults["ids"] = (
                f"AutoTokenizer gives other ids than the source's for {brief(text, 40)!r}"
            )
            break
    for role in ("bos", "eos", "pad", "unk"):
        wanted, actual = source.special_id(role), getattr(loaded, f"{role}_token_id")
        if wanted is not None and actual != wanted:
            faults[role] = f"the {role} token's id is {actual}, not {wanted}"
    has_own = export.folder.has("generation_config.json")
    settings = read_object(export.folder, "generation_config.json") if has_own else export.config
    stops, ends = (
        token_ids(settings.get("eos_token_id")),
        {trained_eos, source.special_id("eos")} - {None},
    )
    if stops and ends and not ends & set(stops):
        faults["stop"] = f"generation stops at {stops}, not at the source's end of text"
    return faults
