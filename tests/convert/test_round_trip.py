"""Import, train and export gives back the user's model."""

import json
import re
import shlex
import shutil

import pytest
import torch
from olmo_core.data.utils import get_document_lengths
from transformers import AutoTokenizer

from olmo_hybrid.convert import convert, import_model
from olmo_hybrid.hub import push
from olmo_hybrid.parity import parity
from olmo_hybrid_ref import load_model
from tests import architectures as a
from tests.support import ROOT, cli, contents, editing, read_json, refused, weights

SAME = ("config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja", "LICENSE")


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return [
        code for kind, code in re.findall(r"```(\w*)\n(.*?)```", text, re.S) if kind == language
    ]


@pytest.fixture
def model(hybrid, tmp_path):
    """As published: a long context, sampling defaults, a license and no pad token."""
    convert(hybrid, folder := tmp_path / "model", trim_vocab=True, max_sequence_length=8192)
    (folder / "olmo_hybrid_manifest.json").unlink()
    with editing(folder / "tokenizer_config.json") as config:
        del config["pad_token"]
    with editing(folder / "config.json") as config:
        config["pad_token_id"] = None
    with editing(folder / "generation_config.json") as config:
        del config["pad_token_id"]
        config.update(do_sample=True, temperature=0.6)
    (folder / "LICENSE").write_text("Terms")
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n# Theirs\n")
    return folder


def assert_gives_back(export, model):
    for name in SAME:
        read = read_json if name.endswith(".json") else lambda path: path.read_text()
        assert read(export / name) == read(model / name), name


def later_step(native, step, *, keeps_record, load_path):
    shutil.copytree(native / "model_and_optim", step / "model_and_optim")
    imported = read_json(native / "config.json")
    config = imported if keeps_record else {key: imported[key] for key in ("model", "dataset")}
    config |= {"train_module": {"max_sequence_length": 128}, "trainer": {"load_path": load_path}}
    (step / "config.json").write_text(json.dumps(config))
    return step


def test_the_manual_runs_as_printed_with_the_real_trainer(model, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    importing, exporting = blocks("import.md", "")
    cli(*shlex.split(importing.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)))[1:])
    script = {}
    exec(blocks("import.md", "python")[0], script)
    assert "PASS" in cli(*shlex.split(exporting)[1:])
    assert_gives_back(tmp_path / "export", model)
    before, after = (weights(f)["lm_head.weight"].float() for f in (model, tmp_path / "export"))
    assert 0 < (after - before).abs().max() < 0.05

    exec(blocks("python.md", "python")[0], script)
    remote = hub.files("my-org/my-model", f"step{script['trainer'].global_step}")
    assert remote["LICENSE"] == b"Terms" and b"license: apache-2.0" in remote["README.md"]


def test_a_step_is_traced_through_every_load_path(model, tmp_path, out):
    import_model(model, native := tmp_path / "native", pad_vocab=128)
    later_step(native, tmp_path / "a" / "step1", keeps_record=False, load_path="native/")
    step = later_step(
        native, tmp_path / "b" / "step2", keeps_record=False, load_path=f"{tmp_path}/a"
    )
    convert(step, out)
    assert_gives_back(out, model)
    native.rename(tmp_path / "gone")
    assert parity(step, out, tokenizer=model).passed


def test_tokenizer_comes_from_the_imported_revision(model, hub, tmp_path, out):
    hub.put("lab/revised", contents(model))
    import_model("lab/revised", native := tmp_path / "native")
    hub.put("lab/revised", {"chat_template.jinja": b"{{ messages }}", "LICENSE": b"Other"})
    step = later_step(native, tmp_path / "run" / "step1", keeps_record=True, load_path=str(native))
    shutil.rmtree(native)
    cli("convert", step, out, "--parity")
    assert_gives_back(out, model)
    assert "LICENSE" in push(out, "lab/model", dry_run=True).files


def test_a_config_sends_no_request_elsewhere(model, hub, tmp_path, out):
    import_model(model, native := tmp_path / "native")
    step = later_step(native, tmp_path / "run" / "step1", keeps_record=True, load_path=hub.url)
    error = refused("convert", step, out)
    assert error["code"] == "tokenizer_not_found" and "load_path" in error["cause"]
    assert not hub.requests
    assert "LICENSE could not be found" in convert(step, out, no_tokenizer=True).notes[-1]


def test_olmo_core_finds_the_ends_of_documents(export, out):
    import_model(export, out)
    ids = read_json(out / "config.json")["dataset"]["tokenizer"]
    packed = torch.tensor([1, 2, ids["eos_token_id"]] * 100)
    assert len(get_document_lengths(packed, ids["eos_token_id"], ids.get("bos_token_id"))) == 100


def test_eos_used_for_padding_is_not_exported_as_the_pad_token(step, out):
    with editing(step.parent / "tokenizer" / "tokenizer_config.json") as config:
        del config["pad_token"]
    with editing(step / "config.json") as config:
        config["dataset"]["tokenizer"]["pad_token_id"] = 496
    convert(step, out)
    assert read_json(out / "config.json")["pad_token_id"] is None


@pytest.mark.parametrize("file", ["tokenizer_config.json", "added_tokens.json"])
def test_tokens_that_tokenizer_json_lacks_are_kept(file, export, out, tmp_path):
    if file == "added_tokens.json":
        (export / file).write_text('{"<|spare|>": 500}')
    else:
        with editing(export / file) as config:
            config["added_tokens_decoder"] = {"500": {"content": "<|spare|>", "special": True}}
    import_model(export, native := tmp_path / "native")
    cli("parity", native, export)
    cli("convert", native, out, "--parity")
    assert AutoTokenizer.from_pretrained(out)("a<|spare|>").input_ids[-1] == 500


def test_added_token_past_the_embeddings_comes_back(model, tmp_path, out):
    (model / "added_tokens.json").write_text('{"<image>": 500}')
    import_model(model, native := tmp_path / "native")
    assert convert(native, out, parity=True).report.passed
    assert read_json(out / "config.json")["vocab_size"] == 500


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 10_000, "rope_scaling": YARN},
        {"rope_parameters": YARN | {"rope_theta": 10_000}},
    ],
)
def test_olmo3s_older_rope_spellings(spelling, tmp_path, out):
    step = a.save(a.PLAIN["olmo3/other-theta"], tmp_path)
    convert(step, out, dtype="float32")
    with editing(out / "config.json") as config:
        del config["rope_parameters"], config["rope_theta"], config["rope_scaling"]
        config.update(spelling)
    assert "older, single set" in cli("import", out, native := tmp_path / "native")
    ids = torch.arange(150)[None]
    assert torch.equal(load_model(native)(ids), load_model(step)(ids))
