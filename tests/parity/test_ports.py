"""A user's own modeling code, as a folder and as an object."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from olmo_hybrid.convert import convert
from olmo_hybrid.parity import demo, parity
from tests import architectures as a
from tests.support import ROOT, cli, editing, fixture, read_json, refused

CODE = "modeling_tiny.py"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    demo(folder := tmp_path_factory.mktemp("made"), model="olmo2-tiny")
    return folder


@pytest.fixture
def port(made, tmp_path):
    """A correct port of the export."""
    folder = shutil.copytree(made / "export", tmp_path / "port")
    shutil.copytree(ROOT / "tests" / "parity" / "tiny_port", folder, dirs_exist_ok=True)
    return folder


def rewrite(port, old, new):
    code = (port / CODE).read_text()
    assert old in code
    (port / CODE).write_text(code.replace(old, new))


def check(made, port, **options):
    return parity(made / "step0", port, trust_remote_code=True, **options)


def test_code_runs_only_when_trusted(made, port, tmp_path):
    rewrite(port, "import torch\n", f"import torch\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    error = refused("parity", made / "step0", port)
    assert error["code"] == "untrusted_code" and "--trust-remote-code" in error["next_step"]
    assert not (tmp_path / "ran").exists()
    cli("parity", made / "step0", port, "--trust-remote-code")
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("F.silu", "F.gelu", "blocks.0.feed_forward"),
        ("attn_mask=mask", "attn_mask=None", "blocks.0.attention"),
        (
            "x = x + self.post_attention",
            "x = 1.01 * x + self.post_attention",
            "blocks.0",
        ),
        ("embed_tokens(input_ids)", "embed_tokens(input_ids) * 2", "embeddings.scaled"),
        ("layer(hidden, mask)", "layer(hidden, mask).add_(0.01)", "blocks.1.input"),
        ("logits=self", "logits=0.99 * self", "logits"),
    ],
)
def test_bugs_are_located(old, new, name, made, port):
    rewrite(port, old, new)
    report = check(made, port)
    assert (report.first_failure.name, report.checks["weights"]) == (name, "passed")


def test_error_in_the_code_names_its_line(made, port):
    rewrite(port, "F.silu", "F.no_such")
    failure = check(made, port).first_failure
    assert failure.layer == 0 and f"{CODE}, line" in failure.message


def test_weights_are_checked_where_their_names_are_known(made, port):
    with editing(port / "model.safetensors") as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"].view(torch.int16)[0, 0] += 1
    assert any(f.check == "weights" and f.layer == 1 for f in check(made, port).findings)


def test_other_names_are_reported_until_they_are_given(made, port):
    rewrite(port, "self_attn", "blender")
    with editing(port / "model.safetensors") as tensors:
        for name in list(tensors):
            tensors[name.replace("self_attn", "blender")] = tensors.pop(name)
    report = check(made, port)
    assert report.passed and report.unpaired == ["blocks.0.attention", "blocks.1.attention"]
    assert "model.layers.1.blender.q_proj.weight" in {piece.port for piece in report.weight_mapping}
    cli("push", port, "lab/port", "--dry-run")
    assert check(made, port, modules={"mixer": "blender"}).unpaired == []
    for bad, code in (
        ("mixer=absent", "module_not_found"),
        ("head=blender", "invalid_option"),
        ("mixer", "invalid_option"),
    ):
        error = refused("parity", made / "step0", port, "--trust-remote-code", "--module", bad)
        assert error["code"] == code


def test_without_layers_only_the_logits_are_compared(made, port):
    model = AutoModelForCausalLM.from_pretrained(made / "export")

    class Opaque(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = model.lm_head.weight

        def forward(self, ids):
            return model.float()(ids).logits

    report = parity(made / "step0", Opaque())
    assert report.passed and [point.name for point in report.points] == ["logits"]
    assert "blocks.1" in report.unpaired and any("No layers" in u for u in report.unchecked)


def test_receipt_and_card_name_all_the_code(made, port, hub):
    (port / "helper.py").write_text("from torch.nn.functional import silu  # noqa: F401\n")
    (port / "notes.py").write_text("")
    rewrite(port, "import torch\n", "import torch\nfrom .helper import silu\n")
    assert check(made, port).passed
    assert read_json(port / "parity_receipt.json")["code"]["files"] == ["helper.py", CODE]
    cli("push", port, "lab/port")
    files = hub.files("lab/port")
    assert "helper.py" in files and "notes.py" not in files
    assert b"TinyForCausalLM" in files["README.md"] and b"trust_remote_code" in files["README.md"]
    (port / "helper.py").write_text("silu = abs\n")
    error = refused("push", port, "lab/port")
    assert error["code"] == "unverified_export" and "helper.py" in error["cause"]


def test_port_against_an_export_and_in_its_stored_dtype(made, port, monkeypatch):
    monkeypatch.setattr("olmo_hybrid.parity.runners.port.loading._MOST_VALUES_IN_FLOAT32", 0)
    assert parity(made / "export", port, trust_remote_code=True).passed
    assert check(made, port).passed


def test_edited_bundled_code_is_a_port(out):
    convert(step := fixture("hybrid-postnorm"), out, custom_code=True)
    with open(out / "modeling_olmo_core.py", "a") as code:
        code.write("# Mine now.\n")
    assert parity(step, out).checks["files"] == "failed"
    report = parity(step, out, trust_remote_code=True, generation=True)
    assert report.passed and not report.unchecked and report.checks["generation"] == "passed"


@pytest.mark.parametrize(
    "name", ["olmo_hybrid", "llama", "olmoe", "qwen3_5_text", "olmo3", "gemma3_text"]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_model_object_is_checked_and_left_as_it_was(name, dtype, tmp_path, out):
    convert(step := a.save(a.PLAIN[name], tmp_path / "run"), out)
    model = AutoModelForCausalLM.from_pretrained(out, dtype=dtype).train()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    report = parity(step, model, generation=True)
    assert report.passed and not (report.unpaired or report.unchecked), report.verdict
    assert model.training and not (out / "parity_receipt.json").exists()
    for key, value in model.state_dict().items():
        assert value.dtype == before[key].dtype and torch.equal(value, before[key])

    model.model.layers[1].mlp.register_forward_hook(lambda _, inputs, output: output + 0.01)
    assert parity(step, model).failing_layers == [1]


def test_rounded_buffers_pass_and_wrong_ones_fail(tmp_path, out):
    convert(step := a.save(a.PLAIN["gemma3_text"], tmp_path / "run"), out, max_sequence_length=64)
    model = AutoModelForCausalLM.from_pretrained(out).to(torch.bfloat16)
    report = parity(step, model, length=24)
    assert report.passed and any("inv_freq" in note for note in report.notes), report.verdict
    assert {buffer.dtype for buffer in model.buffers()} == {torch.bfloat16}
    model.model.embed_tokens.embed_scale *= 1.01
    assert parity(step, model, length=24).first_failure.name == "embeddings.scaled"


def test_port_may_pad_its_vocabulary_with_unlikely_ids(made, port):
    with editing(port / "config.json") as config:
        config["vocab_size"] += 8
    with editing(port / "model.safetensors") as tensors:
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = torch.nn.functional.pad(tensors[name], (0, 0, 0, 8))
    report = check(made, port, gradients=True)
    assert report.passed and not report.unchecked, report.verdict
    with editing(port / "model.safetensors") as tensors:
        tensors["lm_head.weight"][-1] = 1
    assert [diagnosis.cause for diagnosis in check(made, port).diagnoses] == ["untrained padding"]
