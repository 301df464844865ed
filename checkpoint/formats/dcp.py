"""Read the index of a distributed checkpoint (`.metadata`), from OLMo-core's writer or torch's."""

import gc
import math
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.formats.archives import checked_sizes
from olmo_hybrid.checkpoint.formats.dtypes import DTYPES
from olmo_hybrid.checkpoint.formats.index_runs import IndexFastPath, StorageTable
from olmo_hybrid.checkpoint.formats.pickles import MALFORMED, read_pickle
from olmo_hybrid.checkpoint.formats.tensors import Chunk, StoredTensor
from olmo_hybrid.checkpoint.storage.folders import Folder, check_relative

INDEX = ".metadata"
MAIN = ".main"
"""The key suffix of a weight that `OLMoDDPTrainModule` saved flat, as its optimizer holds it."""
MAX_INDEX_BYTES = 512 << 20

TORCH = "torch.distributed.checkpoint.metadata."
OLMO_STORAGE_INFO = "olmo_core.distributed.checkpoint.filesystem._StorageInfo"

_ALLOWED_NAMES = {
    OLMO_STORAGE_INFO,
    TORCH + "Metadata",
    TORCH + "MetadataIndex",
    TORCH + "StorageMeta",
    TORCH + "TensorProperties",
    TORCH + "_MEM_FORMAT_ENCODING",
    TORCH + "TensorStorageMetadata",
    TORCH + "BytesStorageMetadata",
    TORCH + "ChunkStorageMetadata",
    "collections.OrderedDict",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "pathlib._local.PosixPath",
    "pathlib._local.WindowsPath",
    "torch.Size",
    "torch.serialization._get_layout",
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.float16",
    "torch.float32",
    "torch.float64",
    "torch.bfloat16",
    "torch.float8_e4m3fn",
    "torch.float8_e5m2",
    "torch.int8",
    "torch.int16",
    "torch.int32",
    "torch.int64",
    "torch.uint8",
    "torch.bool",
}

Select = Callable[[Iterable[str]], dict[str, str]]
"""A function that takes all stored keys, and returns a tensor name for each key to read."""


def read_index(
    folder: Folder, index: bytes, select: Select
) -> tuple[dict[str, StoredTensor], dict[str, int]]:
    """Return the selected tensors by name, and the minimum size of each file that they use.

    Args:
        folder: The folder of the index and the shards.
        index: The bytes of the `.metadata` file.
        select: Chooses and names the tensors.
    """
    where = f"{folder}/{INDEX}"
    gc_was_enabled = gc.isenabled()
    # Otherwise the garbage collector would scan millions of small objects again and again.
    gc.disable()
    try:
        metadata = read_pickle(
            index, _ALLOWED_NAMES, where, IndexFastPath(index, _ALLOWED_NAMES)
        ).state
        # A crafted pickle can repeat a chunk with two bytes. A real chunk takes over a hundred.
        entries = (entry.state or {} for entry in metadata["state_dict_metadata"].values())
        if sum(len(entry.get("chunks", ())) for entry in entries) > len(index) // 16:
            raise ValueError
        return _read_tensors(folder, metadata, select, where)
    except MALFORMED:
        raise Refusal(
            "damaged_checkpoint",
            f"{where} is damaged, or is not a checkpoint's index.",
            "Copy it again.",
        ) from None
    finally:
        if gc_was_enabled:
            gc.enable()


