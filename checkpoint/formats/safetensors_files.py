"""Read a Hugging Face model's weight files, and write new safetensors files."""

import json
import math
import struct
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.formats.archives import checked_sizes, open_archive
from olmo_hybrid.checkpoint.formats.blobs import Blob, View, dense_strides
from olmo_hybrid.checkpoint.formats.dtypes import DTYPES, SAFETENSORS_NAMES
from olmo_hybrid.checkpoint.formats.pickles import MALFORMED
from olmo_hybrid.checkpoint.formats.tensors import Shape, StoredTensor, whole_tensor
from olmo_hybrid.checkpoint.storage.documents import parse_object, read_object, to_json
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder, check_relative
from olmo_hybrid.checkpoint.storage.writers import TensorWriter, create_file, write_at

SAFETENSORS_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
TORCH_FILE = "pytorch_model.bin"
TORCH_SHARD_INDEX = "pytorch_model.bin.index.json"

_MAX_HEADER_BYTES = 64 << 20
_DTYPES = {stored: DTYPES[name] for name, stored in SAFETENSORS_NAMES.items()}


def read_safetensors(folder: Folder, file: str) -> dict[str, StoredTensor]:
    """Return the tensors of a safetensors file by name. Only its header is read."""
    where = f"{folder}/{file}"
    size = folder.size(file)
    if size is None:
        raise folder.missing(file)
    damaged = Refusal(
        "damaged_checkpoint",
        f"{where} is damaged, or is not a safetensors file.",
        "Copy it again.",
    )
    (header_size,) = struct.unpack("<Q", folder.read(file, 0, 8).tobytes())
    if not 0 < header_size <= min(size - 8, _MAX_HEADER_BYTES):
        raise damaged
    header = parse_object(folder.read(file, 8, header_size).tobytes(), f"The header of {where}")
    header.pop("__metadata__", None)
    data_start = 8 + header_size

    tensors = {}
    byte_ranges = [(0, 0)]
    try:
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise Refusal(
                    "unsupported_dtype",
                    f"{name} in {where} is {shorten(entry['dtype'])}.",
                    f"Save the weights unquantized, as one of {', '.join(DTYPES)}.",
                )
            dtype = _DTYPES[entry["dtype"]]
            shape = checked_sizes(entry["shape"])
            start, stop = checked_sizes(entry["data_offsets"])
            if stop - start != math.prod(shape) * dtype.itemsize:
                raise damaged
            byte_ranges.append((start, stop))
            read = partial(folder.read, file)
            blob = Blob(read, data_start + start, stop - start, crc=0, where=where)
            view = View(blob, dtype, shape, 0, dense_strides(shape))
            tensors[name] = whole_tensor(name, view, folder, file)
    except MALFORMED:
        raise damaged from None

    # The format allows neither gaps nor overlaps between tensors.
    byte_ranges.sort()
    if any(earlier[1] != later[0] for earlier, later in pairwise(byte_ranges)):
        raise damaged
    needed = data_start + byte_ranges[-1][1]
    if size < needed:
        raise folder.truncated(file, needed)
    return tensors


def _read_torch_file(folder: Folder, file: str) -> dict[str, StoredTensor]:
    """Return the tensors of a file such as pytorch_model.bin by name."""
    archive = open_archive(folder, file)
    state = archive.contents
    if not isinstance(state, dict) or not all(isinstance(name, str) for name in state):
        raise Refusal(
            "damaged_checkpoint",
            f"{folder}/{file} holds no state dict.",
            "Save the model with save_pretrained.",
        )
    return {name: whole_tensor(name, archive.view(state[name]), folder, file) for name in state}


def weight_listing(folder: Folder) -> str | None:
    """Return the weight file or the index that transformers would load, if there is one."""
    for file in (SAFETENSORS_FILE, SHARD_INDEX, TORCH_FILE, TORCH_SHARD_INDEX):
        if folder.has(file):
            return file
    return None


def weight_files(folder: Folder) -> list[str]:
    """Return the names of the weight files that transformers would load."""
    listing = weight_listing(folder) or SAFETENSORS_FILE
    if listing in (SAFETENSORS_FILE, TORCH_FILE):
        return [listing]
    where = f"{folder}/{listing}"
    files = read_object(folder, listing).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise Refusal("damaged_checkpoint", f"{where} has no usable weight_map.", "Copy it again.")
    shards = sorted(set(files.values()))
    for file in shards:
        check_relative(file, where)
    return shards


