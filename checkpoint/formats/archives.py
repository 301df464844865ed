"""The zip archives that `torch.save` writes: find the tensors in one, or frame a tensor as one.

A large run holds hundreds of thousands, often remote, so this reads two small ranges of each
where `zipfile` would make many.
"""

import math
import struct
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.blobs import Blob, Read, View, dense_strides
from olmo_hybrid.checkpoint.formats.dtypes import DTYPES, STORAGE_NAMES
from olmo_hybrid.checkpoint.formats.pickles import (
    MALFORMED,
    Name,
    Record,
    persistent,
    read_pickle,
    write_pickle,
)

_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_CRC = struct.Struct("<I")
_LOCATOR64_BYTES = 20
_OVERFLOWED = 0xFFFFFFFF
_EDGE_BYTES = 1024
_MAX_INDEX_BYTES = 64 << 20
_MAX_DIMENSIONS = 8

_REBUILD = "torch._utils._rebuild_tensor_v2"
_PARAMETER = "torch._utils._rebuild_parameter"
_STORAGE_DTYPES = {f"torch.{storage}": DTYPES[name] for name, storage in STORAGE_NAMES.items()}
_OTHER_STORAGES = {f"torch.{kind}Storage" for kind in ("Double", "Long", "Int", "Byte", "Bool")}
_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
# A float8 run keeps its weights whole, in a wrapper that says how to cast them for each product.
_FLOAT8_WEIGHT = "torchao.float8.fsdp_utils.WeightWithDynamicFloat8CastTensor"
_FLOAT8_NAMES = {
    _SUBCLASS,
    _FLOAT8_WEIGHT,
    "torch._utils._rebuild_wrapper_subclass",
    "torch.serialization._get_layout",
    "torch.device",
    *(f"torch.{name}" for name in DTYPES),
    *(f"torch.float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")),
    *(
        f"torchao.float8.{module}.{kind}MMConfig"
        for module in ("float8_tensor", "float8_training_tensor")
        for kind in ("Linear", "Scaled")
    ),
}
_ALLOWED = {
    _REBUILD,
    _PARAMETER,
    "collections.OrderedDict",
    *_STORAGE_DTYPES,
    *_OTHER_STORAGES,
    *_FLOAT8_NAMES,
}


class _Entry(NamedTuple):
    header: int
    size: int
    crc: int


class Archive:
    """`contents` is what was saved, with a record for each tensor that `view` can resolve."""

    def __init__(self, source: Read, start: int, size: int, where: str) -> None:
        self._source, self._start, self._size, self._where = source, start, size, where
        self._blobs: dict[str, Blob] = {}
        edge = min(size, _EDGE_BYTES)
        self._head = source(start, edge).tobytes()
        self._tail = source(start + size - edge, edge).tobytes()
        try:
            self._entries = self._read_directory()
            self.index = self._read_entry(b"data.pkl")
            if b"byteorder" in self._entries and self._read_entry(b"byteorder") != b"little":
                raise ValueError
        except MALFORMED:
            raise self._damaged() from None

    @property
    def contents(self) -> Any:
        try:
            return _unpickle(self.index)
        except Refusal as refusal:
            raise Refusal(refusal.code, self._where + refusal.cause, refusal.next_step) from None

    def view(self, tensor: Any) -> View:
        try:
            if tensor.name == _PARAMETER:
                tensor = tensor.args[0]
            if tensor.name == _SUBCLASS and tensor.args[1] == _FLOAT8_WEIGHT:
                tensor = tensor.args[3]["_tensor"]
            storage, offset, shape, strides = tensor.args[:4]
            _, kind, key = storage.args[:3]
            if type(kind) is Name and kind in _OTHER_STORAGES:
                raise Refusal(
                    "unsupported_dtype",
                    f"{self._where} holds a {kind}. Save the weights as {', '.join(DTYPES)}.",
                )
            if not (tensor.name == _REBUILD and type(kind) is Name and type(key) is str):
                raise ValueError
            counts((offset,))
            view = View(
                self._blob(key), _STORAGE_DTYPES[kind], counts(shape), offset, counts(strides)
            )
            # A stride of zero would let a tiny file claim a huge tensor.
            if not view.fits or math.prod(shape) * view.dtype.itemsize > view.blob.size:
                raise ValueError
        except MALFORMED:
            raise self._damaged() from None
        return view

    def _damaged(self) -> Refusal:
        return Refusal(
            "damaged_checkpoint",
            f"{self._where} is corrupt, or is not an uncompressed torch.save archive. "
            "Copy the file again.",
        )

    def _bytes(self, offset: int, length: int) -> bytes:
        if not (0 <= offset <= self._size - length and 0 < length <= _MAX_INDEX_BYTES):
            raise ValueError
        in_tail = offset - (self._size - len(self._tail))
        if in_tail >= 0:
            return self._tail[in_tail : in_tail + length]
        if offset + length <= len(self._head):
            return self._head[offset : offset + length]
        return self._source(self._start + offset, length).tobytes()

    def _read_directory(self) -> dict[bytes, _Entry]:
        end = self._size - _END.size
        signature, *_, length, offset, _ = _END.unpack(self._bytes(end, _END.size))
        if signature != b"PK\x05\x06":
            raise ValueError
        if offset == _OVERFLOWED:
            end -= _LOCATOR64_BYTES + _END64.size
            *_, length, offset = _END64.unpack(self._bytes(end, _END64.size))
        directory, at, entries = self._bytes(offset, length), 0, {}
        while at < length:
            fields = _CENTRAL.unpack_from(directory, at)
            crc, packed, size, name_length, extra_length, comment_length = fields[7:13]
            if fields[0] != b"PK\x01\x02" or fields[4] != 0:
                raise ValueError
            name_end = at + _CENTRAL.size + name_length
            name, header = directory[at + _CENTRAL.size : name_end], fields[16]
            if _OVERFLOWED in (size, header):
                # Zip64: the fields that overflowed follow, in this order, in the first extra field.
                count = (size, packed, header).count(_OVERFLOWED)
                wide = list(struct.unpack_from(f"<{count}Q", directory, name_end + 4))
                size, _, header = [
                    wide.pop(0) if value == _OVERFLOWED else value
                    for value in (size, packed, header)
                ]
            entries[name.partition(b"/")[2]] = _Entry(header, size, crc)
            at = name_end + extra_length + comment_length
        return entries

    def _data_offset(self, entry: _Entry) -> int:
        signature, *_, name_length, extra_length = _LOCAL.unpack(
            self._bytes(entry.header, _LOCAL.size)
        )
        offset = entry.header + _LOCAL.size + name_length + extra_length
        if signature != b"PK\x03\x04" or offset + entry.size > self._size:
            raise ValueError
        return offset

    def _read_entry(self, name: bytes) -> bytes:
        entry = self._entries[name]
        data = self._bytes(self._data_offset(entry), entry.size)
        if entry.crc and crc32(data) != entry.crc:
            raise ValueError
        return data

    def _blob(self, key: str) -> Blob:
        if key not in self._blobs:
            entry = self._entries[b"data/" + key.encode()]
            start = self._start + self._data_offset(entry)
            self._blobs[key] = Blob(self._source, start, entry.size, entry.crc, self._where)
        return self._blobs[key]


