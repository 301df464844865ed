"""Code paths that only large runs take: the index's fast path, lazy masks and oneDNN."""

import pickle
import random

import pytest
import torch
from olmo_core.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint import metadata

from olmo_hybrid.checkpoint import Refusal
from olmo_hybrid.checkpoint.formats import dcp, index_runs
from olmo_hybrid.checkpoint.storage.folders import LocalFolder
from olmo_hybrid.convert import convert
from olmo_hybrid.parity import parity
from olmo_hybrid_ref import masks
from tests import architectures
from tests.support import RECORDED, editing, fixture


def index_of(ranks, draw):
    tensors, storage, ends = {}, {}, {}
    for number in range(12):
        key, tail = f"model.w{number}" + "x" * draw.choice([0, 300]), (2,) * (number % 5)
        chunks = [
            metadata.ChunkStorageMetadata(
                torch.Size([r * 99, *(0 for _ in tail)]), torch.Size([99, *tail])
            )
            for r in range(ranks)
        ]
        properties = metadata.TensorProperties(torch.float32)
        tensors[key] = metadata.TensorStorageMetadata(
            properties, torch.Size([99 * ranks, *tail]), chunks
        )
        for rank, chunk in enumerate(chunks):
            file, length = (
                f"__{rank}_{draw.choice('0é')}.distcp",
                draw.choice([7000, 1 << 20, 1 << 33]),
            )
            index = metadata.MetadataIndex(
                draw.choice([key, key[:1] + key[1:]]), chunk.offsets, draw.choice([None, rank])
            )
            storage[index] = _StorageInfo(file, start := ends.get(file, 0), length)
            ends[file] = start + length
    return pickle.dumps(metadata.Metadata(tensors, storage_data=storage))


def outcome(data):
    try:
        tensors, sizes = dcp.read_index(LocalFolder("."), data, lambda keys: {k: k for k in keys})
    except Refusal:
        return None
    return {name: (tensor.shape, tensor.chunks) for name, tensor in tensors.items()}, sizes


def both_outcomes(data, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(dcp, "IndexFastPath", lambda *_: None)
        plain = outcome(data)
    return outcome(data), plain


@pytest.mark.parametrize("ranks", [1, 3, 200])
def test_fast_path_reads_an_index_like_the_general_reader(ranks, monkeypatch):
    taken, of = [], index_runs.StorageTable.from_rows
    monkeypatch.setattr(
        index_runs.StorageTable, "from_rows", lambda rows: taken.extend(rows) or of(rows)
    )
    fast, plain = both_outcomes(index_of(ranks, random.Random(ranks)), monkeypatch)
    assert fast == plain and plain and len(taken) >= ranks // 2


def test_fast_path_never_misreads_a_damaged_index(monkeypatch):
    draw = random.Random(0)
    intact = index_of(3, draw)
    for _ in range(1500):
        data = bytearray(intact)
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        fast, plain = both_outcomes(bytes(data), monkeypatch)
        assert fast in (plain, None)


@pytest.mark.parametrize(
    "name", ["olmo3", "olmo_core", "gemma3_text", "qwen3_moe", "olmo3moe/no-kda"]
)
def test_no_whole_mask_is_made_for_a_long_input(name, tmp_path, out, monkeypatch):
    convert(
        step := architectures.save(architectures.PLAIN[name], tmp_path / "run"),
        out,
        custom_code=True,
    )
    monkeypatch.setattr(masks, "MAX_FULL_MASK_SIZE", 1000)
    monkeypatch.setattr(masks, "_MIN_ROWS", 16)
    heights, attend = [], torch.nn.functional.scaled_dot_product_attention

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is attend and isinstance(mask := kwargs.get("attn_mask"), torch.Tensor):
                heights.append(mask.shape[-2])
            return func(*args, **kwargs or {})

    with Watch():
        report = parity(step, out, generation=True)
    assert report.passed and max(heights, default=0) <= 16, report.verdict
    with editing(out / "config.json") as config:
        if "blocks" in config:
            config["blocks"]["sliding"][0]["module"]["sliding_window"] = 21
        else:
            config["sliding_window"] = 25
    report = parity(step, out)
    assert report.checks["function"] == "failed"
    assert any(found.cause == "window" and found.restores_agreement for found in report.diagnoses)


@pytest.mark.parametrize("folder", RECORDED, ids=lambda folder: folder.name)
def test_recordings_hold_with_every_product_in_onednn(folder, out, monkeypatch):
    monkeypatch.setattr("olmo_hybrid.parity.arithmetic._LARGE_WEIGHT", 0)
    convert(folder / "step300", out, dtype="float32", custom_code=True)
    assert parity(None, out, trace=folder / "activations.safetensors").passed
    assert parity(folder / "step300", out, generation=True).passed
    assert torch.nn.functional.linear is torch._C._nn.linear


def test_hashing_that_keeps_pace_still_covers_every_byte(out, monkeypatch):
    from olmo_hybrid.hub import verify

    with monkeypatch.context() as patched:
        for name in ("_LEAD_BYTES", "_BLOCK_BYTES"):
            patched.setattr(f"olmo_hybrid.parity.hashing.{name}", 1000)
        assert convert(
            fixture("hybrid-fla"), out, parity=True, max_shard_size="200KB"
        ).report.passed
        assert not parity(fixture("hybrid-postnorm"), out).passed
        assert parity(fixture("hybrid-fla"), out).passed
    assert verify(out).passed
