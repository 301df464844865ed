"""Write a distributed checkpoint that OLMo-core loads, piece by piece."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from zlib_ng.zlib_ng import crc32

from olmo_hybrid.checkpoint.formats.archives import frame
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
class _Slot:
    """Where one chunk goes."""

    offsets: Shape
    shape: Shape
    first_byte: int
    nbytes: int
    file: str
    start: int
    data_start: int
    length: int
    pieces: dict[int, tuple[int, int]] = field(default_factory=dict)

    def crc(self) -> int:
        return joined_crc(self.pieces, self.nbytes, lambda _, length: np.zeros(length, np.uint8))


class DcpWriter(TensorWriter):
    def __init__(self, shapes: dict[str, Shape], dtype: np.dtype) -> None:
        self._shapes, self._dtype = shapes, dtype
        self.dtypes = dict.fromkeys(shapes, dtype)
        self._slots: dict[str, list[_Slot]] = {name: [] for name in shapes}
        self._file_sizes: dict[str, int] = {}
        number = size = 0
        for name, shape in shapes.items():
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            height = max(1, _CHUNK_BYTES // row_bytes)
            for row in range(0, shape[0], height):
                if size > _FILE_BYTES:
                    number, size = number + 1, 0
                box = (min(height, shape[0] - row), *shape[1:])
                before, after = frame(box, dtype, crc=0)
                file, nbytes = f"__0_{number}.distcp", box[0] * row_bytes
                length = len(before) + nbytes + len(after)
                offsets = (row,) + (0,) * len(shape[1:])
                self._slots[name].append(
                    _Slot(
                        offsets,
                        box,
                        row * row_bytes,
                        nbytes,
                        file,
                        size,
                        size + len(before),
                        length,
                    )
                )
                self._file_sizes[file] = size = size + length
        self.nbytes = sum(self._file_sizes.values())
        self.files = [INDEX, *(f"{WEIGHTS_FOLDER}/{file}" for file in (INDEX, *self._file_sizes))]

    def create(self, folder: Path) -> None:
        self._folder = folder / WEIGHTS_FOLDER
        self._folder.mkdir()
        for file, size in self._file_sizes.items():
            create_file(self._folder / file, size)
        (self._folder / INDEX).write_bytes(self._index(prefix=""))
        # The Trainer takes a folder for a checkpoint only if it has trainer state or its own index.
        (folder / INDEX).write_bytes(self._index(prefix=f"{WEIGHTS_FOLDER}/"))

    def write(self, name: str, offset: int, data: memoryview) -> None:
        for slot, within, start, stop in self._parts(name, offset, len(data)):
            slot.pieces[within] = (stop - start, crc32(data[start:stop]))
            write_at(self._folder / slot.file, slot.data_start + within, data[start:stop])

    def read(self, name: str, offset: int, length: int) -> np.ndarray:
        """Bytes that have been written."""
        parts = [
            np.fromfile(
                self._folder / slot.file, np.uint8, stop - start, offset=slot.data_start + within
            )
            for slot, within, start, stop in self._parts(name, offset, length)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def start_over(self) -> None:
        """Before all is written again, perhaps in other pieces."""
        for slots in self._slots.values():
            for slot in slots:
                slot.pieces.clear()

    def _parts(self, name: str, offset: int, length: int) -> Iterator[tuple[_Slot, int, int, int]]:
        """Each slot that some bytes fall in, where in it, and which of those bytes."""
        slots, done = self._slots[name], 0
        while done < length:
            slot = slots[bisect_right(slots, offset + done, key=lambda slot: slot.first_byte) - 1]
            within = offset + done - slot.first_byte
            yield slot, within, done, (done := min(length, done + slot.nbytes - within))

    def finish(self) -> None:
        for slots in self._slots.values():
            for slot in slots:
                before, after = frame(slot.shape, self._dtype, slot.crc())
                write_at(self._folder / slot.file, slot.start, before)
                write_at(self._folder / slot.file, slot.data_start + slot.nbytes, after)

    def _index(self, prefix: str) -> bytes:
        layout = Record("torch.serialization._get_layout", ("torch.strided",))
        contiguous = Record(TORCH + "_MEM_FORMAT_ENCODING", (0,))
        dtype = Name(f"torch.{self._dtype.name}")
        properties = Record(
            TORCH + "TensorProperties", state=(dtype, layout, False, contiguous, False)
        )
        tensors, storage = {}, {}
        for name, slots in self._slots.items():
            key = f"model.{name}"
            chunks = [
                _object(
                    "ChunkStorageMetadata", offsets=_size(slot.offsets), sizes=_size(slot.shape)
                )
                for slot in slots
            ]
            size = _size(self._shapes[name])
            tensors[key] = _object(
                "TensorStorageMetadata", properties=properties, size=size, chunks=chunks
            )
            for number, slot in enumerate(slots):
                place = {
                    "relative_path": prefix + slot.file,
                    "offset": slot.start,
                    "length": slot.length,
                }
                index = _object("MetadataIndex", fqn=key, offset=_size(slot.offsets), index=number)
                storage[index] = Record(OLMO_STORAGE_INFO, state=place)
        paths = {f"model.{name}": ("model", name) for name in self._slots}
        return write_pickle(
            _object(
                "Metadata", state_dict_metadata=tensors, planner_data=paths, storage_data=storage
            )
        )


def _object(kind: str, **state: object) -> Record:
    return Record(TORCH + kind, state=state)


def _size(shape: Shape) -> Record:
    return Record("torch.Size", (shape,))