@lru_cache(maxsize=64)
def _unpickle(index: bytes) -> Any:
    # Every rank's chunk of one tensor has the same pickle.
    return read_pickle(index, _ALLOWED, where="")


class Framing:
    """What one archive has around its dense values. Other ranks' chunks usually have the same."""

    def __init__(self, data: bytes, view: View) -> None:
        self.shape, self._size, self._before = view.shape, len(data), data[: view.blob.start]
        self._values = slice(view.blob.start, end := view.blob.start + view.blob.size)
        # The last copy is the central directory's.
        self._crc_at = data.rfind(_CRC.pack(view.blob.crc), end)

    def values(self, data: bytes) -> memoryview | None:
        """Another archive's values, if it starts alike and has their CRC in the same place."""
        if len(data) != self._size or not data.startswith(self._before):
            return None
        stored = memoryview(data)[self._values]
        return stored if _CRC.unpack_from(data, self._crc_at)[0] == crc32(stored) else None


def counts(values: Any) -> tuple[int, ...]:
    """Check a shape, an offset or strides that came from a file."""
    if len(values) > _MAX_DIMENSIONS or not all(
        type(n) is int and 0 <= n < 1 << 62 for n in values
    ):
        raise ValueError
    return tuple(values)


def frame(shape: tuple[int, ...], dtype: np.dtype, crc: int) -> tuple[bytes, bytes]:
    """What goes before and after a tensor of under 4 GB to make it a `torch.save` archive."""
    count = math.prod(shape)
    storage = persistent("storage", Name(f"torch.{STORAGE_NAMES[dtype.name]}"), "0", "cpu", count)
    hooks = Record("collections.OrderedDict", ())
    index = write_pickle(Record(_REBUILD, (storage, 0, shape, dense_strides(shape), False, hooks)))
    small = {b"data.pkl": index, b"byteorder": b"little", b"version": b"3\n"}
    entries = [(name, data, len(data), crc32(data)) for name, data in small.items()]
    entries.append((b"data/0", b"", count * dtype.itemsize, crc))
    before = directory = b""
    for name, data, size, checksum in entries:
        path = b"archive/" + name
        common = (20, 0, 0, 0, 0x21, checksum, size, size, len(path), 0)
        directory += _CENTRAL.pack(b"PK\x01\x02", 20, *common, 0, 0, 0, 0, len(before)) + path
        before += _LOCAL.pack(b"PK\x03\x04", *common) + path + data
    offset = len(before) + count * dtype.itemsize
    end = _END.pack(b"PK\x05\x06", 0, 0, len(entries), len(entries), len(directory), offset, 0)
    return before, directory + end
