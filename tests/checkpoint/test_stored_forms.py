"""Every form in which OLMo-core or torch stores a checkpoint gives the same export."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from olmo_core.distributed.checkpoint import unshard_checkpoint

from olmo_hybrid.checkpoint.native.step import open_checkpoint
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.convert import convert
from olmo_hybrid.parity import parity
from olmo_hybrid_ref import load_model
from tests.handmade import write_chunks
from tests.ranks import LAYOUTS
from tests.support import TOKENIZER, assert_same_tensors, editing_weights, fixture, weights
from tests.training import on_ranks


def assert_converts(step, expected, out):
    convert(step, out, tokenizer=TOKENIZER, overwrite=True)
    assert_same_tensors(weights(out), weights(expected))


def test_shards_that_real_ranks_wrote(hybrid, verified, tmp_path, out, monkeypatch):
    on_ranks(4, "save", hybrid, tmp_path)
    for name in LAYOUTS:
        assert_converts(tmp_path / name, verified, out)
        assert parity(tmp_path / name, out).passed
    chunks = open_checkpoint(tmp_path / "fsdp-tp").tensors["blocks.0.feed_forward.w2.weight"].chunks
    assert [chunk.offsets for chunk in chunks] == [(0, 0), (0, 80), (32, 0), (32, 80)]

    taken = []

    def watched(read):
        return lambda *args: (args[3] and taken.append(args[1:])) or read(*args)

    for name in ("read", "read_bytes"):
        monkeypatch.setattr(LocalFolder, name, watched(getattr(LocalFolder, name)))
    assert_converts(tmp_path / "fsdp", verified, out)
    ours = {
        (c.file, c.start, c.length)
        for t in open_checkpoint(tmp_path / "fsdp").tensors.values()
        for c in t.chunks
    }
    assert {span for span in taken if span[0].endswith("distcp") and span[2] > 1} == ours
    assert {span[:2] for span in taken if span[0].endswith("distcp")} == {s[:2] for s in ours}


@pytest.mark.parametrize("seed", range(8))
def test_uneven_empty_and_strided_chunks_cut_on_any_axis(seed, step, verified, out, monkeypatch):
    write_chunks(step, load_model(step).state_dict(), seed)
    if seed % 2:
        monkeypatch.setattr(Folder, "piece_bytes", 2000)
        monkeypatch.setattr("olmo_hybrid.checkpoint.formats.blobs._MAX_READ", 700)
        monkeypatch.setattr("olmo_hybrid.checkpoint.formats.tensors._STRIDED_READ_BYTES", 5000)
    assert_converts(step, verified, out)


@pytest.mark.parametrize("nested", [True, False])
def test_torchs_own_writer(nested, step, verified, out):
    state = load_model(step).state_dict()
    shutil.rmtree(step / "model_and_optim")
    dcp.save(
        {"model": state, "step": 3} if nested else state, checkpoint_id=step / "model_and_optim"
    )
    assert_converts(step, verified, out)


def test_bfloat16_source(step, verified, out):
    with editing_weights(step) as state:
        state.update({name: value.bfloat16() for name, value in state.items()})
    assert_converts(step, verified, out)
    convert(step, out, dtype="float32", overwrite=True)
    assert parity(step, out).passed


def test_saved_without_checksums(step, verified, out):
    torch.serialization.set_crc32_options(False)
    try:
        write_chunks(step, load_model(step).state_dict(), seed=0)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_converts(step, verified, out)


@pytest.mark.parametrize("use_safetensors", [False, True])
@pytest.mark.parametrize("name", ["hybrid-fla", "hybrid-grouped"])
def test_unsharded(name, use_safetensors, tmp_path, out):
    folder, step = tmp_path / "unsharded", fixture(name)
    file, _ = unshard_checkpoint(
        step / "model_and_optim", folder, optim=False, use_safetensors=use_safetensors, quiet=True
    )
    shutil.copy(step / "config.json", folder)
    convert(step, tmp_path / "expected")
    for source in (folder, file):
        assert_converts(source, tmp_path / "expected", out)
    report = parity(file, out)
    assert report.passed, report.verdict
