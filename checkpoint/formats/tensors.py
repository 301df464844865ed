"""A tensor that is stored as one or more chunks, and is read some rows at a time."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.archives import Archive, ArchiveTemplate
from olmo_hybrid.checkpoint.formats.blobs import Read, View, dense_strides
from olmo_hybrid.checkpoint.parallel import Task, run_tasks
from olmo_hybrid.checkpoint.storage.folders import Folder

Shape = tuple[int, ...]

# Reading any rows of a transposed chunk scans all its bytes, so read many rows at once.
_STRIDED_READ_BYTES = 32 << 20


@dataclass(slots=True)
class Chunk:
    """A block of a tensor, such as the part that one rank saved."""

    offsets: Shape
    """The index in the tensor of the block's first element."""
    shape: Shape
    file: str
    start: int = 0
    """The offset of the chunk's `torch.save` archive in the file."""
    length: int = 0
    """The size of that archive."""
    view: View | None = None
    """Where the values are. It is None until the archive has been opened."""


class StoredTensor:
    """A tensor in a checkpoint. Its values are read only on request.

    Args:
        name: The tensor's name, for messages.
        shape: The shape of the whole tensor.
        dtype: The stored dtype.
        chunks: Its chunks, which must cover it exactly once.
        folder: The folder of the chunks' files.
    """

    def __init__(
        self, name: str, shape: Shape, dtype: np.dtype, chunks: Iterable[Chunk], folder: Folder
    ) -> None:
        self.name = name
        self.shape = shape
        self.dtype = dtype
        self.folder = folder
        self.chunks = [chunk for chunk in chunks if 0 not in chunk.shape]
        self.chunks.sort(key=lambda chunk: chunk.offsets)
        if not covers_exactly(shape, [(chunk.offsets, chunk.shape) for chunk in self.chunks]):
            raise Refusal(
                "damaged_checkpoint",
                f"The chunks of {name} in {folder} overlap or leave gaps, so the checkpoint's "
                "index is damaged or its save was interrupted.",
                "Use a fresh copy or another step.",
            )
        self._first_rows = [chunk.offsets[0] if shape else 0 for chunk in self.chunks]
        self._max_chunk_rows = max((chunk.shape[0] for chunk in self.chunks if shape), default=0)
        self.is_flat = False
        """Whether it is stored flattened, so that only the config knows its real shape."""
        self._template: ArchiveTemplate | None = None
        self.row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self.nbytes = math.prod(shape) * dtype.itemsize

    def row_chunks(self, start: int, stop: int, multiple: int = 1) -> Iterator[tuple[int, int]]:
        """Split a range of rows into smaller ranges that are efficient to read.

        Args:
            start: The first row.
            stop: The row after the last.
            multiple: The number of rows in each range is a multiple of this.
        """
        chunks = self._chunks_in_rows(start, stop)
        is_strided = any(chunk.view and not chunk.view.is_row_major for chunk in chunks)
        read_bytes = _STRIDED_READ_BYTES if is_strided else self.folder.piece_bytes
        max_rows = max(1, read_bytes // self.row_bytes // multiple) * multiple
        boundaries = self._first_rows if multiple == 1 else []
        while start < stop:
            end = min(start + max_rows, stop)
            # End at a chunk boundary if possible, so that a small chunk takes only one read.
            index = bisect_right(boundaries, end)
            if end < stop and index and boundaries[index - 1] > start:
                end = boundaries[index - 1]
            yield start, end
            start = end

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the rows from `start` up to `stop`. Call `verify` later to check their CRC."""
        chunks = self._chunks_in_rows(start, stop)
        if len(chunks) == 1:
            return self._read_chunk(chunks[0], start, stop)

        # With many ranks, the rows are usually several small chunks, one after the other.
        row_shape = self.shape[1:]
        if all(
            start <= chunk.offsets[0] <= stop - chunk.shape[0]
            and chunk.shape[1:] == row_shape
            and self._is_small(chunk)
            for chunk in chunks
        ):
            data = b"".join(map(self._read_small, chunks))
            return np.frombuffer(data, self.dtype).reshape(stop - start, *row_shape)

        rows = np.empty((stop - start, *row_shape), self.dtype)
        for chunk in chunks:
            low = max(start, chunk.offsets[0])
            high = min(stop, chunk.offsets[0] + chunk.shape[0])
            index = [slice(low - start, high - start)]
            for offset, size in zip(chunk.offsets[1:], chunk.shape[1:], strict=True):
                index.append(slice(offset, offset + size))
            rows[tuple(index)] = self._read_chunk(chunk, low, high)
        return rows

    def read_all(self) -> np.ndarray:
        """Return the whole tensor, after checking its CRC."""
        values = self.read(0, self.shape[0])
        self.verify()
        return values

    def verify(self) -> None:
        """Check the CRC of every chunk that has been opened."""
        for blob in dict.fromkeys(chunk.view.blob for chunk in self.chunks if chunk.view):
            blob.verify()

    def locate(self, chunk: Chunk) -> View:
        """Return where a chunk's values are. The first call opens the chunk's archive."""
        if chunk.view is None:
            chunk.view = self._open(chunk, partial(self.folder.read, chunk.file), chunk.start)
        return chunk.view

    def _chunks_in_rows(self, start: int, stop: int) -> list[Chunk]:
        first = bisect_right(self._first_rows, start - self._max_chunk_rows)
        nearby = self.chunks[first : bisect_left(self._first_rows, stop)]
        return [chunk for chunk in nearby if chunk.offsets[0] + chunk.shape[0] > start]

    def _read_chunk(self, chunk: Chunk, start: int, stop: int) -> np.ndarray:
        start -= chunk.offsets[0]
        stop -= chunk.offsets[0]
        if stop - start < chunk.shape[0] or not self._is_small(chunk):
            return self.locate(chunk).rows(start, stop)
        return np.frombuffer(self._read_small(chunk), self.dtype).reshape(chunk.shape)

    def _is_small(self, chunk: Chunk) -> bool:
        return chunk.view is None and chunk.length <= self.folder.piece_bytes

    def _read_small(self, chunk: Chunk) -> bytes | memoryview:
        """Return all values of a small chunk with one read, after checking their CRC."""
        data = self.folder.read_bytes(chunk.file, chunk.start, chunk.length)
        # With hundreds of ranks, parsing each archive would take longer than reading it.
        template = self._template
        if template and template.shape == chunk.shape:
            stored = template.values(data)
            if stored:
                return stored
        self.folder.require_unchanged(chunk.file)
        whole = np.frombuffer(data, np.uint8)
        view = self._open(chunk, lambda offset, length: whole[offset : offset + length], 0)
        values = view.rows(0, chunk.shape[0])
        view.blob.verify()
        if values.flags.c_contiguous and values.nbytes == view.blob.size:
            self._template = ArchiveTemplate(data, view)
        return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data

    def _open(self, chunk: Chunk, source: Read, start: int) -> View:
        where = f"{self.name} in {self.folder}/{chunk.file}"
        archive = Archive(source, start, chunk.length, where)
        view = archive.view(archive.contents)
        if view.shape != chunk.shape or view.dtype != self.dtype:
            raise Refusal(
                "damaged_checkpoint",
                f"{where} is {view.dtype.name} {list(view.shape)}, but the index says "
                f"{self.dtype.name} {list(chunk.shape)}.",
                "Copy the whole checkpoint again.",
            )
        return view


class Reshaped(StoredTensor):
    """A view of a stored tensor in another shape, such as a flat weight in its real shape."""

    def __init__(self, base: StoredTensor, shape: Shape) -> None:
        # Share the base's chunks, so that `verify` covers what is read through this view.
        vars(self).update(vars(base))
        self._base = base
        self.shape = shape
        self.row_bytes = math.prod(shape[1:]) * base.dtype.itemsize

    def row_chunks(self, start: int, stop: int, multiple: int = 1) -> Iterator[tuple[int, int]]:
        max_rows = max(1, self.folder.piece_bytes // self.row_bytes // multiple) * multiple
        for row in range(start, stop, max_rows):
            yield row, min(row + max_rows, stop)

    def read(self, start: int, stop: int) -> np.ndarray:
        base = self._base
        shape = (stop - start, *self.shape[1:])
        first_byte = start * self.row_bytes
        nbytes = (stop - start) * self.row_bytes
        base_start = first_byte // base.row_bytes
        base_stop = (first_byte + nbytes + base.row_bytes - 1) // base.row_bytes
        chunks = base._chunks_in_rows(base_start, base_stop)

        # One row of the base may be a whole expert. If possible, read only the part that is needed.
        if (base_stop - base_start) * base.row_bytes > nbytes and len(chunks) == 1:
            view = base.locate(chunks[0])
            if view.strides == dense_strides(view.shape):
                offset_in_chunk = first_byte - chunks[0].offsets[0] * base.row_bytes
                data = view.blob.read(view.offset * self.dtype.itemsize + offset_in_chunk, nbytes)
                return data.view(self.dtype).reshape(shape)

        values = base.read(base_start, base_stop).reshape(-1)
        skip = (first_byte - base_start * base.row_bytes) // self.dtype.itemsize
        return values[skip : skip + math.prod(shape)].reshape(shape)


def reshaped(tensor: StoredTensor, shape: Shape) -> StoredTensor:
    """Return a view of a tensor in another shape with the same number of elements."""
    base = tensor._base if isinstance(tensor, Reshaped) else tensor
    return base if base.shape == shape else Reshaped(base, shape)


def whole_tensor(name: str, view: View, folder: Folder, file: str) -> StoredTensor:
    """Return a tensor that is stored as a single chunk at a known position."""
    chunk = Chunk((0,) * len(view.shape), view.shape, file, view=view)
    return StoredTensor(name, view.shape, view.dtype, [chunk], folder)


def at_least_1d(tensor: StoredTensor) -> StoredTensor:
    """Return a scalar as a tensor with one row, so that it can be read like any other."""
    if tensor.shape:
        return tensor
    (chunk,) = tensor.chunks
    view = replace(tensor.locate(chunk), shape=(1,), strides=(1,))
    return whole_tensor(tensor.name, view, tensor.folder, chunk.file)


def splice(name: str, shape: Shape, parts: list[StoredTensor], skip: int = 0) -> StoredTensor:
    """Return a view of the concatenated values of several tensors. Nothing is copied.

    Args:
        name: The new tensor's name.
        shape: The new tensor's shape.
        parts: Contiguous tensors that each have one chunk.
        skip: The number of elements to skip at the start.
    """
    row_size = math.prod(shape[1:])
    chunks = []
    next_row = 0
    for part in parts:
        view = part.locate(part.chunks[0])
        axes = zip(view.shape, view.strides, dense_strides(view.shape), strict=True)
        if any(size > 1 and stride != dense for size, stride, dense in axes):
            raise Refusal(
                "unsupported_format",
                f"{part.name} in {part.folder} is both fused and not contiguous.",
                "Load the model with transformers, and save it as safetensors.",
            )
        part_size = math.prod(part.shape)
        num_rows = min(max(part_size - skip, 0) // row_size, shape[0] - next_row)
        chunk_shape = (num_rows, *shape[1:])
        view = replace(
            view, shape=chunk_shape, offset=view.offset + skip, strides=dense_strides(chunk_shape)
        )
        offsets = (next_row,) + (0,) * len(shape[1:])
        chunks.append(Chunk(offsets, chunk_shape, part.chunks[0].file, view=view))
        next_row += num_rows
        skip = max(skip - part_size, 0)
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
    """Return the number of threads to use for reading these tensors."""
    nbytes = sum(tensor.nbytes for tensor in tensors)
    return tensors[0].folder.workers(nbytes, sum(len(tensor.chunks) for tensor in tensors))


def covers_exactly(shape: Shape, blocks: list[tuple[Shape, Shape]]) -> bool:
    """Return whether blocks cover a shape exactly once. Each block is its offsets and its sizes."""
    if any(len(offsets) != len(shape) or len(sizes) != len(shape) for offsets, sizes in blocks):
        return False
    if 0 in shape:
        return not blocks

    # Usually each block consists of whole rows, so it must start where the previous one stops.
    whole_rows = ((0,) * (len(shape) - 1), shape[1:])
    if shape and all((offsets[1:], sizes[1:]) == whole_rows for offsets, sizes in blocks):
        next_row = 0
        for start, num_rows in sorted((offsets[0], sizes[0]) for offsets, sizes in blocks):
            if start != next_row:
                return False
            next_row += num_rows
        return next_row == shape[0]

    # Count the corners of all blocks with alternating signs. They cancel with the corners of the
    # whole shape exactly if the blocks cover it once. Unlike comparing pairs, this is linear.
    split_axes = [
        axis
        for axis, size in enumerate(shape)
        if any(offsets[axis] or sizes[axis] != size for offsets, sizes in blocks)
    ]
    signs = [math.prod(choice) for choice in product((1, -1), repeat=len(split_axes))]
    corners: Counter[Shape] = Counter()

    def count_corners(offsets: Shape, sizes: Shape, factor: int) -> None:
        edges = [(offsets[axis], offsets[axis] + sizes[axis]) for axis in split_axes]
        for corner, sign in zip(product(*edges), signs, strict=True):
            corners[corner] += sign * factor

    for offsets, sizes in blocks:
        count_corners(offsets, sizes, 1)
    count_corners((0,) * len(shape), shape, -1)
    return not any(corners.values())
