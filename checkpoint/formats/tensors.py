"""A stored tensor: chunks that tile it, read a band of rows at a time."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.archives import Archive, Framing
from olmo_hybrid.checkpoint.formats.blobs import Read, View, dense_strides
from olmo_hybrid.checkpoint.parallel import Task, run_tasks
from olmo_hybrid.checkpoint.storage.folders import Folder

Shape = tuple[int, ...]

# Each band of a transposed chunk passes over all of its bytes, so those bands must be few.
_STRIDED_BAND_BYTES = 32 << 20


@dataclass(slots=True)
class Chunk:
    offsets: Shape
    shape: Shape
    file: str
    start: int = 0
    length: int = 0
    """With `start`, the archive within the file, while the view is still to be found."""
    view: View | None = None


class StoredTensor:
    def __init__(
        self, name: str, shape: Shape, dtype: np.dtype, chunks: Iterable[Chunk], folder: Folder
    ) -> None:
        self.name, self.shape, self.dtype, self.folder = name, shape, dtype, folder
        self.chunks = sorted((c for c in chunks if 0 not in c.shape), key=lambda c: c.offsets)
        if not tiles(shape, [(chunk.offsets, chunk.shape) for chunk in self.chunks]):
            raise Refusal(
                "damaged_checkpoint",
                f"The chunks of {name} in {folder} overlap or leave gaps, so the checkpoint's "
                "index is damaged or its save was cut short. Use a fresh copy or another step.",
            )
        self._first_rows = [chunk.offsets[0] if shape else 0 for chunk in self.chunks]
        self._tallest = max((chunk.shape[0] for chunk in self.chunks if shape), default=0)
        self.is_flat = False
        """Stored without its shape, which only the config knows."""
        self._framing: Framing | None = None
        self.row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self.nbytes = math.prod(shape) * dtype.itemsize

    def row_chunks(self, start: int, stop: int, multiple: int = 1) -> Iterator[tuple[int, int]]:
        """Cut rows into bands that are cheap to read, each a multiple of `multiple` rows."""
        strided = any(
            chunk.view and not chunk.view.by_rows for chunk in self._touching(start, stop)
        )
        size = _STRIDED_BAND_BYTES if strided else self.folder.piece_bytes
        height = max(1, size // self.row_bytes // multiple) * multiple
        edges = self._first_rows if multiple == 1 else []
        while start < stop:
            end = min(start + height, stop)
            # Ending on a chunk's edge lets small chunks be read whole, in one go.
            index = bisect_right(edges, end)
            if end < stop and index and edges[index - 1] > start:
                end = edges[index - 1]
            yield start, end
            start = end

    def read(self, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop`. They are not known to be intact until `verify` returns."""
        chunks = self._touching(start, stop)
        if len(chunks) == 1:
            return self._read_chunk(chunks[0], start, stop)
        if all(
            start <= c.offsets[0] <= stop - c.shape[0]
            and c.shape[1:] == self.shape[1:]
            and self._is_small(c)
            for c in chunks
        ):
            data = b"".join(map(self._read_small, chunks))
            return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])
        band = np.empty((stop - start, *self.shape[1:]), self.dtype)
        for chunk in chunks:
            low, high = max(start, chunk.offsets[0]), min(stop, chunk.offsets[0] + chunk.shape[0])
            across = (
                slice(o, o + n) for o, n in zip(chunk.offsets[1:], chunk.shape[1:], strict=True)
            )
            band[(slice(low - start, high - start), *across)] = self._read_chunk(chunk, low, high)
        return band

    def read_all(self) -> np.ndarray:
        values = self.read(0, self.shape[0])
        self.verify()
        return values

    def verify(self) -> None:
        """Check the CRC of every chunk that has been opened."""
        for blob in dict.fromkeys(chunk.view.blob for chunk in self.chunks if chunk.view):
            blob.verify()

    def locate(self, chunk: Chunk) -> View:
        if chunk.view is None:
            chunk.view = self._open(chunk, partial(self.folder.read, chunk.file), chunk.start)
        return chunk.view

    def _touching(self, start: int, stop: int) -> list[Chunk]:
        first = bisect_right(self._first_rows, start - self._tallest)
        nearby = self.chunks[first : bisect_left(self._first_rows, stop)]
        return [chunk for chunk in nearby if chunk.offsets[0] + chunk.shape[0] > start]

    def _read_chunk(self, chunk: Chunk, start: int, stop: int) -> np.ndarray:
        start, stop = start - chunk.offsets[0], stop - chunk.offsets[0]
        if stop - start < chunk.shape[0] or not self._is_small(chunk):
            return self.locate(chunk).rows(start, stop)
        return np.frombuffer(self._read_small(chunk), self.dtype).reshape(chunk.shape)

    def _is_small(self, chunk: Chunk) -> bool:
        return chunk.view is None and chunk.length <= self.folder.piece_bytes

    def _read_small(self, chunk: Chunk) -> bytes | memoryview:
        """All of its values, checked, in one read."""
        data, framing = self.folder.read_bytes(chunk.file, chunk.start, chunk.length), self._framing
        # With hundreds of ranks, parsing each archive would take longer than reading it.
        if framing and framing.shape == chunk.shape and (known := framing.values(data)):
            return known
        self.folder.require_unchanged(chunk.file)
        whole = np.frombuffer(data, np.uint8)
        view = self._open(chunk, lambda offset, length: whole[offset : offset + length], 0)
        values = view.rows(0, chunk.shape[0])
        view.blob.verify()
        if values.flags.c_contiguous and values.nbytes == view.blob.size:
            self._framing = Framing(data, view)
        return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data

    def _open(self, chunk: Chunk, source: Read, start: int) -> View:
        where = f"{self.name} in {self.folder}/{chunk.file}"
        archive = Archive(source, start, chunk.length, where)
        view = archive.view(archive.contents)
        if view.shape != chunk.shape or view.dtype != self.dtype:
            raise Refusal(
                "damaged_checkpoint",
                f"{where} is {view.dtype.name} {list(view.shape)}, but the index says "
                f"{self.dtype.name} {list(chunk.shape)}. Copy the whole checkpoint again.",
            )
        return view


