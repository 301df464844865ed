"""Read a Hugging Face model's weight files, and lay out new ones to be filled in any order."""

import json
import math
import struct
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.formats.archives import counts
from olmo_hybrid.checkpoint.formats.blobs import Blob, View, dense_strides
from olmo_hybrid.checkpoint.formats.dtypes import DTYPES, SAFETENSORS_NAMES
from olmo_hybrid.checkpoint.formats.pickles import MALFORMED
from olmo_hybrid.checkpoint.formats.tensors import Shape, StoredTensor, whole_tensor
from olmo_hybrid.checkpoint.formats.torch_files import read_torch_file
from olmo_hybrid.checkpoint.storage.documents import parse_object, read_object, to_json
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder, check_relative
from olmo_hybrid.checkpoint.storage.writers import TensorWriter, create_file, write_at

SINGLE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
TORCH_SINGLE = "pytorch_model.bin"
TORCH_SHARD_INDEX = "pytorch_model.bin.index.json"

_MAX_HEADER_BYTES = 64 << 20
_DTYPES = {stored: DTYPES[name] for name, stored in SAFETENSORS_NAMES.items()}


def read_safetensors(folder: Folder, file: str) -> dict[str, StoredTensor]:
    where, size = f"{folder}/{file}", folder.size(file)
    if size is None:
        raise folder.missing(file)
    damaged = Refusal(
        "damaged_checkpoint", f"{where} is damaged, or is not a safetensors file. Copy it again."
    )
    (length,) = struct.unpack("<Q", folder.read(file, 0, 8).tobytes())
    if not 0 < length <= min(size - 8, _MAX_HEADER_BYTES):
        raise damaged
    header = parse_object(folder.read(file, 8, length).tobytes(), f"The header of {where}")
    header.pop("__metadata__", None)
    tensors, extents = {}, [(0, 0)]
    try:
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise Refusal(
                    "unsupported_dtype",
                    f"{name} in {where} is {shorten(entry['dtype'])}. "
                    f"Save the weights unquantised, as {', '.join(DTYPES)}.",
                )
            dtype, shape = _DTYPES[entry["dtype"]], counts(entry["shape"])
            start, stop = counts(entry["data_offsets"])
            if stop - start != math.prod(shape) * dtype.itemsize:
                raise damaged
            extents.append((start, stop))
            blob = Blob(partial(folder.read, file), 8 + length + start, stop - start, 0, where)
            view = View(blob, dtype, shape, 0, dense_strides(shape))
            tensors[name] = whole_tensor(name, view, folder, file)
    except MALFORMED:
        raise damaged from None
    extents.sort()
    if any(earlier[1] != later[0] for earlier, later in pairwise(extents)):
        raise damaged
    if size < 8 + length + extents[-1][1]:
        raise folder.truncated(file, 8 + length + extents[-1][1])
    return tensors


def weight_listing(folder: Folder) -> str | None:
    """Return the weight file or the index that transformers would load, if there is one."""
    for file in (SINGLE, SHARD_INDEX, TORCH_SINGLE, TORCH_SHARD_INDEX):
        if folder.has(file):
            return file
    return None


def weight_files(folder: Folder) -> list[str]:
    """One file or the indexed shards, chosen as transformers chooses."""
    listing = weight_listing(folder) or SINGLE
    if listing in (SINGLE, TORCH_SINGLE):
        return [listing]
    where = f"{folder}/{listing}"
    files = read_object(folder, listing).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise Refusal("damaged_checkpoint", f"{where} has no usable weight_map. Copy it again.")
    shards = sorted(set(files.values()))
    for file in shards:
        check_relative(file, where)
    return shards


def read_model_files(folder: Folder) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    is_torch = weight_listing(folder) in (TORCH_SINGLE, TORCH_SHARD_INDEX)
    for file in weight_files(folder):
        shard = read_torch_file(folder, file) if is_torch else read_safetensors(folder, file)
        if repeated := shard.keys() & tensors.keys():
            raise Refusal(
                "damaged_checkpoint",
                f"{min(repeated)} is in two shards of {folder}. Copy the model again.",
            )
        tensors |= shard
    return tensors


class SafetensorsWriter(TensorWriter):
    def __init__(
        self, shapes: dict[str, Shape], dtypes: dict[str, np.dtype], max_shard_bytes: int
    ) -> None:
        self._shapes, self.dtypes = shapes, dtypes
        self._sizes = {
            name: math.prod(shape) * dtypes[name].itemsize for name, shape in shapes.items()
        }
        self.nbytes = sum(self._sizes.values())
        shards: list[list[str]] = [[]]
        filled = 0
        for name, size in self._sizes.items():
            if shards[-1] and filled + size > max_shard_bytes:
                shards.append([])
                filled = 0
            shards[-1].append(name)
            filled += size
        count = len(shards)
        self._shards = {
            SINGLE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors": names
            for number, names in enumerate(shards, 1)
        }
        self.files = [*self._shards, *([SHARD_INDEX] if count > 1 else [])]
        self._places: dict[str, tuple[Path, int]] = {}

    def create(self, folder: Path) -> None:
        for file, names in self._shards.items():
            header: dict = {"__metadata__": {"format": "pt"}}
            size = 0
            # The widest dtype comes first, so that every tensor is aligned.
            for name in sorted(names, key=lambda name: -self.dtypes[name].itemsize):
                header[name] = {
                    "dtype": SAFETENSORS_NAMES[self.dtypes[name].name],
                    "shape": self._shapes[name],
                    "data_offsets": [size, size := size + self._sizes[name]],
                }
            text = json.dumps(header, separators=(",", ":")).encode()
            text += b" " * (-(8 + len(text)) % 64)
            start = 8 + len(text)
            create_file(folder / file, start + size)
            write_at(folder / file, 0, struct.pack("<Q", len(text)) + text)
            for name in names:
                self._places[name] = (folder / file, start + header[name]["data_offsets"][0])
        if len(self._shards) > 1:
            totals = {
                "total_size": self.nbytes,
                "total_parameters": sum(math.prod(shape) for shape in self._shapes.values()),
            }
            files = {name: path.name for name, (path, _) in self._places.items()}
            (folder / SHARD_INDEX).write_bytes(to_json({"metadata": totals, "weight_map": files}))

    def write(self, name: str, offset: int, data: memoryview) -> None:
        path, start = self._places[name]
        write_at(path, start + offset, data)

    def finish(self) -> None:
        """Nothing is left: the format has no checksums."""


class ContentDiffersError(Exception):
    """The files do not hold what a `ComparingWriter` was given."""


class ComparingWriter(TensorWriter):
    """Writes nothing, but holds what it is given to the tensors that a folder already has."""

    def __init__(self, shapes: dict[str, Shape], dtypes: dict[str, np.dtype]) -> None:
        self.dtypes = dtypes
        self._wanted = {name: (shape, dtypes[name]) for name, shape in shapes.items()}

    def create(self, folder: Path) -> None:
        try:
            self._stored = read_model_files(LocalFolder(folder))
        except Refusal:
            raise ContentDiffersError from None
        if {name: (t.shape, t.dtype) for name, t in self._stored.items()} != self._wanted:
            raise ContentDiffersError

    def write(self, name: str, offset: int, data: memoryview) -> None:
        tensor = self._stored[name]
        if not np.array_equal(tensor.locate(tensor.chunks[0]).blob.read(offset, len(data)), data):
            raise ContentDiffersError

    def finish(self) -> None:
        """Every byte has been compared."""
