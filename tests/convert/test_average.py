"""`average` writes the mean of steps of one model, and refuses any others."""

import json
import shutil

import pytest
import torch

from olmo_hybrid.convert import average, convert, diff, import_model
from olmo_hybrid.hub import push
from olmo_hybrid_ref import load_model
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
)
from tests.training import weights_at_start


def assert_mean(out, steps, weights):
    states = [load_model(step).state_dict() for step in steps]
    for name, value in load_model(out).state_dict().items():
        terms = [
            weight * state[name].double() for weight, state in zip(weights, states, strict=True)
        ]
        torch.testing.assert_close(value.double(), sum(terms) / sum(weights), rtol=1e-6, atol=2e-7)


@pytest.mark.parametrize("name", ["olmo_hybrid/complex", "llama", "flex_olmo/capacity", "olmo3moe"])
@pytest.mark.parametrize("at_once", [1, 2, 16])
def test_mean_in_any_number_of_passes(name, at_once, tmp_path, out, monkeypatch):
    monkeypatch.setattr("olmo_hybrid.convert.average_checkpoints._STEPS_IN_A_PASS", at_once)
    monkeypatch.setattr("olmo_hybrid.checkpoint.formats.dcp_writer._CHUNK_BYTES", 7000)
    monkeypatch.setattr("olmo_hybrid.checkpoint.storage.folders.Folder.piece_bytes", 5000)
    steps = [a.save((a.PLAIN | a.REARRANGED)[name], tmp_path / str(n), seed=n) for n in range(4)]
    average(steps, out, weights=[1, 0, 2.5, 4])
    assert_mean(out, steps, [1, 0, 2.5, 4])


def test_soup_of_two_schemas_and_locations_reaches_the_trainer_and_the_hub(
    step, tmp_path, out, hub
):
    with editing_weights(step) as state:
        for value in state.values():
            value *= 1.01
    older = fixture("hybrid-fla")
    with FileServer(step.parent, query="key=hush") as server:
        cli("average", older, f"{server.url}/step300?key=hush", out)
    assert_mean(out, [older, step], [1, 1])
    mean = load_model(out).state_dict()
    assert all(torch.equal(v, mean[n]) for n, v in weights_at_start(out, tmp_path / "w").items())
    assert convert(out, tmp_path / "export", parity=True).report.passed
    push(tmp_path / "export", "lab/soup")
    files = hub.files("lab/soup")
    assert b"| step300 | 0.5 |" in files["README.md"]
    assert not any(b"hush" in data or b"hybrid-fla" in data for data in files.values())


def test_flat_steps_and_an_imports_settings(tmp_path, out):
    convert(
        flat := fixture("kda-moe"),
        first := tmp_path / "first",
        dtype="fp32",
        max_sequence_length=999,
    )
    (first / "LICENSE").write_text("Terms")
    import_model(first, back := tmp_path / "back")
    average([back, flat], out)
    shutil.rmtree(back)
    convert(out, tmp_path / "second", dtype="fp32")
    assert diff(first, tmp_path / "second").same and (tmp_path / "second" / "LICENSE").exists()


def _rope(step):
    (config := step / "config.json").write_text(config.read_text().replace("500000", "400000"))


def _pairing(step):
    config = read_json(step / "config.json")
    config["model"]["block"]["attn"]["sequence_mixer"]["rope"]["name"] = "complex"
    (step / "config.json").write_text(json.dumps(config))


def _tokenizer(step):
    with editing(step.parent / "tokenizer" / "tokenizer.json") as tokenizer:
        tokenizer["normalizer"] = {"type": "Lowercase"}


def _end_of_text(step):
    with editing(step / "config.json") as config:
        config["dataset"]["tokenizer"]["eos_token_id"] = 3


def _nan(step):
    with editing_weights(step) as state:
        state["lm_head.norm.weight"][0] = torch.nan


@pytest.mark.parametrize(
    ("change", "code", "named"),
    [
        (_rope, "architecture_mismatch", "rope"),
        (_pairing, "architecture_mismatch", "blocks.3.attention"),
        (_tokenizer, "tokenizer_mismatch", "normalizer"),
        (_end_of_text, "tokenizer_mismatch", "eos_token_id"),
        (_nan, "non_finite_weights", "NaN"),
    ],
)
def test_steps_of_different_models_are_refused_by_name(change, code, named, hybrid, step, out):
    change(step)
    error = refused("average", hybrid, hybrid, step, out)
    assert error["code"] == code
    assert named in error["cause"] and str(step) in error["cause"] and not out.exists()


@pytest.mark.parametrize("weights", ["1", "1,-1", "0,0", "1,nan", "a,b", "0,5,0,5"])
def test_bad_weights(weights, hybrid, out):
    error = refused("average", hybrid, hybrid, out, "--weights", weights)
    assert error["code"] == "invalid_option" and "2 numbers" in error["next_step"]


def test_forgotten_output_replaces_no_step(hybrid, step):
    before = contents(step)
    assert refused("average", hybrid, step, "--overwrite")["code"] == "missing_option"
    cli("average", hybrid, hybrid, step, "--overwrite", status=2)
    assert contents(step) == before


@pytest.mark.parametrize("is_old_receipt", [False, True])
def test_parent_folders_are_not_published(is_old_receipt, hybrid, tmp_path, out, hub):
    runs = [shutil.copytree(hybrid.parent, tmp_path / f"client-{n}" / "run") for n in "ab"]
    mean = average([run / hybrid.name for run in runs], out)
    # The manifest keeps the longer names, as it did in release 0.1.0.
    assert mean.ingredients[0]["name"] == "client-a/run/step300"
    convert(out, export := tmp_path / "export", parity=True)
    with editing(export / "parity_receipt.json") as receipt:
        assert "client-" not in str(receipt)
        if is_old_receipt:
            receipt["source"]["ingredients"] = mean.ingredients
    push(export, "lab/soup")
    assert not any(b"client-" in data for data in hub.files("lab/soup").values())


@pytest.mark.parametrize("has_record", [True, False])
def test_average_remembers_a_borrowed_architecture(has_record, hybrid, step, export, tmp_path, out):
    average([hybrid, step], out, config=export)
    if not has_record:
        with editing(out / "config.json") as config:
            del config["olmo_hybrid_borrowed"]
    assert "borrowed" in convert(out, tmp_path / "soup", parity=True).notes[0]
    assert read_json(tmp_path / "soup" / "parity_receipt.json")["source"]["borrowed"]


@pytest.mark.parametrize("at_once", [1, 16])
def test_warns_of_repeated_and_unrelated_steps(at_once, hybrid, step, tmp_path, monkeypatch):
    monkeypatch.setattr("olmo_hybrid.convert.average_checkpoints._STEPS_IN_A_PASS", at_once)
    (repeated,) = average([hybrid, step], tmp_path / "twice").notes
    assert "given twice" in repeated

    with editing_weights(step) as state:
        for value in state.values():
            value += value.square().mean().sqrt() * torch.randn_like(value)
    assert average([hybrid, step], tmp_path / "related").notes == []

    seeds = [a.save(a.hybrid(), tmp_path / f"seed{seed}", seed) for seed in (1, 2)]
    (unrelated,) = average(seeds, tmp_path / "unrelated").notes
    assert "seed1/step1 and seed2/step1 look unrelated" in unrelated
