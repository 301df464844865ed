"""Prefetch the next tensors from the disk while the CPU works on the current ones."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from olmo_hybrid.checkpoint.formats.tensors import StoredTensor

# For a smaller chunk, prefetching costs about as much as reading.
_MIN_CHUNK_BYTES = 64 << 10
_PIECE_BYTES = 32 << 20
_MAX_TOTAL_BYTES = 4 << 30


@contextmanager
def reading_ahead(tensors: Iterable[StoredTensor]) -> Iterator[None]:
    """Prefetch tensors on a background thread until the block ends."""
    stopped = threading.Event()
    threading.Thread(target=_prefetch, args=(tensors, stopped), daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def _prefetch(tensors: Iterable[StoredTensor], stopped: threading.Event) -> None:
    total = 0
    for tensor in tensors:
        for chunk in tensor.chunks:
            start = chunk.view.blob.start if chunk.view else chunk.start
            size = chunk.view.blob.size if chunk.view else chunk.length
            if size < _MIN_CHUNK_BYTES:
                continue
            for offset in range(0, size, _PIECE_BYTES):
                if stopped.is_set() or total >= _MAX_TOTAL_BYTES:
                    return
                length = min(_PIECE_BYTES, size - offset)
                tensor.folder.read_ahead(chunk.file, start + offset, length)
                total += length
