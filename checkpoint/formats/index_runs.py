"""A fast path for the repetitive parts of a distributed checkpoint's index.

The index of a large run lists half a million chunks, which is slow to read one opcode at a time.
This module matches whole records with regular expressions, and interprets each distinct byte
sequence only once. Anything that does not match is left to the general pickle reader.
"""

import pickle
import re
from array import array
from collections.abc import Container
from contextlib import suppress
from typing import Any

from olmo_hybrid.checkpoint.formats.pickles import MALFORMED, Record, interpret

# Patterns of pickle opcodes. This one fetches a value from the memo.
_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J....|\x8a\x05.{5})"
# The bytes of an integer that is not negative, without its opcode.
_COUNT = rb"(?:[KMJ]|\x8a\x05)((?<=K).|(?<=M)..|(?<=J)...[\0-\x7f]|(?<=\x05)....[\0-\x7f])"
# A string, a `torch.Size`, and the start of an object up to its first field's name.
_TEXT = rb"(?:%b|\x8c.[ -~]{0,255}\x94)" % _GET
_SIZE = rb"%b(?:%b{1,3}[\x85-\x87]\x94\x85\x94R\x94)?" % (_GET, _INT)
_NEW = rb"%b\)\x81\x94\}\x94\(%b" % (_GET, _GET)
# One `ChunkStorageMetadata`: its offsets and its sizes.
_CHUNK = re.compile(b"".join((_NEW, _SIZE, _GET, _SIZE, b"ub")), re.DOTALL)
# One `MetadataIndex` with its `_StorageInfo`. Five groups capture the tensor's key, the chunk's
# offsets, the file, the start and the length. The other six capture class names and field names.
_STORAGE_ENTRY = re.compile(
    b"(%b)(%b)(%b)(?:%b|N)(%b)(%b)(ub%b)(%b)(%b)%b(%b)%bub"
    % (_NEW, _TEXT, _GET, _INT, _GET, _SIZE, _NEW, _TEXT, _GET, _COUNT, _GET, _COUNT),
    re.DOTALL,
)
_FIELDS = (["fqn", "index", "offset"], ["relative_path", "offset", "length"])
_MAX_BATCH_ROWS = 1000
_MAX_FRAGMENTS = 100_000


class StorageTable:
    """Where each chunk is stored, as columns.

    In the unpickled `storage_data` dict, one such table is one key that replaces many entries.
    """

    def __init__(self) -> None:
        self.keys: list[Any] = []
        self.offsets: list[Any] = []
        self.files: list[Any] = []
        self.starts = array("q")
        self.lengths = array("q")

    @classmethod
    def from_rows(cls, rows: list[tuple[Any, Any, Any, bytes, bytes]]) -> "StorageTable":
        """Build a table from rows whose start and length are still little-endian bytes."""
        keys, offsets, files, starts, lengths = zip(*rows, strict=True)
        table = cls()
        table.keys.extend(keys)
        table.offsets.extend(offsets)
        table.files.extend(files)
        table.starts.extend([int.from_bytes(start, "little") for start in starts])
        table.lengths.extend([int.from_bytes(length, "little") for length in lengths])
        return table

    def add(self, key: Any, offsets: Any, file: Any, start: int, length: int) -> None:
        """Append one row."""
        self.keys.append(key)
        self.offsets.append(offsets)
        self.files.append(file)
        self.starts.append(start)
        self.lengths.append(length)

    def extend(self, other: "StorageTable") -> None:
        """Append all rows of another table."""
        self.keys.extend(other.keys)
        self.offsets.extend(other.offsets)
        self.files.extend(other.files)
        self.starts.extend(other.starts)
        self.lengths.extend(other.lengths)


class _FragmentCache(dict[bytes, tuple[Any, list[Any]]]):
    """Maps a sequence of opcodes to the value that it builds and to what it adds to the memo."""

    def __init__(self, allowed: Container[str], memo: list[Any]) -> None:
        self._allowed = allowed
        self._memo = memo

    def __missing__(self, opcodes: bytes) -> tuple[Any, list[Any]]:
        # The pattern of a string (opcode 0x8C) cannot check the string's length byte.
        if opcodes[0] == 0x8C and opcodes[1] != len(opcodes) - 3:
            raise ValueError
        if len(self) > _MAX_FRAGMENTS:
            self.clear()
        memo = self._memo
        memo_size = len(memo)
        try:
            value = interpret(opcodes + pickle.STOP, self._allowed, "", memo)
            result = (value, memo[memo_size:])
        finally:
            del memo[memo_size:]
        self[opcodes] = result
        return result


class IndexFastPath:
    """The `FastPath` of `read_pickle` for one index."""

    def __init__(self, data: bytes, allowed: Container[str]) -> None:
        self._data = data
        self._allowed = allowed
        self._fragments: _FragmentCache | None = None
        self._checked_names: set[tuple[bytes, ...]] = set()

    def __call__(self, position: int, stack: list[Any], memo: list[Any]) -> int:
        if self._fragments is None:
            self._fragments = _FragmentCache(self._allowed, memo)
        fragments = self._fragments
        data = self._data
        rows: list[Any] = []
        with suppress(*MALFORMED):
            while match := _CHUNK.match(data, position):
                chunk, chunk_memo = fragments[match[0]]
                stack.append(chunk)
                memo += chunk_memo
                position = match.end()
            while len(rows) < _MAX_BATCH_ROWS and (match := _STORAGE_ENTRY.match(data, position)):
                names = match.group(1, 3, 4, 6, 8, 10)
                if names not in self._checked_names:
                    if not self._has_expected_fields(match[0]):
                        break
                    self._checked_names.add(names)
                key, key_memo = fragments[match[2]]
                offsets, offsets_memo = fragments[match[5]]
                file, file_memo = fragments[match[7]]
                rows.append((key, offsets, file, match[9], match[11]))
                # None replaces each of the two objects and its state. No real index refers to them.
                memo += (None, None, *key_memo, *offsets_memo, None, None, *file_memo)
                position = match.end()
        if rows:
            stack += (StorageTable.from_rows(rows), None)
        return position

    def _has_expected_fields(self, opcodes: bytes) -> bool:
        assert self._fragments is not None
        pair, _ = self._fragments[opcodes + pickle.TUPLE2]
        return tuple(list(item.state) for item in pair if type(item) is Record) == _FIELDS
