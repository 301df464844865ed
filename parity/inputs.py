"""Choose the token ids that both models run on."""

import operator
import os
import random
import re
from collections.abc import Sequence

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.storage.documents import decode_text
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.checkpoint.storage.opening import read_file
from olmo_hybrid.convert.metadata.source_tokenizer import SourceTokenizer
from olmo_hybrid.parity.options import DEFAULT_LENGTH, ParityOptions, RunOptions

MAX_LENGTH = 131_072
_MIN_LENGTH_TO_SPLIT = 8
_MAX_FILE_BYTES = 4 << 20
_SEPARATORS = re.compile(r"""[\s,;\[\]"']+""")
_STARTS_LIKE_IDS = re.compile(r"""[\s\["']*(-?[0-9]+([\s,;\]"']|$)|$)""")
_TOKEN_ID = re.compile(r"-?[0-9]{1,12}")


def choose_input(
    options: RunOptions, vocab_size: int, tokenizer: SourceTokenizer | None
) -> list[int]:
    """Return the ids of `--prompt` or `--input-ids`, or else seeded random ones."""
    if options.prompt is not None:
        if tokenizer is None:
            raise Refusal(
                "tokenizer_not_found",
                "--prompt needs a tokenizer, and none was found.",
                "Pass --tokenizer or --input-ids.",
            )
        ids = tokenizer.encode(options.prompt)
    elif options.input_ids is not None:
        ids = _parse_ids(options.input_ids)
    else:
        length = DEFAULT_LENGTH if options.length is None else options.length
        _check_length(length)
        ids = random.Random(0).choices(range(vocab_size), k=length)
    _check_length(len(ids))
    for token in ids:
        if not 0 <= token < vocab_size:
            raise Refusal(
                "invalid_input",
                f"Token id {token} is outside the vocabulary.",
                f"Give ids from 0 to {vocab_size - 1}.",
            )
    return ids


def check_generation_length(options: ParityOptions, length: int) -> None:
    """Refuse an input that is too short to split into steps of decoding, or into documents."""
    splits_input = {
        "--generation": options.generation,
        "--runtime": options.runtime,
        "--packed": options.packed,
    }
    for flag, is_given in splits_input.items():
        if is_given and length < _MIN_LENGTH_TO_SPLIT:
            raise Refusal(
                "invalid_input",
                f"{flag} needs at least {_MIN_LENGTH_TO_SPLIT} tokens.",
                "Give a longer input.",
            )


def _check_length(length: int) -> None:
    if not 2 <= length <= MAX_LENGTH:
        raise Refusal(
            "invalid_input",
            f"The input's length is {length:,}.",
            f"Give from 2 to {MAX_LENGTH:,} tokens.",
        )


def _parse_ids(given: Sequence[int] | Location) -> list[int]:
    """Read `--input-ids`: a list of ids, the same as text, or a file of that text."""
    if not isinstance(given, str | os.PathLike):
        return [operator.index(token) for token in given]
    text = os.fspath(given)
    where = "--input-ids"
    if os.path.exists(text) or not _STARTS_LIKE_IDS.match(text):
        where = text
        text = decode_text(read_file(where, _MAX_FILE_BYTES), where)
    words = [word.removesuffix(".0") for word in _SEPARATORS.split(text) if word]
    for word in words:
        if not _TOKEN_ID.fullmatch(word):
            raise Refusal(
                "invalid_input",
                f"{where} holds '{shorten(word, 40)}', which is not a token id.",
                "Give whole numbers, separated by commas or white space.",
            )
    return [int(word) for word in words]
