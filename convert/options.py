"""The options of `convert`, `import` and `average`. The command line's flags come from these."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.options import option
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.locations import Location

MAX_SEQUENCE_LENGTH = 1 << 40
_MAX_VOCAB_MULTIPLE = 65_536
_DTYPE_HELP = "bfloat16, float16 or float32, or bf16, fp16 or fp32."
_SIZE = re.compile(
    r"\s*(?P<number>[0-9]{1,15}(?:\.[0-9]+)?)\s*(?:(?P<prefix>[KMGT])(?P<binary>i?))?B?\s*",
    re.IGNORECASE,
)
_PREFIX_POWERS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


@dataclass(frozen=True, kw_only=True)
class ConfigOptions:
    """For every command that opens a native checkpoint."""

    config: Location | None = option(
        None,
        "An experiment config, or a Hugging Face config or Hub id, to use in place of the "
        "checkpoint's own.",
        metavar="PLACE",
    )


@dataclass(frozen=True, kw_only=True)
class TokenizerOptions(ConfigOptions):
    """For every command that needs a checkpoint's tokenizer."""

    tokenizer: Location | None = option(
        None,
        "A folder or Hub id. Default: tokenizer/ in or beside SOURCE, else the one that the "
        "config names.",
        metavar="PLACE",
    )


@dataclass(frozen=True, kw_only=True)
class SourceOptions(TokenizerOptions):
    """What a user can add to a checkpoint, or override in it. `parity` shares these."""

    chat_template: Location | None = option(
        None, "A Jinja chat template to use in place of the tokenizer's.", metavar="FILE"
    )
    eos_tokens: Sequence[str | int] = option(
        (),
        "One more token, or token id, that stops generation. Repeatable.",
        "--eos-token",
        metavar="TOKEN",
    )
    max_sequence_length: int | None = option(
        None, "The context length. Default: the length in the training config.", metavar="N"
    )

    def __post_init__(self) -> None:
        if isinstance(self.eos_tokens, str):
            raise Refusal(
                "invalid_option", "eos_tokens should be a list.", "Put the token in brackets."
            )
        length = self.max_sequence_length
        if length is not None and not _is_count(length, MAX_SEQUENCE_LENGTH):
            raise Refusal(
                "invalid_option", f"--max-sequence-length is {length}.", "Give a positive number."
            )


@dataclass(frozen=True, kw_only=True)
class WeightFileOptions(SourceOptions):
    """For every command that writes a checkpoint's weights as safetensors."""

    dtype: str = option("bfloat16", _DTYPE_HELP, metavar="DTYPE")
    max_shard_size: str | int = option("50GB", "The largest weight file.", metavar="SIZE")

    def __post_init__(self) -> None:
        _check_dtype(self.dtype)
        parse_size(self.max_shard_size)
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class ExportOptions(WeightFileOptions):
    """Everything that changes the files of an export. `series` shares these."""

    no_tokenizer: bool = option(False, "Write no tokenizer.")
    trim_vocab: bool = option(False, "Drop the embedding rows that are only padding.")
    custom_code: bool = option(
        False, "Bundle modeling code if no stock class can express the model."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_tokenizer and (self.tokenizer or self.chat_template):
            raise Refusal(
                "conflicting_options",
                "--no-tokenizer cannot be combined with --tokenizer or --chat-template.",
                "Drop one of them.",
            )


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """For every command that writes a model's folder."""

    overwrite: bool = option(False, "Replace an earlier output of this command.")
    progress: Progress | None = None


@dataclass(frozen=True, kw_only=True)
class DryRunOptions:
    """For every command that can show its plan first."""

    dry_run: bool = option(False, "Show what would be done, and do nothing.")


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(OutputOptions, DryRunOptions, ExportOptions):
    """The options of `convert`."""

    parity: bool = option(False, "Check the export straight away.")


@dataclass(frozen=True, kw_only=True)
class ImportOptions(OutputOptions, DryRunOptions):
    """The options of `import`."""

    revision: str | None = option(None, "The branch, tag or commit of a Hub model.", metavar="REF")
    dtype: str = option("float32", _DTYPE_HELP, metavar="DTYPE")
    pad_vocab: int = option(
        1, "Add rows of zeros until the vocabulary size is a multiple of this.", metavar="N"
    )
    rope_theta: float | str | None = option(
        None,
        "For a hybrid whose config does not say whether it has RoPE: a theta, or none.",
        metavar="THETA",
    )

    def __post_init__(self) -> None:
        _check_dtype(self.dtype)
        if not _is_count(self.pad_vocab, _MAX_VOCAB_MULTIPLE):
            raise Refusal(
                "invalid_option",
                f"--pad-vocab is {self.pad_vocab}.",
                f"Give a multiple from 1 to {_MAX_VOCAB_MULTIPLE:,}, such as 128.",
            )


@dataclass(frozen=True, kw_only=True)
class AverageOptions(OutputOptions, ConfigOptions):
    """The options of `average`."""

    weights: Sequence[float | str] = option(
        (),
        "One number for each step, as in 1,3. They need not sum to 1. Default: equal.",
        "--weights",
        "--weight",
        metavar="LIST",
    )


@dataclass(frozen=True, kw_only=True)
class DiffOptions(ConfigOptions):
    """The options of `diff`."""

    progress: Progress | None = None


def parse_size(size: str | int) -> int:
    """Return the number of bytes in a size such as 5GB or 500MiB."""
    match = _SIZE.fullmatch(str(size))
    if match:
        base = 1024 if match["binary"] else 1000
        power = _PREFIX_POWERS[(match["prefix"] or "").upper()]
        nbytes = int(float(match["number"]) * base**power)
        if nbytes > 0:
            return nbytes
    raise Refusal(
        "invalid_option",
        f"--max-shard-size {shorten(size)} is not a size.",
        "Write it like 5GB or 500MiB.",
    )


def _is_count(value: object, maximum: int) -> bool:
    return type(value) is int and 1 <= value <= maximum


def _check_dtype(name: str) -> None:
    # This imports numpy, which `--help` does not need.
    from olmo_hybrid.checkpoint.formats.dtypes import dtype_named

    dtype_named(name)
