"""Write a distributed checkpoint that OLMo-core can load."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from zlib_ng.zlib_ng import crc32

from olmo_hybrid.checkpoint.formats.archives import archive_wrapping
from olmo_hybrid.checkpoint.formats.blobs import joined_crc
from olmo_hybrid.checkpoint.formats.dcp import INDEX, OLMO_STORAGE_INFO, TORCH
from olmo_hybrid.checkpoint.formats.pickles import Name, Record, write_pickle
from olmo_hybrid.checkpoint.formats.tensors import Shape
from olmo_hybrid.checkpoint.storage.writers import TensorWriter, create_file, write_at

WEIGHTS_FOLDER = "model_and_optim"

# OLMo-core's loader holds a whole chunk for each of its threads, on every rank that needs a part.
_CHUNK_BYTES = 64 << 20
_FILE_BYTES = 2 << 30


@dataclass
class _ChunkLayout:
    """The position of one chunk in its tensor and in its file."""

    offsets: Shape
    shape: Shape
    first_byte: int
    """The byte offset of its values in the tensor."""
    nbytes: int
    file: str
    start: int
    """The offset of its archive in the file."""
    data_start: int
    """The offset of its values in the file."""
    length: int
    """The size of its archive."""
    pieces: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The length and the CRC of each piece that has been written, by its offset."""

    def crc(self) -> int:
        return joined_crc(self.pieces, self.nbytes, lambda _, length: np.zeros(length, np.uint8))


class DcpWriter(TensorWriter):
    """Writes a step folder's weights as a distributed checkpoint of one rank.

    Args:
        shapes: The shape of each tensor, by its name without `model.`.
        dtype: The dtype of all tensors.
    """

    def __init__(self, shapes: dict[str, Shape], dtype: np.dtype) -> None:
        self._shapes = shapes
        self._dtype = dtype
        self.dtypes = dict.fromkeys(shapes, dtype)
        self._chunks: dict[str, list[_ChunkLayout]] = {name: [] for name in shapes}
        self._file_sizes: dict[str, int] = {}
        file_number = 0
        file_size = 0
        for name, shape in shapes.items():
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            rows_per_chunk = max(1, _CHUNK_BYTES // row_bytes)
            for row in range(0, shape[0], rows_per_chunk):
                if file_size > _FILE_BYTES:
                    file_number += 1
                    file_size = 0
                chunk_shape = (min(rows_per_chunk, shape[0] - row), *shape[1:])
                nbytes = chunk_shape[0] * row_bytes
                before, after = archive_wrapping(chunk_shape, dtype, crc=0)
                chunk = _ChunkLayout(
                    offsets=(row,) + (0,) * len(shape[1:]),
                    shape=chunk_shape,
                    first_byte=row * row_bytes,
                    nbytes=nbytes,
                    file=f"__0_{file_number}.distcp",
                    start=file_size,
                    data_start=file_size + len(before),
                    length=len(before) + nbytes + len(after),
                )
                self._chunks[name].append(chunk)
                file_size += chunk.length
                self._file_sizes[chunk.file] = file_size
        self.nbytes = sum(self._file_sizes.values())
        self.files = [INDEX, *(f"{WEIGHTS_FOLDER}/{file}" for file in (INDEX, *self._file_sizes))]

    def create(self, folder: Path) -> None:
        self._folder = folder / WEIGHTS_FOLDER
        self._folder.mkdir()
        for file, size in self._file_sizes.items():
            create_file(self._folder / file, size)
        (self._folder / INDEX).write_bytes(self._index(prefix=""))
        # The Trainer accepts a folder only if it has trainer state or an index of its own.
        (folder / INDEX).write_bytes(self._index(prefix=f"{WEIGHTS_FOLDER}/"))

    def write(self, name: str, offset: int, data: memoryview) -> None:
        for chunk, offset_in_chunk, start, stop in self._parts(name, offset, len(data)):
            chunk.pieces[offset_in_chunk] = (stop - start, crc32(data[start:stop]))
            write_at(
                self._folder / chunk.file, chunk.data_start + offset_in_chunk, data[start:stop]
            )

    def read(self, name: str, offset: int, length: int) -> np.ndarray:
        """Read back bytes of a tensor that have been written."""
        parts = []
        for chunk, offset_in_chunk, start, stop in self._parts(name, offset, length):
            path = self._folder / chunk.file
            parts.append(
                np.fromfile(path, np.uint8, stop - start, offset=chunk.data_start + offset_in_chunk)
            )
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def start_over(self) -> None:
        """Forget all checksums. Call this before everything is written again."""
        for chunks in self._chunks.values():
            for chunk in chunks:
                chunk.pieces.clear()

    def _parts(
        self, name: str, offset: int, length: int
    ) -> Iterator[tuple[_ChunkLayout, int, int, int]]:
        """Split a range of a tensor's bytes between its chunks.

        Yield each chunk, the offset in that chunk, and the start and stop within the range.
        """
        chunks = self._chunks[name]
        start = 0
        while start < length:
            index = bisect_right(chunks, offset + start, key=lambda chunk: chunk.first_byte) - 1
            chunk = chunks[index]
            offset_in_chunk = offset + start - chunk.first_byte
            stop = min(length, start + chunk.nbytes - offset_in_chunk)
            yield chunk, offset_in_chunk, start, stop
            start = stop

    def finish(self) -> None:
        for chunks in self._chunks.values():
            for chunk in chunks:
                before, after = archive_wrapping(chunk.shape, self._dtype, chunk.crc())
                write_at(self._folder / chunk.file, chunk.start, before)
                write_at(self._folder / chunk.file, chunk.data_start + chunk.nbytes, after)

    def _index(self, prefix: str) -> bytes:
        """Return the `.metadata` file. `prefix` is put before the name of each shard."""
        layout = Record("torch.serialization._get_layout", ("torch.strided",))
        contiguous = Record(TORCH + "_MEM_FORMAT_ENCODING", (0,))
        dtype = Name(f"torch.{self._dtype.name}")
        properties = Record(
            TORCH + "TensorProperties", state=(dtype, layout, False, contiguous, False)
        )
        tensors = {}
        storage = {}
        for name, chunks in self._chunks.items():
            key = f"model.{name}"
            chunk_records = [
                _metadata_record(
                    "ChunkStorageMetadata",
                    offsets=_torch_size(chunk.offsets),
                    sizes=_torch_size(chunk.shape),
                )
                for chunk in chunks
            ]
            size = _torch_size(self._shapes[name])
            tensors[key] = _metadata_record(
                "TensorStorageMetadata", properties=properties, size=size, chunks=chunk_records
            )
            for number, chunk in enumerate(chunks):
                storage_info = {
                    "relative_path": prefix + chunk.file,
                    "offset": chunk.start,
                    "length": chunk.length,
                }
                index = _metadata_record(
                    "MetadataIndex", fqn=key, offset=_torch_size(chunk.offsets), index=number
                )
                storage[index] = Record(OLMO_STORAGE_INFO, state=storage_info)
        paths = {f"model.{name}": ("model", name) for name in self._chunks}
        return write_pickle(
            _metadata_record(
                "Metadata", state_dict_metadata=tensors, planner_data=paths, storage_data=storage
            )
        )


def _metadata_record(kind: str, **state: object) -> Record:
    return Record(TORCH + kind, state=state)


def _torch_size(shape: Shape) -> Record:
    return Record("torch.Size", (shape,))
