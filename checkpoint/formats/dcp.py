"""Read the index of a distributed checkpoint (`.metadata`), from OLMo-core's writer or torch's."""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

from ..errors import Refusal, brief
from ..storage.folders import Folder, check_relative
from .archives import MALFORMED, counts
from .dtypes import DTYPES
from .pickles import read_pickle
from .tensors import Chunk, StoredTensor

INDEX = ".metadata"
MAIN = ".main"
"""Ends the key of a weight that `OLMoDDPTrainModule` saved as its optimizer holds it: flat."""
MAX_INDEX_BYTES = 512 << 20

TORCH = "torch.distributed.checkpoint.metadata."
OLMO_STORAGE_INFO = "olmo_core.distributed.checkpoint.filesystem._StorageInfo"

_METADATA_CLASSES = (
    "Metadata MetadataIndex StorageMeta TensorProperties _MEM_FORMAT_ENCODING "
    "TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata"
)
_TORCH_NAMES = (
    "Size serialization._get_layout distributed.checkpoint.filesystem._StorageInfo "
    "float16 float32 float64 bfloat16 float8_e4m3fn float8_e5m2 int8 int16 int32 int64 uint8 bool"
)
_ALLOWED = {
    OLMO_STORAGE_INFO,
    "collections.OrderedDict",
    *(TORCH + name for name in _METADATA_CLASSES.split()),
    *(f"torch.{name}" for name in _TORCH_NAMES.split()),
    *(f"pathlib{part}.{kind}Path" for part in ("", "._local") for kind in ("Posix", "Windows")),
}
_NOWHERE = ("", 0, 0)

Select = Callable[[Iterable[str]], dict[str, str]]
"""Picks the stored keys to read, and names each."""


def read_index(
    folder: Folder, index: bytes, select: Select
) -> tuple[dict[str, StoredTensor], dict[str, int]]:
    """The selected tensors, and the size that each file holding a part of them must have."""
    where = f"{folder}/{INDEX}"
    collecting = gc.isenabled()
    # Millions of small objects would have the collector walk them all again and again.
    gc.disable()
    try:
        metadata = read_pickle(index, _ALLOWED, where).state
        # A pickle can repeat one chunk for two bytes; a real one takes over a hundred.
        entries = (entry.state or {} for entry in metadata["state_dict_metadata"].values())
        if sum(len(entry.get("chunks", ())) for entry in entries) > len(index) // 16:
            raise ValueError
        return _tensors(folder, metadata, select, where)
    except MALFORMED:
        raise Refusal(
            f"{where} is damaged, or is not a checkpoint's index. Copy it again."
        ) from None
    finally:
        if collecting:
            gc.enable()


def _tensors(
    folder: Folder, metadata: dict[str, Any], select: Select, where: str
) -> tuple[dict[str, StoredTensor], dict[str, int]]:
    entries = metadata["state_dict_metadata"]
    names = select(k for k, v in entries.items() if v.name == TORCH + "TensorStorageMetadata")
    places: dict[tuple, Any] = {}
    extents = defaultdict(list)
    for index, info in metadata["storage_data"].items():
        key, stored = index.state["fqn"], info.state
        file, start, length = stored["relative_path"], stored["offset"], stored["length"]
        if (type(key), type(file), type(start), type(length)) != (str, str, int, int):
            raise TypeError
        extents[file].append((start, start + length))
        if key in names:
            if stored.get("transform_descriptors"):
                raise Refusal(f"{key} in {folder} is compressed. Save it without DCP extensions.")
            places[key, counts(index.state["offset"])] = (file, *counts((start, length)))
    for file in extents:
        check_relative(file, where)

    tensors = {}
    for key, name in names.items():
        entry = entries[key].state
        properties = entry["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        dtype = dtype.removeprefix("torch.")
        if dtype not in DTYPES:
            raise Refusal(f"{key} is stored as {brief(dtype)}. Save it as {', '.join(DTYPES)}.")
        boxes = [(counts(c.state["offsets"]), counts(c.state["sizes"])) for c in entry["chunks"]]
        chunks = [
            Chunk(at, box, *places.get((key, at), _NOWHERE)) for at, box in boxes if 0 not in box
        ]
        tensors[name] = StoredTensor(name, counts(entry["size"]), DTYPES[dtype], chunks, folder)
        tensors[name].is_flat = key.endswith(MAIN)
        if any(chunk.length < math.prod(chunk.shape) * DTYPES[dtype].itemsize for chunk in chunks):
            raise Refusal(f"{where} is damaged: it lists too few bytes for {key}. Copy it again.")

    sizes = {}
    for file in sorted({chunk.file for tensor in tensors.values() for chunk in tensor.chunks}):
        spans = sorted(extents[file])
        # One flipped bit in a file name points at another rank's chunk, whose own CRC is sound.
        if any(earlier[1] > later[0] for earlier, later in pairwise(spans)):
            raise Refusal(f"{where} is damaged: chunks overlap in {file}. Copy it again.")
        sizes[file] = spans[-1][1]
    return tensors, sizes
