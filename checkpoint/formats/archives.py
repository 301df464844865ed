"""Read and write the zip archives that `torch.save` makes.

A large checkpoint has hundreds of thousands of them, often on a remote server. So this module
reads only two small ranges of each archive, where `zipfile` would make many reads.
"""

import math
import struct
from functools import lru_cache, partial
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
from olmo_hybrid.checkpoint.storage.folders import Folder

# The records of the zip format.
_LOCAL_HEADER = struct.Struct("<4s5H3I2H")
_DIRECTORY_ENTRY = struct.Struct("<4s6H3I5H2I")
_END_RECORD = struct.Struct("<4s4H2IH")
_END_RECORD_64 = struct.Struct("<4sQ2H2I4Q")
_CRC = struct.Struct("<I")
_LOCATOR64_BYTES = 20
# A 32-bit field has this value if the real one is in a Zip64 field.
_OVERFLOWED = 0xFFFFFFFF
_EDGE_BYTES = 1024
_MAX_INDEX_BYTES = 64 << 20
_MAX_DIMENSIONS = 8

_REBUILD = "torch._utils._rebuild_tensor_v2"
_PARAMETER = "torch._utils._rebuild_parameter"
_STORAGE_DTYPES = {f"torch.{storage}": DTYPES[name] for name, storage in STORAGE_NAMES.items()}
_OTHER_STORAGES = {f"torch.{kind}Storage" for kind in ("Double", "Long", "Int", "Byte", "Bool")}
_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
# A float8 run stores its weights in full precision, inside a wrapper that says how to cast them.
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
_ALLOWED_NAMES = {
    _REBUILD,
    _PARAMETER,
    "collections.OrderedDict",
    *_STORAGE_DTYPES,
    *_OTHER_STORAGES,
    *_FLOAT8_NAMES,
}


class _Entry(NamedTuple):
    header_offset: int
    size: int
    crc: int


class Archive:
    """One `torch.save` archive. Creating it reads its directory and its pickle, but no tensor.

    Args:
        source: Reads the file that contains the archive.
        start: The archive's offset in that file.
        size: The archive's size in bytes.
        where: Its name in messages.
    """

    def __init__(self, source: Read, start: int, size: int, where: str) -> None:
        self._source = source
        self._start = start
        self._size = size
        self._where = where
        self._blobs: dict[str, Blob] = {}
        # In an archive of one tensor, everything but the values is near one of the two ends.
        edge = min(size, _EDGE_BYTES)
        self._head = source(start, edge).tobytes()
        self._tail = source(start + size - edge, edge).tobytes()
        try:
            self._entries = self._read_directory()
            self._pickle = self._read_entry(b"data.pkl")
            if b"byteorder" in self._entries and self._read_entry(b"byteorder") != b"little":
                raise ValueError
        except MALFORMED:
            raise self._damaged() from None

    @property
    def contents(self) -> Any:
        """The saved object. Each tensor in it is a `Record`, which `view` can locate."""
        try:
            return _unpickle(self._pickle)
        except Refusal as refusal:
            raise Refusal(refusal.code, self._where + refusal.cause, refusal.next_step) from None

    def view(self, tensor: Any) -> View:
        """Return where the values of a tensor from `contents` are stored."""
        try:
            if tensor.name == _PARAMETER:
                tensor = tensor.args[0]
            if tensor.name == _SUBCLASS and tensor.args[1] == _FLOAT8_WEIGHT:
                tensor = tensor.args[3]["_tensor"]
            storage, offset, shape, strides = tensor.args[:4]
            _, storage_class, key = storage.args[:3]
            if type(storage_class) is not Name:
                raise ValueError
            if storage_class in _OTHER_STORAGES:
                raise Refusal(
                    "unsupported_dtype",
                    f"{self._where} holds a {storage_class}.",
                    f"Save the weights as one of {', '.join(DTYPES)}.",
                )
            if tensor.name != _REBUILD or type(key) is not str:
                raise ValueError
            checked_sizes((offset,))
            dtype = _STORAGE_DTYPES[storage_class]
            view = View(
                self._blob(key), dtype, checked_sizes(shape), offset, checked_sizes(strides)
            )
            # With a stride of zero, a tiny file could claim to hold a huge tensor.
            if not view.fits or math.prod(shape) * dtype.itemsize > view.blob.size:
                raise ValueError
        except MALFORMED:
            raise self._damaged() from None
        return view

    def _damaged(self) -> Refusal:
        return Refusal(
            "damaged_checkpoint",
            f"{self._where} is corrupt, or is not an uncompressed torch.save archive.",
            "Copy the file again.",
        )

    def _read_bytes(self, offset: int, length: int) -> bytes:
        if not (0 <= offset <= self._size - length and 0 < length <= _MAX_INDEX_BYTES):
            raise ValueError
        tail_offset = offset - (self._size - len(self._tail))
        if tail_offset >= 0:
            return self._tail[tail_offset : tail_offset + length]
        if offset + length <= len(self._head):
            return self._head[offset : offset + length]
        return self._source(self._start + offset, length).tobytes()

    def _read_directory(self) -> dict[bytes, _Entry]:
        end = self._size - _END_RECORD.size
        signature, *_, length, offset, _ = _END_RECORD.unpack(
            self._read_bytes(end, _END_RECORD.size)
        )
        if signature != b"PK\x05\x06":
            raise ValueError
        if offset == _OVERFLOWED:
            end -= _LOCATOR64_BYTES + _END_RECORD_64.size
            *_, length, offset = _END_RECORD_64.unpack(self._read_bytes(end, _END_RECORD_64.size))
        directory = self._read_bytes(offset, length)
        entries = {}
        position = 0
        while position < length:
            fields = _DIRECTORY_ENTRY.unpack_from(directory, position)
            signature = fields[0]
            compression = fields[4]
            crc, compressed_size, size, name_length, extra_length, comment_length = fields[7:13]
            header_offset = fields[16]
            if signature != b"PK\x01\x02" or compression != 0:
                raise ValueError
            name_end = position + _DIRECTORY_ENTRY.size + name_length
            name = directory[position + _DIRECTORY_ENTRY.size : name_end]
            if _OVERFLOWED in (size, header_offset):
                # Zip64: the fields that overflowed follow, in this order, in the first extra field.
                count = (size, compressed_size, header_offset).count(_OVERFLOWED)
                values = struct.unpack_from(f"<{count}Q", directory, name_end + 4)
                if size == _OVERFLOWED:
                    size = values[0]
                if header_offset == _OVERFLOWED:
                    header_offset = values[-1]
            # Every name starts with the archive's own folder.
            entries[name.partition(b"/")[2]] = _Entry(header_offset, size, crc)
            position = name_end + extra_length + comment_length
        return entries

    def _data_offset(self, entry: _Entry) -> int:
        signature, *_, name_length, extra_length = _LOCAL_HEADER.unpack(
            self._read_bytes(entry.header_offset, _LOCAL_HEADER.size)
        )
        offset = entry.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        if signature != b"PK\x03\x04" or offset + entry.size > self._size:
            raise ValueError
        return offset

    def _read_entry(self, name: bytes) -> bytes:
        entry = self._entries[name]
        data = self._read_bytes(self._data_offset(entry), entry.size)
        if entry.crc and crc32(data) != entry.crc:
            raise ValueError
        return data

    def _blob(self, key: str) -> Blob:
        if key not in self._blobs:
            entry = self._entries[b"data/" + key.encode()]
            start = self._start + self._data_offset(entry)
            self._blobs[key] = Blob(self._source, start, entry.size, entry.crc, self._where)
        return self._blobs[key]