def _read_tensors(
    folder: Folder, metadata: dict[str, Any], select: Select, where: str
) -> tuple[dict[str, StoredTensor], dict[str, int]]:
    entries = metadata["state_dict_metadata"]
    tensor_class = TORCH + "TensorStorageMetadata"
    names = select(key for key, entry in entries.items() if entry.name == tensor_class)
    table = _storage_table(metadata["storage_data"], names, folder)
    files = list(dict.fromkeys(table.files))
    for file in files:
        check_relative(file, where)

    # Many chunks share the same offsets object or shape object, so each is checked only once.
    checked_by_id: dict[int, tuple[int, ...]] = {}

    def checked(values: Any) -> tuple[int, ...]:
        sizes = checked_by_id.get(id(values))
        if sizes is None:
            sizes = checked_by_id[id(values)] = checked_sizes(values)
        return sizes

    # For each tensor, the table row of each chunk, by the chunk's offsets.
    rows_by_key: dict[str, dict[tuple, int]] = {key: {} for key in names}
    for row, key in enumerate(table.keys):
        if key in rows_by_key:
            rows_by_key[key][checked(table.offsets[row])] = row

    def make_chunk(stored: Any, rows: dict[tuple, int]) -> Chunk:
        offsets = checked(stored.state["offsets"])
        shape = checked(stored.state["sizes"])
        row = rows.get(offsets)
        if row is None:
            return Chunk(offsets, shape, file="")
        return Chunk(offsets, shape, table.files[row], table.starts[row], table.lengths[row])

    tensors = {}
    for key, name in names.items():
        entry = entries[key].state
        dtype = _tensor_dtype(key, entry["properties"].state)
        rows = rows_by_key.pop(key)
        chunks = [make_chunk(stored, rows) for stored in entry["chunks"]]
        tensors[name] = StoredTensor(name, checked_sizes(entry["size"]), dtype, chunks, folder)
        tensors[name].is_flat = key.endswith(MAIN)
        if any(chunk.length < math.prod(chunk.shape) * dtype.itemsize for chunk in chunks):
            raise Refusal(
                "damaged_checkpoint",
                f"{where} is damaged: it lists too few bytes for {key}.",
                "Copy it again.",
            )

    used_files = sorted({chunk.file for tensor in tensors.values() for chunk in tensor.chunks})
    return tensors, _file_sizes(table, files, used_files, where)


def _tensor_dtype(key: str, properties: Any) -> np.dtype:
    # Depending on the torch version, the properties are a dict or a tuple.
    name = properties["dtype"] if isinstance(properties, dict) else properties[0]
    name = name.removeprefix("torch.")
    if name not in DTYPES:
        raise Refusal(
            "unsupported_dtype",
            f"{key} is stored as {shorten(name)}.",
            f"Save it as one of {', '.join(DTYPES)}.",
        )
    return DTYPES[name]


def _storage_table(stored: dict[Any, Any], names: Container[str], folder: Folder) -> StorageTable:
    """Join the tables from the fast path and the entries that were read one by one."""
    table = StorageTable()
    for index, info in stored.items():
        if type(index) is StorageTable:
            table.extend(index)
            continue
        key = index.state["fqn"]
        storage = info.state
        if type(key) is str and key in names and storage.get("transform_descriptors"):
            raise Refusal(
                "unsupported_format",
                f"{key} in {folder} is compressed.",
                "Save it without DCP extensions.",
            )
        start, length = checked_sizes((storage["offset"], storage["length"]))
        table.add(key, index.state.get("offset"), storage["relative_path"], start, length)
    # Keys and file names are hashed later. Hashing a nested value might recurse without limit.
    if {*map(type, table.keys), *map(type, table.files)} - {str}:
        raise TypeError
    return table


def _file_sizes(
    table: StorageTable, files: list[str], used_files: list[str], where: str
) -> dict[str, int]:
    """Return where the last chunk of each used file ends. Raise an error if chunks overlap."""
    id_by_file = {file: file_id for file_id, file in enumerate(files)}
    file_ids = np.fromiter(map(id_by_file.__getitem__, table.files), np.int64)
    starts = np.array(table.starts)
    lengths = np.array(table.lengths)
    if starts.min(initial=0) < 0 or lengths.min(initial=0) < 0:
        raise ValueError

    # Sort the chunks by file, and within a file by their start.
    order = np.lexsort((lengths, starts, file_ids))
    file_ids = file_ids[order]
    starts = starts[order]
    ends = starts + lengths[order]

    # One flipped bit in a file name points to another rank's chunk, whose own CRC is correct.
    overlaps_previous = (file_ids[1:] == file_ids[:-1]) & (ends[:-1] > starts[1:])
    bad_ids = set(file_ids[1:][overlaps_previous].tolist())
    bad_files = [file for file in used_files if id_by_file[file] in bad_ids]
    if bad_files:
        raise Refusal(
            "damaged_checkpoint",
            f"{where} is damaged: chunks overlap in {bad_files[0]}.",
            "Copy it again.",
        )
    used_ids = [id_by_file[file] for file in used_files]
    last_rows = np.searchsorted(file_ids, used_ids, side="right") - 1
    return dict(zip(used_files, ends[last_rows].tolist(), strict=True))
