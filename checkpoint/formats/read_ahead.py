"""Have the disk fetch the next tensors while the processor works on these."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from olmo_hybrid.checkpoint.formats.tensors import StoredTensor

# Finding a smaller chunk costs about as much as reading it.
_SMALLEST_BYTES = 64 << 10
_PIECE_BYTES = 32 << 20
_MOST_BYTES = 4 << 30


@contextmanager
def reading_ahead(tensors: Iterable[StoredTensor]) -> Iterator[None]:
    """For the length of a block. What has not been fetched by its end is left."""
    ended = threading.Event()

    def fetch() -> None:
        left = _MOST_BYTES
        for tensor in tensors:
            for chunk in tensor.chunks:
                blob = chunk.view and chunk.view.blob
                start, size = (blob.start, blob.size) if blob else (chunk.start, chunk.length)
                for at in range(0, size, _PIECE_BYTES) if size >= _SMALLEST_BYTES else ():
                    if ended.is_set() or left <= 0:
                        return
                    tensor.folder.read_ahead(
                        chunk.file, start + at, length := min(_PIECE_BYTES, size - at)
                    )
                    left -= length

    threading.Thread(target=fetch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
