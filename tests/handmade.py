"""Write distributed checkpoints with any chunks, and change their index."""

import pickle
import random
import shutil
from contextlib import contextmanager

import torch
from olmo_core.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint import metadata as dcp


def append_chunk(path, tensor):
    """Append a tensor to a data file, and return the entry that `.metadata` needs to find it."""
    with open(path, "ab") as stream:
        start = stream.tell()
        torch.save(tensor, stream)
        return _StorageInfo(path.name, start, stream.tell() - start)


def _split_at_random(offsets, sizes, rng, max_cuts):
    """Cut a block of a tensor along random axes, and return each piece's offsets and sizes."""
    if max_cuts == 0:
        return [(offsets, sizes)]
    axis = rng.randrange(len(sizes))
    cut = rng.randint(0, sizes[axis])
    first_sizes = list(sizes)
    first_sizes[axis] = cut
    second_sizes = list(sizes)
    second_sizes[axis] -= cut
    second_offsets = list(offsets)
    second_offsets[axis] += cut
    first = _split_at_random(offsets, first_sizes, rng, rng.randrange(max_cuts))
    second = _split_at_random(second_offsets, second_sizes, rng, rng.randrange(max_cuts))
    return first + second


def _with_random_strides(view, rng):
    """Return the same values as a dense copy, as the view itself, or stored transposed."""
    reversed_axes = list(reversed(range(view.ndim)))
    transposed = view.permute(reversed_axes).contiguous().permute(reversed_axes)
    return rng.choice([view.contiguous().clone(), view, transposed])


def write_chunks(step, state, seed, spelling="model.{}"):
    """Replace a step's weights with `state`, cut into random chunks that are listed in any order.

    `spelling` turns a weight's name into its key in the checkpoint.
    """
    rng = random.Random(seed)
    folder = step / "model_and_optim"
    shutil.rmtree(folder)
    folder.mkdir()
    tensors = {}
    storage = {}
    for name, tensor in state.items():
        key = spelling.format(name)
        chunks = []
        for offsets, sizes in _split_at_random([0] * tensor.ndim, list(tensor.shape), rng, 3):
            view = tensor
            for axis in range(tensor.ndim):
                view = view.narrow(axis, offsets[axis], sizes[axis])
            chunk = _with_random_strides(view, rng)
            entry = append_chunk(folder / f"__{rng.randrange(3)}_0.distcp", chunk)
            if chunk.numel():
                storage[dcp.MetadataIndex(key, offsets)] = entry
            chunks.append(dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
        rng.shuffle(chunks)
        properties = dcp.TensorProperties(tensor.dtype)
        tensors[key] = dcp.TensorStorageMetadata(properties, tensor.shape, chunks)
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(tensors, storage_data=storage)))


@contextmanager
def editing_index(step):
    """Yield a step's `.metadata`, and save it afterwards."""
    path = step / "model_and_optim" / ".metadata"
    index = pickle.loads(path.read_bytes())
    yield index
    path.write_bytes(pickle.dumps(index))


def flip_bit(path, position, bit=0):
    """Flip one bit of the byte at `position` in a file."""
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)
