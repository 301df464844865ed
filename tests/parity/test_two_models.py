"""`parity` and `diff` on two exports, two native checkpoints, or one of each."""

import subprocess
import sys

import pytest
import torch

from olmo_hybrid.checkpoint.storage.folders import Folder
from olmo_hybrid.convert import convert, diff, import_model
from olmo_hybrid.hub import push
from olmo_hybrid.parity import parity
from tests import architectures as a
from tests.servers.files import FileServer
from tests.support import (
    cli,
    contents,
    editing,
    editing_weights,
    fixture,
    read_json,
    refused,
    weights,
)

EVERY = a.PLAIN | a.REARRANGED
UP = "model.layers.2.mlp.up_proj.weight"


def test_two_schemas_of_one_model(hybrid):
    before = contents(hybrid)
    report = parity(fixture("hybrid-fla"), hybrid)
    assert report.passed and report.checks["weights"] == report.checks["settings"] == "passed"
    assert "SAME" in cli("diff", fixture("hybrid-fla"), hybrid)
    assert contents(hybrid) == before


@pytest.mark.parametrize("name", EVERY)
def test_every_layout_meets_every_other(name, tmp_path, out, monkeypatch):
    step = a.save(EVERY[name], tmp_path / "run")
    other = a.save(EVERY[name], tmp_path / "other", seed=1)
    convert(step, out, dtype="float32", custom_code=True)
    convert(other, far := tmp_path / "far", dtype="float32", custom_code=True)
    import_model(out, back := tmp_path / "back", pad_vocab=96)
    report = parity(step, back)
    # Adding one to a norm weight and taking it off again may round.
    assert report.passed or name.startswith(("gemma", "qwen3_5")), report.verdict

    monkeypatch.setattr(Folder, "piece_bytes", 5000)
    assert diff(step, out).same and diff(out, step).same
    assert max(tensor.relative for tensor in diff(step, back).tensors) < 1e-7
    ours, theirs = weights(out), weights(far)
    for found in (diff(out, far), diff(step, far), diff(out, other)):
        assert {tensor.name for tensor in found.tensors} == ours.keys() and not found.unpaired
        for tensor in found.tensors:
            gap = theirs[tensor.name] - ours[tensor.name]
            assert tensor.max_abs == gap.abs().max()
            relative = (gap.norm() / ours[tensor.name].norm()).nan_to_num().item()
            assert tensor.relative == pytest.approx(relative, rel=1e-4)


def test_native_fault_is_located(hybrid, step, tmp_path):
    name = "blocks.2.feed_forward.w1.weight"
    with editing_weights(step) as state:
        state[name] *= 1.5
    assert parity(hybrid, step).failing_layers == [2]
    said = cli("diff", hybrid, step, "--json", tmp_path / "d.json", status=1)
    (changed,) = [t for t in read_json(tmp_path / "d.json")["tensors"] if t["max_abs"]]
    assert changed["name"] == name and changed["relative"] == pytest.approx(0.5)
    assert "layers.2" in said and "1 of" in said


def test_native_settings_differ(hybrid, step):
    (config := step / "config.json").write_text(config.read_text().replace("500000", "400000"))
    assert parity(hybrid, step).failing_layers == [3]
    assert "rope" in diff(hybrid, step).config[0]


@pytest.mark.parametrize("name", ["hybrid-grouped", "moe-dropless", "kda-moe"])
def test_two_exports_in_either_order(name, tmp_path):
    float32, bfloat16 = tmp_path / "float32", tmp_path / "bfloat16"
    convert(fixture(name), float32, dtype="float32")
    convert(fixture(name), bfloat16, trim_vocab=True, max_shard_size="200KB")
    for pair in ((float32, bfloat16), (bfloat16, float32)):
        report = parity(*pair, generation=True)
        assert report.passed and report.checks["tokenizer"] == "passed", report.verdict
        assert not (pair[1] / "parity_receipt.json").exists()
    found = diff(float32, bfloat16)
    assert not found.same and "only by rounding" in found.notes[0]
    assert any("vocab_size is 512, but B has 500" in line for line in found.config)


def test_fault_between_exports_is_diagnosed(verified, export):
    with editing(export / "model.safetensors") as tensors:
        tensors[UP] = tensors[UP] * 2
    receipt = (export / "parity_receipt.json").read_bytes()
    report = parity(verified, export)
    assert report.failing_layers == [2] and report.diagnoses[0].cause == "scaled tensor"
    assert (export / "parity_receipt.json").read_bytes() == receipt
    with editing(export / "model.safetensors") as tensors:
        del tensors[UP]
    assert refused("parity", export, verified)["code"] == "invalid_original"
    assert diff(verified, export).unpaired == [
        f"{UP} {list(weights(verified)[UP].shape)} is only in A"
    ]


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("config.json", {"rms_norm_eps": 1e-3}, "rms_norm_eps"),
        ("config.json", {"max_position_embeddings": 7}, "max_position_embeddings"),
        ("generation_config.json", {"temperature": 0.5}, "temperature"),
        ("tokenizer_config.json", {"padding_side": "left"}, "padding_side"),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "normalizer"),
    ],
)
def test_small_files_differ(file, change, named, verified, export):
    assert diff(verified, export).same
    with editing(export / file) as document:
        document |= change
    assert named in cli("diff", verified, export, status=1)


def test_values_that_are_not_finite(verified, export, tmp_path):
    with editing(export / "model.safetensors") as tensors:
        tensors["model.layers.0.linear_attn.A_log"][0] = -torch.inf
        tensors[UP][0, 0] = torch.nan
    assert diff(export, export).same
    cli("diff", verified, export, "--json", tmp_path / "d.json", status=1)
    assert sum(t["max_abs"] is None for t in read_json(tmp_path / "d.json")["tensors"]) == 2


def test_other_architectures_are_refused(hybrid):
    assert refused("diff", hybrid, fixture("moe-dropless"))["code"] == "architecture_mismatch"
    cli("parity", hybrid, fixture("moe-dropless"), status=1)


def test_diff_of_remote_models_without_torch(hybrid, export, hub):
    push(export, "lab/model")
    with FileServer(hybrid.parent) as steps, FileServer(export.parent) as exports:
        assert diff(f"{steps.url}/step300", hybrid).same
        assert diff(f"{exports.url}/export", "lab/model").same
    code = "import sys; from olmo_hybrid.convert import diff; diff(*sys.argv[1:]); "
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, hybrid, export]).returncode == 0
