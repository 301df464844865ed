"""Write distributed checkpoints with any chunks, and change their index."""

import pickle
import random
import shutil
from contextlib import contextmanager

import torch
from olmo_core.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint import metadata as dcp


def _boxes(offsets, sizes, rng, cuts):
    if not cuts:
        return [(offsets, sizes)]
    axis = rng.randrange(len(sizes))
    cut = rng.randint(0, sizes[axis])
    first, second, moved = list(sizes), list(sizes), list(offsets)
    first[axis], second[axis], moved[axis] = cut, sizes[axis] - cut, offsets[axis] + cut
    return _boxes(offsets, first, rng, rng.randrange(cuts)) + _boxes(
        moved, second, rng, rng.randrange(cuts)
    )


def write_chunks(step, state, seed, spelling="model.{}"):
    rng, folder = random.Random(seed), step / "model_and_optim"
    shutil.rmtree(folder)
    folder.mkdir()
    tensors, storage = {}, {}
    for name, tensor in state.items():
        key, chunks = spelling.format(name), []
        for offsets, sizes in _boxes([0] * tensor.ndim, list(tensor.shape), rng, 3):
            part = tensor[
                tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
            ]
            flipped = list(range(tensor.ndim))[::-1]
            # Dense, a view into the whole tensor, or stored transposed.
            part = rng.choice(
                [
                    part.contiguous().clone(),
                    part,
                    part.permute(flipped).contiguous().permute(flipped),
                ]
            )
            with open(folder / (file := f"__{rng.randrange(3)}_0.distcp"), "ab") as stream:
                start = stream.tell()
                torch.save(part, stream)
                if part.numel():
                    storage[dcp.MetadataIndex(key, offsets)] = _StorageInfo(
                        file, start, stream.tell() - start
                    )
            chunks.append(dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
        rng.shuffle(chunks)
        tensors[key] = dcp.TensorStorageMetadata(
            dcp.TensorProperties(tensor.dtype), tensor.shape, chunks
        )
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(tensors, storage_data=storage)))


@contextmanager
def editing_index(step):
    path = step / "model_and_optim" / ".metadata"
    yield (index := pickle.loads(path.read_bytes()))
    path.write_bytes(pickle.dumps(index))


def flip_bit(path, position, bit=0):
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)
