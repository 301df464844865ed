"""FAIL means that the export is wrong."""

import pytest
import torch
from transformers import AutoTokenizer, core_model_loading
from transformers.models.olmo_hybrid.modeling_olmo_hybrid import (
    OlmoHybridForCausalLM,
    OlmoHybridMLP,
)

from olmo_hybrid.convert import convert
from olmo_hybrid.hub import push
from olmo_hybrid.parity import parity
from tests import architectures as a
from tests.handmade import flip_bit
from tests.support import cli, contents, editing, editing_weights, refused


def no_memory(*_, **__):
    torch.empty(1 << 60, dtype=torch.uint8)


def wrapped_interrupt(*_, **__):
    raise RuntimeError("Error calling __set_name__") from KeyboardInterrupt()


@pytest.mark.parametrize(
    ("owner", "name", "fault", "code"),
    [
        (OlmoHybridForCausalLM, "from_pretrained", no_memory, "out_of_memory"),
        (core_model_loading.Concatenate, "convert", no_memory, "out_of_memory"),
        (OlmoHybridMLP, "forward", no_memory, "out_of_memory"),
        (AutoTokenizer, "from_pretrained", lambda *_, **__: bytes(1 << 60), "out_of_memory"),
        (OlmoHybridForCausalLM, "from_pretrained", wrapped_interrupt, "interrupted"),
    ],
)
def test_the_machines_failure_is_no_verdict(owner, name, fault, code, hybrid, export, monkeypatch):
    before = contents(export)
    monkeypatch.setattr(owner, name, fault)
    assert refused("parity", hybrid, export)["code"] == code
    assert contents(export) == before


@pytest.mark.parametrize(
    "file", ["step300/model_and_optim/__0_0.distcp", "tokenizer/tokenizer.json"]
)
def test_unreadable_source_is_no_verdict(file, step, export):
    before = contents(export)
    flip_bit(step.parent / file, 3000 if "distcp" in file else 0)
    cli("parity", step, export, status=2)
    assert contents(export) == before


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    linear, full = a.block(a.delta_net(), a.PRE), a.block(a.attention(), a.POST)
    return a.save(a.model(*[linear, linear, linear, full] * 16), tmp_path_factory.mktemp("deep"), 1)


def test_noise_that_builds_up_passes_with_both_figures(deep, out, hub):
    convert(deep, out)
    report = parity(deep, out, generation=True)
    assert report.passed and "noise" in {point.verdict for point in report.points}
    assert report.tolerances["atol"] == 1e-3
    push(out, "lab/deep")
    for text in (report.verdict, hub.files("lab/deep")["README.md"].decode()):
        assert all(f"{report.noise[key]:.1e}" in text for key in ("error", "drift"))


def test_a_fault_too_small_for_any_one_layer_is_not_taken_for_noise(deep, out):
    convert(deep, out, dtype="float32")
    with editing(out / "model.safetensors") as tensors:
        for name in tensors:
            tensors[name] *= 1 + 5e-5 * name.endswith("down_proj.weight")
    report = parity(deep, out, check_weights=False)
    assert all(point.own.passed for point in report.points)
    assert not report.passed and report.noise is None


def test_shallow_model_is_not_run_again(hybrid, export):
    labels = set()
    assert parity(hybrid, export, progress=lambda label, *_: labels.add(label)).noise is None
    assert labels == {"Comparing"}


def test_wrong_step_is_said_in_a_few_lines(step, export):
    with editing_weights(step) as state:
        for weight in state.values():
            weight += 0.002 * torch.randn_like(weight)
    printed = cli("parity", step, export, status=1)
    assert "other weights of the same architecture" in printed and printed.count("\n") <= 4
