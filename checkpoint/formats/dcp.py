"""Read the index of a distributed checkpoint (`.metadata`), from OLMo-core's writer or torch's."""

import gc
import math
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.formats.archives import counts
from olmo_hybrid.checkpoint.formats.dtypes import DTYPES
from olmo_hybrid.checkpoint.formats.index_runs import Places, Runs
from olmo_hybrid.checkpoint.formats.pickles import MALFORMED, read_pickle
from olmo_hybrid.checkpoint.formats.tensors import Chunk, StoredTensor
from olmo_hybrid.checkpoint.storage.folders import Folder, check_relative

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
        metadata = read_pickle(index, _ALLOWED, where, Runs(index, _ALLOWED)).state
        # A pickle can repeat one chunk for two bytes; a real one takes over a hundred.
        entries = (entry.state or {} for entry in metadata["state_dict_metadata"].values())
        if sum(len(entry.get("chunks", ())) for entry in entries) > len(index) // 16:
            raise ValueError
        return _tensors(folder, metadata, select, where)
    except MALFORMED:
        raise Refusal(
            "damaged_checkpoint",
            f"{where} is damaged, or is not a checkpoint's index. Copy it again.",
        ) from None
    finally:
        if collecting:
            gc.enable()


def _tensors(
    folder: Folder, metadata: dict[str, Any], select: Select, where: str
) -> tuple[dict[str, StoredTensor], dict[str, int]]:
    entries = metadata["state_dict_metadata"]
    names = select(k for k, v in entries.items() if v.name == TORCH + "TensorStorageMetadata")
    table = _storage_table(metadata["storage_data"], names, folder)
    for file in (files := dict.fromkeys(table.files)):
        check_relative(file, where)
    sound: dict[int, tuple[int, ...]] = {}

    def checked(values: Any) -> tuple[int, ...]:
        """Many chunks share one offset or shape."""
        return sound.get(id(values)) or sound.setdefault(id(values), counts(values))

    rows: dict[str, dict[tuple, int]] = {key: {} for key in names}
    for row, key in enumerate(table.keys):
        if key in rows:
            rows[key][checked(table.offsets[row])] = row

    def chunk(stored: Any, own: dict[tuple, int]) -> Chunk:
        at, box = checked(stored.state["offsets"]), checked(stored.state["sizes"])
        if (row := own.get(at)) is None:
            return Chunk(at, box, "")
        return Chunk(at, box, table.files[row], table.starts[row], table.lengths[row])

    tensors = {}
    for key, name in names.items():
        entry = entries[key].state
        properties = entry["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        dtype = dtype.removeprefix("torch.")
        if dtype not in DTYPES:
            raise Refusal(
                "unsupported_dtype",
                f"{key} is stored as {shorten(dtype)}. Save it as {', '.join(DTYPES)}.",
            )
        own = rows.pop(key)
        chunks = [chunk(stored, own) for stored in entry["chunks"]]
        tensors[name] = StoredTensor(name, counts(entry["size"]), DTYPES[dtype], chunks, folder)
        tensors[name].is_flat = key.endswith(MAIN)
        if any(chunk.length < math.prod(chunk.shape) * DTYPES[dtype].itemsize for chunk in chunks):
            raise Refusal(
                "damaged_checkpoint",
                f"{where} is damaged: it lists too few bytes for {key}. Copy it again.",
            )

    used = sorted({chunk.file for tensor in tensors.values() for chunk in tensor.chunks})
    return tensors, _file_sizes(table, list(files), used, where)


def _storage_table(stored: dict[Any, Any], names: Container[str], folder: Folder) -> Places:
    table = Places()
    for index, info in stored.items():
        if type(index) is Places:
            for name, column in vars(index).items():
                getattr(table, name).extend(column)
            continue
        key, place = index.state["fqn"], info.state
        if type(key) is str and key in names and place.get("transform_descriptors"):
            raise Refusal(
                "unsupported_format",
                f"{key} in {folder} is compressed. Save it without DCP extensions.",
            )
        extent = counts((place["offset"], place["length"]))
        table.add(key, index.state.get("offset"), place["relative_path"], *extent)
    # Hashing anything else might recurse without bound.
    if {*map(type, table.keys), *map(type, table.files)} - {str}:
        raise TypeError
    return table


def _file_sizes(table: Places, files: list[str], used: list[str], where: str) -> dict[str, int]:
    numbers = {file: number for number, file in enumerate(files)}
    owners = np.fromiter(map(numbers.__getitem__, table.files), np.int64)
    starts, lengths = np.array(table.starts), np.array(table.lengths)
    if min(starts.min(initial=0), lengths.min(initial=0)) < 0:
        raise ValueError
    order = np.lexsort((lengths, starts, owners))
    owners, starts, ends = owners[order], starts[order], (starts + lengths)[order]
    # One flipped bit in a file name points at another rank's chunk, whose own CRC is sound.
    clashes = owners[1:][(owners[1:] == owners[:-1]) & (ends[:-1] > starts[1:])]
    if overlapping := {files[number] for number in set(clashes.tolist())}.intersection(used):
        raise Refusal(
            "damaged_checkpoint",
            f"{where} is damaged: chunks overlap in {min(overlapping)}. Copy it again.",
        )
    lasts = np.searchsorted(owners, [numbers[file] for file in used], side="right") - 1
    return dict(zip(used, ends[lasts].tolist(), strict=True))