def open_archive(folder: Folder, file: str) -> Archive:
    """Open a file that `torch.save` wrote."""
    size = folder.size(file)
    if size is None:
        raise folder.missing(file)
    return Archive(partial(folder.read, file), 0, size, f"{folder}/{file}")


@lru_cache(maxsize=64)
def _unpickle(data: bytes) -> Any:
    # All ranks' chunks of one tensor have the same pickle. The caller adds the name to an error.
    return read_pickle(data, _ALLOWED_NAMES, where="")


class ArchiveTemplate:
    """The layout of one parsed archive, used to read similar archives without parsing them.

    Args:
        data: The whole archive. It holds one contiguous tensor.
        view: That tensor.
    """

    def __init__(self, data: bytes, view: View) -> None:
        values_end = view.blob.start + view.blob.size
        self.shape = view.shape
        self._size = len(data)
        self._prefix = data[: view.blob.start]
        self._values = slice(view.blob.start, values_end)
        # The last copy of the CRC is the one in the zip directory.
        self._crc_offset = data.rfind(_CRC.pack(view.blob.crc), values_end)

    def values(self, data: bytes) -> memoryview | None:
        """Return another archive's values, or None if its layout differs or its CRC is wrong."""
        if len(data) != self._size or not data.startswith(self._prefix):
            return None
        values = memoryview(data)[self._values]
        (stored_crc,) = _CRC.unpack_from(data, self._crc_offset)
        return values if stored_crc == crc32(values) else None


def checked_sizes(values: Any) -> tuple[int, ...]:
    """Return a shape, offsets or strides from a file as a tuple. Raise `ValueError` if invalid."""
    if len(values) > _MAX_DIMENSIONS:
        raise ValueError
    for value in values:
        if type(value) is not int or not 0 <= value < 1 << 62:
            raise ValueError
    return tuple(values)


def archive_wrapping(shape: tuple[int, ...], dtype: np.dtype, crc: int) -> tuple[bytes, bytes]:
    """Return the bytes to put before and after a tensor's values to make a `torch.save` archive.

    Args:
        shape: The tensor's shape. The tensor must be smaller than 4 GB.
        dtype: The tensor's dtype.
        crc: The CRC-32 of its values.
    """
    count = math.prod(shape)
    storage = persistent("storage", Name(f"torch.{STORAGE_NAMES[dtype.name]}"), "0", "cpu", count)
    hooks = Record("collections.OrderedDict", ())
    pickled = write_pickle(
        Record(_REBUILD, (storage, 0, shape, dense_strides(shape), False, hooks))
    )
    small_files = {b"data.pkl": pickled, b"byteorder": b"little", b"version": b"3\n"}
    entries = [(name, data, len(data), crc32(data)) for name, data in small_files.items()]
    entries.append((b"data/0", b"", count * dtype.itemsize, crc))
    before = directory = b""
    for name, data, size, checksum in entries:
        path = b"archive/" + name
        # Zip version, flags, compression, time, date (1980-01-01), CRC, sizes and name lengths.
        common = (20, 0, 0, 0, 0x21, checksum, size, size, len(path), 0)
        directory += (
            _DIRECTORY_ENTRY.pack(b"PK\x01\x02", 20, *common, 0, 0, 0, 0, len(before)) + path
        )
        before += _LOCAL_HEADER.pack(b"PK\x03\x04", *common) + path + data
    offset = len(before) + count * dtype.itemsize
    end = _END_RECORD.pack(
        b"PK\x05\x06", 0, 0, len(entries), len(entries), len(directory), offset, 0
    )
    return before, directory + end
