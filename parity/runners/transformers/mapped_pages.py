"""Give back the pages of memory-mapped weights once they have been used."""

import ctypes
import mmap
import re
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

_SMAPS = Path("/proc/self/smaps")
_MAPPING = re.compile(
    r"^([0-9a-f]+)-([0-9a-f]+) \S+ \S+ \S+ (\d+).*?^Anonymous: +(\d+)", re.M | re.S
)


class MappedPages:
    """Only Linux says what is mapped. Elsewhere the system reclaims pages as it needs them."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        # Holding the tensors keeps their mappings, and so these addresses, from being reused.
        self._tensors = [tensor.data for tensor in tensors]
        self._ranges = []
        addresses = [tensor.data_ptr() for tensor in self._tensors]
        for found in _MAPPING.finditer(
            _SMAPS.read_text(errors="replace") if _SMAPS.exists() else ""
        ):
            start, end = int(found[1], 16), int(found[2], 16)
            # Dropping a page that no file backs, or that was written to, would lose its contents.
            if found[3] != "0" and found[4] == "0" and any(start <= at < end for at in addresses):
                self._ranges.append((start, end - start))

    def release(self) -> None:
        for start, size in self._ranges:
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED
            )
