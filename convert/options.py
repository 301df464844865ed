"""What shapes an export."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.formats.dtypes import dtype_named
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.convert.settings.values import LENGTH

T = TypeVar("T")

DEFAULT_DTYPE = "bfloat16"
DEFAULT_SHARD_SIZE = "50GB"

_SIZE = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]+)?)\s*(?:([KMGT])(i?))?B?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class ConvertOptions:
    """Each field is the command-line option of the same name."""

    dtype: str = DEFAULT_DTYPE
    tokenizer: Location | None = None
    no_tokenizer: bool = False
    chat_template: Location | None = None
    eos_tokens: Sequence[str | int] = ()
    config: Location | None = None
    max_sequence_length: int | None = None
    trim_vocab: bool = False
    max_shard_size: str | int = DEFAULT_SHARD_SIZE
    custom_code: bool = False

    def __post_init__(self) -> None:
        dtype_named(self.dtype)
        byte_count(self.max_shard_size)
        if isinstance(self.eos_tokens, str):
            raise Refusal("eos_tokens should be a list. Put the token in brackets.")
        if not (self.max_sequence_length is None or LENGTH.accepts(self.max_sequence_length)):
            raise Refusal(
                f"--max-sequence-length is {self.max_sequence_length}. Give a positive number."
            )
        if self.no_tokenizer and (self.tokenizer or self.chat_template):
            raise Refusal(
                "--no-tokenizer rules out --tokenizer and --chat-template. Drop one side."
            )


def from_arguments(options: type[T], arguments: dict[str, Any]) -> T:
    """Gather those of a function's arguments that a dataclass has fields for."""
    names = (item.name for item in fields(options))  # type: ignore[arg-type]
    return options(**{name: arguments[name] for name in names if name in arguments})


def byte_count(size: str | int) -> int:
    found = _SIZE.fullmatch(str(size))
    if found:
        unit = (1024 if found[3] else 1000) ** " KMGT".index((found[2] or " ").upper())
        if count := int(float(found[1]) * unit):
            return count
    raise Refusal(f"--max-shard-size {shorten(size)} is not a size. Write it like 5GB or 500MiB.")
