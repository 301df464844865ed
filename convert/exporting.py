"""`convert`: a native checkpoint to a Hugging Face folder."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from olmo_hybrid.checkpoint.documents import decode_text, read_file, to_json
from olmo_hybrid.checkpoint.dtypes import dtype_named
from olmo_hybrid.checkpoint.errors import Refusal, brief
from olmo_hybrid.checkpoint.folders import Location, public_name
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.safetensors_files import SafetensorsSink
from olmo_hybrid.checkpoint.source import Checkpoint, check_shapes, open_checkpoint
from olmo_hybrid.checkpoint.staging import Destination

from .architecture import Architecture
from .family import Family
from .links import Link, source_shapes, target_shapes
from .model_files import goes_with_model
from .plan import Plan
from .special_tokens import special_ids, trained_value
from .support import assess
from .tokenizer import SourceTokenizer, find_tokenizer, read_tokenizer, token_ids
from .values import LENGTH

_LENGTH_FIELDS = (
    ("train_module", "max_sequence_length"),
    ("dataset", "sequence_length"),
    ("dataset", "max_sequence_length"),
)
_SIZE = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]+)?)\s*(?:([KMGT])(i?))?B?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class ConvertOptions:
    """What shapes an export. Each field is the command-line option of the same name."""

    dtype: str = "bfloat16"
    tokenizer: Location | None = None
    no_tokenizer: bool = False
    chat_template: Location | None = None
    eos_tokens: Sequence[str | int] = ()
    config: Location | None = None
    max_sequence_length: int | None = None
    trim_vocab: bool = False
    max_shard_size: str | int = "50GB"
    custom_code: bool = False

    def __post_init__(self) -> None:
        dtype_named(self.dtype)
        _byte_count(self.max_shard_size)
        if isinstance(self.eos_tokens, str):
            raise Refusal("eos_tokens should be a list. Put the token in brackets.")
        if self.no_tokenizer and (self.tokenizer or self.chat_template):
            raise Refusal(
                "--no-tokenizer rules out --tokenizer and --chat-template. Drop one side."
            )


def convert(
    source: Location,
    out: Location,
    *,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Plan:
    """Write the checkpoint at `source` as a Hugging Face model in `out`, or raise `Refusal`.

    `options` are the fields of `ConvertOptions`. With `dry_run`, only metadata is read and nothing
    is written.
    """
    chosen = ConvertOptions(**options)
    checkpoint = open_checkpoint(source, chosen.config)
    destination = export_destination(out, checkpoint, overwrite=overwrite)
    plan = plan_export(checkpoint, chosen)
    if not dry_run:
        checkpoint.check_files()
        plan.write(destination, progress)
    return plan


def export_destination(out: Location, checkpoint: Checkpoint, *, overwrite: bool) -> Destination:
    return Destination(
        out,
        "export",
        overwrite=overwrite,
        inputs=checkpoint.local_paths,
        replaceable=goes_with_model,
    )


def plan_export(checkpoint: Checkpoint, options: ConvertOptions) -> Plan:
    support = assess(checkpoint.model)
    arch, family = support.architecture, support.family(custom_code=options.custom_code)
    links = checked_links(checkpoint, family, arch)
    tokenizer = _tokenizer(checkpoint, options)
    vocab = arch.vocab
    if options.trim_vocab:
        vocab = min(arch.vocab, used_vocab(checkpoint, arch, tokenizer) or 0)
        if not vocab:
            raise Refusal("--trim-vocab needs the vocabulary's true size. Pass --tokenizer.")
        links = family.links(arch, vocab)
    ids = special_ids(checkpoint, vocab, tokenizer, options.eos_tokens)

    dtype, length = dtype_named(options.dtype), _max_length(checkpoint, options.max_sequence_length)
    # Tools that read only this file expect one end-of-text id.
    config = (
        family.write(arch)
        | ids
        | {"eos_token_id": next(iter(token_ids(ids["eos_token_id"])), None)}
    )
    config |= {"vocab_size": vocab, "max_position_embeddings": length, "dtype": dtype.name}
    documents = {
        **(tokenizer.files(length) if tokenizer else {}),
        **family.code_files(),
        "generation_config.json": to_json(
            {key: value for key, value in ids.items() if value is not None}
        ),
        "config.json": to_json(config),
    }
    notes = family.notes(arch)
    if options.dtype == "float16":
        notes.append(
            "Activations of OLMo models can overflow float16. bfloat16 is the safe choice."
        )
    if ids["eos_token_id"] is None:
        notes.append(
            "No end-of-text token is known, so generation will not stop. Pass --eos-token."
        )
    sink = SafetensorsSink(target_shapes(links), dtype, _byte_count(options.max_shard_size))
    return Plan(family.model_type, dtype, notes, links, documents, checkpoint.tensors, sink)


def checked_links(checkpoint: Checkpoint, family: Family, arch: Architecture) -> list[Link]:
    """The family's links, once it is certain that they use every stored tensor as it is."""
    links = family.links(arch, arch.vocab)
    check_shapes(
        checkpoint.tensors,
        source_shapes(links),
        optional=[links[-1].source.name] if arch.tied else [],
    )
    return links


def used_vocab(
    checkpoint: Checkpoint, arch: Architecture, tokenizer: SourceTokenizer | None
) -> int | None:
    """How many embedding rows are tokens rather than padding, if that is known."""
    trained = trained_value(checkpoint, "vocab_size", arch.vocab)
    return max(trained or 0, tokenizer.size if tokenizer else 0) or None


def _tokenizer(checkpoint: Checkpoint, options: ConvertOptions) -> SourceTokenizer | None:
    if options.no_tokenizer:
        return None
    tokenizer = read_tokenizer(find_tokenizer(checkpoint, options.tokenizer))
    if options.chat_template is not None:
        name = public_name(options.chat_template)
        tokenizer.templates["default"] = decode_text(read_file(options.chat_template), name)
        if "messages" not in tokenizer.templates["default"]:
            raise Refusal(f"{name} never uses `messages`. Pass a Jinja chat template.")
    return tokenizer


def _max_length(checkpoint: Checkpoint, given: int | None) -> int:
    lengths = (given, *(checkpoint.setting(*path) for path in _LENGTH_FIELDS))
    length = next((length for length in lengths if length is not None), None)
    if length is None or not LENGTH.accepts(length):
        found = "not in the config" if length is None else brief(length)
        raise Refusal(f"The sequence length is {found}. Pass a positive --max-sequence-length.")
    return int(length)


def _byte_count(size: str | int) -> int:
    found = _SIZE.fullmatch(str(size))
    if found:
        unit = (1024 if found[3] else 1000) ** " KMGT".index((found[2] or " ").upper())
        if count := int(float(found[1]) * unit):
            return count
    raise Refusal(f"--max-shard-size {brief(size)} is not a size. Write it like 5GB or 500MiB.")