class Reshaped(StoredTensor):
    """The values of another tensor in another shape, such as a flat one's in its true shape."""

    def __init__(self, base: StoredTensor, shape: Shape) -> None:
        vars(self).update(vars(base), shape=shape)
        self._base, self.row_bytes = base, math.prod(shape[1:]) * base.dtype.itemsize

    def row_chunks(self, start: int, stop: int, multiple: int = 1) -> Iterator[tuple[int, int]]:
        height = max(1, self.folder.piece_bytes // self.row_bytes // multiple) * multiple
        return ((row, min(row + height, stop)) for row in range(start, stop, height))

    def read(self, start: int, stop: int) -> np.ndarray:
        base, first, last = self._base, start * self.row_bytes, stop * self.row_bytes
        low, high = first // base.row_bytes, -(-last // base.row_bytes)
        chunks, shape = base._touching(low, high), (stop - start, *self.shape[1:])
        # One of the base's rows may be a whole expert, of which only a part is wanted.
        if (high - low) * base.row_bytes > last - first and len(chunks) == 1:
            view = base.locate(chunks[0])
            if view.strides == dense_strides(view.shape):
                at = (
                    view.offset * self.dtype.itemsize
                    + first
                    - chunks[0].offsets[0] * base.row_bytes
                )
                return view.blob.read(at, last - first).view(self.dtype).reshape(shape)
        skip = (first - low * base.row_bytes) // self.dtype.itemsize
        return base.read(low, high).reshape(-1)[skip : skip + math.prod(shape)].reshape(shape)


def reshaped(tensor: StoredTensor, shape: Shape) -> StoredTensor:
    base = tensor._base if isinstance(tensor, Reshaped) else tensor
    return base if base.shape == shape else Reshaped(base, shape)


def whole_tensor(name: str, view: View, folder: Folder, file: str) -> StoredTensor:
    chunk = Chunk((0,) * len(view.shape), view.shape, file, view=view)
    return StoredTensor(name, view.shape, view.dtype, [chunk], folder)


def splice(name: str, shape: Shape, parts: list[StoredTensor], skip: int = 0) -> StoredTensor:
    """A tensor of `shape` laid over dense one-chunk tensors end to end, `skip` elements in."""
    row, chunks, filled = math.prod(shape[1:]), [], 0
    for part in parts:
        view, count = part.locate(part.chunks[0]), math.prod(part.shape)
        axes = zip(view.shape, view.strides, dense_strides(view.shape), strict=True)
        if any(size > 1 and stride != dense for size, stride, dense in axes):
            raise Refusal(
                "unsupported_format",
                f"{part.name} in {part.folder} is both fused and not contiguous. "
                "Load the model with transformers, and save it as safetensors.",
            )
        rows = min(max(count - skip, 0) // row, shape[0] - filled)
        box = (rows, *shape[1:])
        view = replace(view, shape=box, offset=view.offset + skip, strides=dense_strides(box))
        chunks.append(Chunk((filled,) + (0,) * len(shape[1:]), box, part.chunks[0].file, view=view))
        filled, skip = filled + rows, max(skip - count, 0)
    return StoredTensor(name, shape, parts[0].dtype, chunks, parts[0].folder)


def locate_large_chunks(tensors: list[StoredTensor]) -> None:
    """Open the chunks that will be read in several pieces, before those reads need them."""
    tasks = (
        Task(partial(tensor.locate, chunk))
        for tensor in tensors
        for chunk in tensor.chunks
        if chunk.view is None and chunk.length > tensor.folder.piece_bytes
    )
    run_tasks(tasks, workers_for(tensors))


def verify_all(tensors: Iterable[StoredTensor], workers: int) -> None:
    """Check the CRC of every opened chunk, only once where several tensors share a storage."""
    blobs = (chunk.view.blob for tensor in tensors for chunk in tensor.chunks if chunk.view)
    run_tasks((Task(blob.verify) for blob in dict.fromkeys(blobs)), workers)


def main_dtype(tensors: dict[str, StoredTensor]) -> str:
    """Return the name of the dtype that holds the most values."""
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype.name] += tensor.nbytes // tensor.dtype.itemsize
    return max(sizes, key=lambda name: sizes[name], default="float32")


def workers_for(tensors: list[StoredTensor]) -> int:
    nbytes = sum(tensor.nbytes for tensor in tensors)
    return tensors[0].folder.workers(nbytes, sum(len(tensor.chunks) for tensor in tensors))


def tiles(shape: Shape, boxes: list[tuple[Shape, Shape]]) -> bool:
    """Whether boxes, each its offsets and sizes, cover a shape exactly once. Takes linear time.

    They do just when their corners, counted with alternating signs, cancel to the shape's own.
    """
    if any(len(offsets) != len(shape) or len(sizes) != len(shape) for offsets, sizes in boxes):
        return False
    if 0 in shape:
        return not boxes
    across = ((0,) * (len(shape) - 1), shape[1:])
    if shape and all((offsets[1:], sizes[1:]) == across for offsets, sizes in boxes):
        row_chunks = sorted((offsets[0], offsets[0] + sizes[0]) for offsets, sizes in boxes)
        return [0, *(stop for _, stop in row_chunks)] == [
            *(start for start, _ in row_chunks),
            shape[0],
        ]
    cut = [a for a, n in enumerate(shape) if any(at[a] or sizes[a] != n for at, sizes in boxes)]
    corners: Counter[Shape] = Counter()
    signs = [math.prod(choice) for choice in product((1, -1), repeat=len(cut))]
    for offsets, sizes, weight in [*((*box, 1) for box in boxes), ((0,) * len(shape), shape, -1)]:
        edges = [(offsets[axis], offsets[axis] + sizes[axis]) for axis in cut]
        for corner, sign in zip(product(*edges), signs, strict=True):
            corners[corner] += sign * weight
    return not any(corners.values())
