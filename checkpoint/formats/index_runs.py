"""Read the long runs of like records in a checkpoint's index, by patterns and not by opcodes.

A large run has half a million chunks, and the same few pieces spell them all. Each piece is
interpreted once. Whatever does not fit a pattern is left to the general reader.
"""

import re
from array import array
from collections.abc import Container
from contextlib import suppress
from typing import Any

from olmo_hybrid.checkpoint.formats.pickles import MALFORMED, Record, interpret

_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J....|\x8a\x05.{5})"
# The bytes of an integer that is not negative, without its opcode.
_COUNT = rb"(?:[KMJ]|\x8a\x05)((?<=K).|(?<=M)..|(?<=J)...[\0-\x7f]|(?<=\x05)....[\0-\x7f])"
_TEXT = rb"(?:%b|\x8c.[ -~]{0,255}\x94)" % _GET
_SIZE = rb"%b(?:%b{1,3}[\x85-\x87]\x94\x85\x94R\x94)?" % (_GET, _INT)
_NEW = rb"%b\)\x81\x94\}\x94\(%b" % (_GET, _GET)
_CHUNK = re.compile(b"".join((_NEW, _SIZE, _GET, _SIZE, b"ub")), re.DOTALL)
# A key and its place. The groups that hold no value are its frame: classes and names of fields.
_PLACE = re.compile(
    b"(%b)(%b)(%b)(?:%b|N)(%b)(%b)(ub%b)(%b)(%b)%b(%b)%bub"
    % (_NEW, _TEXT, _GET, _INT, _GET, _SIZE, _NEW, _TEXT, _GET, _COUNT, _GET, _COUNT),
    re.DOTALL,
)
_FIELDS = (["fqn", "index", "offset"], ["relative_path", "offset", "length"])
_LONGEST_RUN = 1000
_MOST_PIECES = 100_000


class Places:
    """Entries of the storage table, in columns. It stands for all of them as one key."""

    def __init__(self) -> None:
        self.keys: list[Any] = []
        self.offsets: list[Any] = []
        self.files: list[Any] = []
        self.starts, self.lengths = array("q"), array("q")

    @classmethod
    def of(cls, rows: list[tuple[Any, Any, Any, bytes, bytes]]) -> "Places":
        places = cls()
        places.keys, places.offsets, places.files, *numbers = map(list, zip(*rows, strict=True))
        for column, stored in zip((places.starts, places.lengths), numbers, strict=True):
            column.extend([int.from_bytes(number, "little") for number in stored])
        return places

    def add(self, key: Any, offsets: Any, file: Any, start: int, length: int) -> None:
        self.keys.append(key)
        self.offsets.append(offsets)
        self.files.append(file)
        self.starts.append(start)
        self.lengths.append(length)


class _Pieces(dict[bytes, tuple[Any, list[Any]]]):
    """The value that some opcodes make, and what they add to the memo."""

    def __init__(self, allowed: Container[str], memo: list[Any]) -> None:
        self._allowed, self._memo = allowed, memo

    def __missing__(self, piece: bytes) -> tuple[Any, list[Any]]:
        if piece[0] == 0x8C and piece[1] != len(piece) - 3:
            raise ValueError
        if len(self) > _MOST_PIECES:
            self.clear()
        memo, size = self._memo, len(self._memo)
        try:
            found = self[piece] = interpret(piece + b".", self._allowed, "", memo), memo[size:]
        finally:
            del memo[size:]
        return found


class Runs:
    """A `Shortcut` for one index."""

    def __init__(self, data: bytes, allowed: Container[str]) -> None:
        self._data, self._allowed = data, allowed
        self._pieces: _Pieces | None = None
        self._known_frames: set[tuple[bytes, ...]] = set()

    def __call__(self, at: int, stack: list[Any], memo: list[Any]) -> int:
        if self._pieces is None:
            self._pieces = _Pieces(self._allowed, memo)
        pieces, data, rows = self._pieces, self._data, list[Any]()
        with suppress(*MALFORMED):
            while found := _CHUNK.match(data, at):
                chunk, remembered = pieces[found[0]]
                stack.append(chunk)
                memo += remembered
                at = found.end()
            while len(rows) < _LONGEST_RUN and (found := _PLACE.match(data, at)):
                a, key, b, c, offsets, d, file, e, start, f, length = found.groups()
                frame = (a, b, c, d, e, f)
                if frame not in self._known_frames and not self._is_place(found[0], frame):
                    break
                key, offsets, file = pieces[key], pieces[offsets], pieces[file]
                rows.append((key[0], offsets[0], file[0], start, length))
                # No real index refers again to either object, or to its state.
                memo += (None, None, *key[1], *offsets[1], None, None, *file[1])
                at = found.end()
        if rows:
            stack += Places.of(rows), None
        return at

    def _is_place(self, opcodes: bytes, frame: tuple[bytes, ...]) -> bool:
        assert self._pieces is not None
        pair, _ = self._pieces[opcodes + b"\x86"]
        fits = tuple(list(item.state) for item in pair if type(item) is Record) == _FIELDS
        if fits:
            self._known_frames.add(frame)
        return fits
