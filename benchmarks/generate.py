"""Write a sharded checkpoint of random weights with torch's own serializer, chunk by chunk.

python -m benchmarks.generate SHAPE RANKS STEP_FOLDER [optimizer]
"""

import json
import math
import pickle
import random
import sys
import uuid
from pathlib import Path

import torch
from torch.distributed.checkpoint import metadata as dcp

from benchmarks.shapes import SHAPES
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.parity.example import write_tokenizer
from olmo_hybrid_ref.model import build_model
from tests.handmade import append_chunk

_FILES_PER_RANK = 4
_POOL_SIZE = 1 << 25


def _random_values(name: str, shape: torch.Size, pool: torch.Tensor) -> torch.Tensor:
    """Return plausible values for a weight. Slicing a pool is much faster than drawing anew."""
    count = shape.numel()
    start = random.randrange(_POOL_SIZE // 2)
    if start + count <= _POOL_SIZE:
        values = pool[start:]
    else:
        values = pool.roll(start).repeat(count // _POOL_SIZE + 1)
    noise = values[:count].view(shape)
    if "norm" in name or name.endswith("ssmax_scale"):
        return 1 + 0.1 * noise
    if name.endswith("A_log"):
        return (16 * noise.sigmoid()).log()
    if name.endswith("dt_bias"):
        return noise - 4.5
    if "conv1d" in name:
        return 0.3 * noise
    return 0.02 * noise


def _stored_keys(name: str, *, is_flat: bool, optimizer: bool) -> list[str]:
    """Return the checkpoint's key for a weight, followed by those of its Adam moments."""
    keys = [f"module.{name}.main" if is_flat else f"model.{name}"]
    if optimizer:
        prefix = f"module.{name}" if is_flat else f"optim.state.{name}"
        keys += [f"{prefix}.exp_avg", f"{prefix}.exp_avg_sq"]
    return keys


def generate(shape: str, ranks: int, step: Path, optimizer: bool) -> None:
    """Write a checkpoint in which each rank holds a slice of every tensor.

    A slice is a range of rows, as under FSDP. For OLMo 3.5 it is a range of the flattened tensor.

    Args:
        shape: A key of `SHAPES`.
        ranks: The number of ranks.
        step: The step folder to write. Its name seeds the weights.
        optimizer: Whether to store Adam's moments between the weights.
    """
    config = SHAPES[shape]
    folder = step / "model_and_optim"
    folder.mkdir(parents=True)
    random.seed(step.name)
    pool = torch.randn(_POOL_SIZE, generator=torch.Generator().manual_seed(0))
    weights = build_model(current_model_config(config["model"]), "meta").state_dict()
    is_flat = config["model"]["name"] == "moe_fused_v2"

    tensors: dict[str, dcp.STORAGE_TYPES] = {}
    storage = {}
    for number, (name, weight) in enumerate(weights.items()):
        if is_flat:
            weight = weight.flatten()
        rows_per_rank = math.ceil(len(weight) / ranks)
        for key in _stored_keys(name, is_flat=is_flat, optimizer=optimizer):
            chunks = []
            for rank, row in enumerate(range(0, len(weight), rows_per_rank)):
                size = weight[row : row + rows_per_rank].shape
                offsets = torch.Size([row] + [0] * (weight.ndim - 1))
                file = f"__{rank}_{number % _FILES_PER_RANK}.distcp"
                values = _random_values(name, size, pool)
                storage[dcp.MetadataIndex(key, offsets, rank)] = append_chunk(folder / file, values)
                chunks.append(dcp.ChunkStorageMetadata(offsets, size))
            properties = dcp.TensorProperties(torch.float32)
            tensors[key] = dcp.TensorStorageMetadata(properties, weight.shape, chunks)

    storage_meta = dcp.StorageMeta(save_id=str(uuid.uuid4()))
    index = dcp.Metadata(tensors, storage_data=storage, storage_meta=storage_meta)
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    (step / "config.json").write_text(json.dumps(config))
    write_tokenizer(step.parent / "tokenizer", config["model"]["vocab_size"])


if __name__ == "__main__":
    generate(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), optimizer=len(sys.argv) > 4)
