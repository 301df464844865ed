"""The token ids that both models are run on."""

import operator
import os
import random
import re
from collections.abc import Sequence

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.storage.documents import decode_text, read_file
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.convert.metadata.tokenizer import SourceTokenizer
from olmo_hybrid.parity.options import DEFAULT_LENGTH, ParityOptions

MAX_LENGTH = 131_072
_MIN_FOR_GENERATION = 8
_MAX_FILE_BYTES = 4 << 20
_SEPARATORS = re.compile(r"""[\s,;\[\]"']+""")


def choose_input(
    options: ParityOptions, vocab: int, tokenizer: SourceTokenizer | None
) -> list[int]:
    if options.prompt is not None:
        if tokenizer is None:
            raise Refusal(
                "--prompt needs a tokenizer, and none was found. Pass --tokenizer or --input-ids."
            )
        ids = tokenizer.encode(options.prompt)
    elif options.input_ids is not None:
        ids = _given_ids(options.input_ids)
    else:
        length = DEFAULT_LENGTH if options.length is None else options.length
        _check_length(length)
        ids = random.Random(0).choices(range(vocab), k=length)
    _check_length(len(ids))
    check_generation_length(options, len(ids))
    if outside := [token for token in ids if not 0 <= token < vocab]:
        raise Refusal(
            f"Token id {outside[0]} is outside the vocabulary. Give ids from 0 to {vocab - 1}."
        )
    return ids


def check_generation_length(options: ParityOptions, length: int) -> None:
    if (options.generation or options.runtime) and length < _MIN_FOR_GENERATION:
        raise Refusal(
            f"{'--generation' if options.generation else '--runtime'} needs "
            f"at least {_MIN_FOR_GENERATION} tokens. Give a longer input."
        )


def _check_length(length: int) -> None:
    if not 2 <= length <= MAX_LENGTH:
        raise Refusal(f"The input's length is {length:,}. Give from 2 to {MAX_LENGTH:,} tokens.")


def _given_ids(given: Sequence[int] | Location) -> list[int]:
    if not isinstance(given, str | os.PathLike):
        return [operator.index(token) for token in given]
    text, where = os.fspath(given), "--input-ids"
    if os.path.exists(text) or not re.match(r"""[\s\["']*(-?[0-9]+([\s,;\]"']|$)|$)""", text):
        text, where = decode_text(read_file(text, _MAX_FILE_BYTES), text), text
    words = [word.removesuffix(".0") for word in _SEPARATORS.split(text) if word]
    if bad := [word for word in words if not re.fullmatch(r"-?[0-9]{1,12}", word)]:
        raise Refusal(
            f"{where} holds '{shorten(bad[0], 40)}', which is not a token id. "
            "Give whole numbers, separated by commas or white space."
        )
    return [int(word) for word in words]
