"""Write a sharded checkpoint of random weights piece by piece, with torch's own serialisation.

python -m benchmarks.generate SHAPE RANKS STEP_FOLDER [optimizer]
"""

import json
import pickle
import random
import sys
import uuid
from pathlib import Path

import torch
from olmo_core.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint import metadata as dcp

from benchmarks.shapes import SHAPES
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.parity.example import write_tokenizer
from olmo_hybrid_ref.model import build_model

_FILES_PER_RANK = 4
_POOL = 1 << 25


def _random_values(name: str, shape: torch.Size, pool: torch.Tensor) -> torch.Tensor:
    """Cut from one pool of normal draws, which is many times quicker than drawing afresh."""
    count = shape.numel()
    start = random.randrange(_POOL // 2)
    noise = (
        pool[start:] if start + count <= _POOL else pool.roll(start).repeat(count // _POOL + 1)
    )[:count].view(shape)
    if "norm" in name or name.endswith("ssmax_scale"):
        return 1 + 0.1 * noise
    if name.endswith("A_log"):
        return (16 * noise.sigmoid()).log()
    if name.endswith("dt_bias"):
        return noise - 4.5
    return noise * (0.3 if "conv1d" in name else 0.02)


def generate(shape: str, ranks: int, step: Path, optimizer: bool) -> None:
    """Each rank holds a band of every tensor, with optimizer state between them.

    The bands are rows, as under FSDP, or for a fused model, elements of the flattened tensor.
    """
    config, folder = SHAPES[shape], step / "model_and_optim"
    folder.mkdir(parents=True)
    random.seed(step.name)
    pool = torch.randn(_POOL, generator=torch.Generator().manual_seed(0))
    tensors, storage = {}, {}
    weights = build_model(current_model_config(config["model"]), "meta").state_dict()
    flat = config["model"]["name"] == "moe_fused_v2"
    for number, (name, shaped) in enumerate(weights.items()):
        weight, main, state = (
            (shaped.flatten(), f"module.{name}.main", f"module.{name}")
            if flat
            else (shaped, f"model.{name}", f"optim.state.{name}")
        )
        moments = [f"{state}.{moment}" for moment in ("exp_avg", "exp_avg_sq") if optimizer]
        height = -(-len(weight) // ranks)
        for key in (main, *moments):
            chunks = []
            for rank, row in enumerate(range(0, len(weight), height)):
                size = weight[row : row + height].shape
                offsets = torch.Size([row] + [0] * (weight.ndim - 1))
                file = f"__{rank}_{number % _FILES_PER_RANK}.distcp"
                with open(folder / file, "ab") as stream:
                    start = stream.tell()
                    torch.save(_random_values(name, size, pool), stream)
                    storage[dcp.MetadataIndex(key, offsets, rank)] = _StorageInfo(
                        file, start, stream.tell() - start
                    )
                chunks.append(dcp.ChunkStorageMetadata(offsets, size))
            tensors[key] = dcp.TensorStorageMetadata(
                dcp.TensorProperties(torch.float32), weight.shape, chunks
            )
    index = dcp.Metadata(
        tensors, storage_data=storage, storage_meta=dcp.StorageMeta(save_id=str(uuid.uuid4()))
    )
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    (step / "config.json").write_text(json.dumps(config))
    write_tokenizer(step.parent / "tokenizer", config["model"]["vocab_size"])


if __name__ == "__main__":
    generate(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), optimizer=len(sys.argv) > 4)