def read_model_files(folder: Folder) -> dict[str, StoredTensor]:
    """Return all tensors of a Hugging Face model by name. Their values are not read yet."""
    tensors: dict[str, StoredTensor] = {}
    is_torch = weight_listing(folder) in (TORCH_FILE, TORCH_SHARD_INDEX)
    for file in weight_files(folder):
        shard = _read_torch_file(folder, file) if is_torch else read_safetensors(folder, file)
        if repeated := shard.keys() & tensors.keys():
            raise Refusal(
                "damaged_checkpoint",
                f"{min(repeated)} is in two shards of {folder}.",
                "Copy the model again.",
            )
        tensors |= shard
    return tensors


class SafetensorsWriter(TensorWriter):
    """Writes one safetensors file, or shards with an index, named as transformers names them.

    Args:
        shapes: The shape of each tensor, in the order in which tensors fill the shards.
        dtypes: The dtype of each tensor.
        max_shard_bytes: The size limit of a shard. A larger tensor gets a shard of its own.
    """

    def __init__(
        self, shapes: dict[str, Shape], dtypes: dict[str, np.dtype], max_shard_bytes: int
    ) -> None:
        self._shapes = shapes
        self.dtypes = dtypes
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
        if len(shards) == 1:
            self._shards = {SAFETENSORS_FILE: shards[0]}
            self.files = [SAFETENSORS_FILE]
        else:
            self._shards = {
                f"model-{number:05}-of-{len(shards):05}.safetensors": names
                for number, names in enumerate(shards, 1)
            }
            self.files = [*self._shards, SHARD_INDEX]
        self._file_offsets: dict[str, tuple[Path, int]] = {}

    def create(self, folder: Path) -> None:
        for file, names in self._shards.items():
            header: dict = {"__metadata__": {"format": "pt"}}
            size = 0
            # The largest dtype comes first, so that every tensor is aligned.
            for name in sorted(names, key=lambda name: -self.dtypes[name].itemsize):
                header[name] = {
                    "dtype": SAFETENSORS_NAMES[self.dtypes[name].name],
                    "shape": self._shapes[name],
                    "data_offsets": [size, size + self._sizes[name]],
                }
                size += self._sizes[name]
            text = json.dumps(header, separators=(",", ":")).encode()
            # Pad the header so that the data starts at a multiple of 64 bytes.
            text += b" " * (-(8 + len(text)) % 64)
            start = 8 + len(text)
            create_file(folder / file, start + size)
            write_at(folder / file, 0, struct.pack("<Q", len(text)) + text)
            for name in names:
                self._file_offsets[name] = (folder / file, start + header[name]["data_offsets"][0])
        if len(self._shards) > 1:
            totals = {
                "total_size": self.nbytes,
                "total_parameters": sum(math.prod(shape) for shape in self._shapes.values()),
            }
            files = {name: path.name for name, (path, _) in self._file_offsets.items()}
            (folder / SHARD_INDEX).write_bytes(to_json({"metadata": totals, "weight_map": files}))

    def write(self, name: str, offset: int, data: memoryview) -> None:
        path, start = self._file_offsets[name]
        write_at(path, start + offset, data)

    def finish(self) -> None:
        """Do nothing, because the format has no checksums."""


class ContentDiffersError(Exception):
    """The files do not hold what a `ComparingWriter` was given."""


class ComparingWriter(TensorWriter):
    """Writes nothing. It compares what it is given with the tensors that a folder already has."""

    def __init__(self, shapes: dict[str, Shape], dtypes: dict[str, np.dtype]) -> None:
        self.dtypes = dtypes
        self._expected = {name: (shape, dtypes[name]) for name, shape in shapes.items()}

    def create(self, folder: Path) -> None:
        try:
            self._stored = read_model_files(LocalFolder(folder))
        except Refusal:
            raise ContentDiffersError from None
        found = {name: (tensor.shape, tensor.dtype) for name, tensor in self._stored.items()}
        if found != self._expected:
            raise ContentDiffersError

    def write(self, name: str, offset: int, data: memoryview) -> None:
        tensor = self._stored[name]
        blob = tensor.locate(tensor.chunks[0]).blob
        if not np.array_equal(blob.read(offset, len(data)), data):
            raise ContentDiffersError

    def finish(self) -> None:
        """Do nothing, because `write` has compared every byte."""
