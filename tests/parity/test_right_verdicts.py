"""A verdict blames the right place, and rests on what users would really get."""

import math
import shutil
from unittest.mock import patch

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.olmo_hybrid import modeling_olmo_hybrid as stock

from olmo_hybrid.convert import convert
from olmo_hybrid.hub import push
from olmo_hybrid.parity import parity, record
from tests import architectures as a
from tests.faults import FAULTS
from tests.support import cli, editing, editing_weights, hf_logits, read_json, token_ids


def failing(report):
    return [point.name for point in report.points if point.verdict == "FAIL"]


def loaded(export, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(export, dtype=dtype, trust_remote_code=True)


def scale(export, name, factor):
    with editing(export / "model.safetensors") as tensors:
        tensors[f"model.layers.{name}.weight"] *= factor


# Sublayers


@pytest.mark.parametrize("kind", ["export", "object", "trace"])
def test_a_wrong_mixer_leaves_its_mlp_right(kind, hybrid, export, tmp_path):
    scale(export, "1.linear_attn.o_proj", 2)
    if kind == "trace":
        report = parity(None, export, trace=record(hybrid, tmp_path / "t", dtypes=["bfloat16"]))
    else:
        report = parity(hybrid, loaded(export, "auto") if kind == "object" else export)
    assert failing(report) == ["blocks.1.attention", "blocks.1"]


@pytest.mark.parametrize("norm", ["1.input_layernorm", "3.post_attention_layernorm"])
def test_a_wrong_norm_fails_only_its_layer(norm, hybrid, export):
    scale(export, norm, 2)
    assert failing(parity(hybrid, export, check_weights=False)) == [f"blocks.{norm[0]}"]


def test_two_wrong_sublayers_both_fail(hybrid, export):
    scale(export, "1.linear_attn.o_proj", 2)
    scale(export, "1.mlp.down_proj", 2)
    expected = ["blocks.1.attention", "blocks.1.feed_forward", "blocks.1"]
    assert failing(parity(hybrid, export)) == expected


# Between layers


@pytest.mark.parametrize("kind", ["export", "object"])
@pytest.mark.parametrize(("after", "name"), [(0, "blocks.1.input"), (3, "lm_head.norm.input")])
def test_a_change_between_layers_fails_there(kind, after, name, hybrid, export, monkeypatch):
    forward = stock.OlmoHybridModel.forward

    def forward_with_scale(self, *args, **kwargs):
        layers = list(self.layers)
        layer = layers[after]
        layers[after] = lambda *args, **kwargs: layer(*args, **kwargs).mul_(1.01)
        with patch.dict(vars(self), layers=layers):
            return forward(self, *args, **kwargs)

    monkeypatch.setattr(stock.OlmoHybridModel, "forward", forward_with_scale)
    report = parity(hybrid, loaded(export, "auto") if kind == "object" else export)
    assert failing(report) == [name] and report.first_failure.name == name
    assert [diagnosis.cause for diagnosis in report.diagnoses] == ["change between layers"]


# Fast decays


def forget_quickly(step, log_factor=2):
    """Digits are lost where a token that forgets a lot comes before some that forget little."""
    with editing_weights(step) as state:
        for name in state:
            if name.endswith("A_log"):
                state[name] += log_factor
            elif name.endswith("w_a.weight"):
                state[name] *= 10
    return step


@pytest.fixture(scope="module")
def fast(hybrid, tmp_path_factory):
    run = shutil.copytree(hybrid.parent, tmp_path_factory.mktemp("fast") / "run")
    return forget_quickly(run / hybrid.name)


def test_fast_decays_pass_with_both_figures(fast, out, hub, tmp_path):
    convert(fast, out)
    result, page = tmp_path / "report.json", tmp_path / "report.html"
    printed = cli("parity", fast, out, "--generation", "--json", result, "--html", page)
    report = read_json(result)
    layer = next(row for row in report["settled"] if row["name"].count(".") == 1)
    assert layer["float64_relative"] < report["tolerances"]["isolated_rtol"] == 1e-4
    assert layer["float32_relative"] > 1e-4 and report["checks"]["generation"] == "passed"
    push(out, "lab/fast")
    for text in (printed, page.read_text(), hub.files("lab/fast")["README.md"].decode()):
        assert f"{layer['float32_relative']:.1e}" in text
        assert f"{layer['float64_relative']:.1e}" in text


def test_fast_decays_pass_in_a_port(fast, out):
    convert(fast, out)
    report = parity(fast, loaded(out, "auto"), generation=True)
    assert report.passed and report.settled


def test_a_large_float32_error_fails_with_its_cause(step, out):
    convert(forget_quickly(step, log_factor=8), out)
    report = parity(step, out)
    assert not report.passed and not report.settled
    assert {diagnosis.cause for diagnosis in report.diagnoses} == {"float32 precision"}


def test_a_small_fault_in_the_kernel_is_not_settled(fast, out, monkeypatch):
    kernel = stock.torch_chunk_gated_delta_rule

    def slightly_wrong(*args, beta, **kwargs):
        return kernel(*args, beta=1.002 * beta, **kwargs)

    monkeypatch.setattr(stock, "torch_chunk_gated_delta_rule", slightly_wrong)
    convert(fast, out)
    report = parity(fast, out)
    assert not report.passed and report.points[3].own.relative < 1e-2


def test_a_narrow_fault_is_not_settled(fast, out):
    (fault,) = [fault for fault in FAULTS if "`q_proj` 1%" in fault.name]
    convert(fast, out, dtype="float32")
    with editing(out / "model.safetensors") as tensors:
        fault.plant(tensors, {})
    assert parity(fast, out, check_weights=False).failing_layers == [fault.layer]


# float16


def amplify_inside(step, factor):
    """Make the last layer's inner MLP values larger. The norm after that MLP hides them."""
    with editing_weights(step) as state:
        state["blocks.3.feed_forward.w1.weight"] *= factor
        state["blocks.3.feed_forward.w3.weight"] *= factor
        state["blocks.3.feed_forward.w2.weight"] /= factor


@pytest.mark.parametrize(("factor", "overflows"), [(1, False), (1000, True)])
def test_float16_fails_if_it_overflows_inside_a_layer(factor, overflows, step, out):
    amplify_inside(step, factor)
    convert(step, out, dtype="float16")
    assert loaded(out, "auto")(token_ids()).logits.isfinite().all() != overflows
    report = parity(step, out)
    assert report.passed != overflows and report.checks["function"] == "passed"
    if overflows:
        assert report.first_failure.name == "the input of blocks.3.mlp.down_proj"
        assert "--dtype bfloat16" in report.diagnoses[0].fix


def test_float16_fails_if_it_overflows_inside_an_expert(tmp_path, out):
    step = a.save(a.model(a.experts("dropless")), tmp_path)
    with editing_weights(step) as state:
        for name, factor in {"w1": 1e3, "w3": 1e3, "w2": 1e-4}.items():
            state[f"blocks.0.feed_forward_moe.experts.mlp.{name}"] *= factor
    convert(step, out, dtype="float16")
    assert parity(step, out).first_failure.name.startswith("blocks.0.mlp.experts")


# Loss


def test_a_prompt_gives_each_loss(hybrid, export, tmp_path, monkeypatch):
    monkeypatch.setattr("olmo_hybrid.parity.runners.base._ROW_CHUNK_BYTES", 1 << 15)
    prompt = "The model reads this text, and predicts each next token of it."
    ids = AutoTokenizer.from_pretrained(export)(prompt, return_tensors="pt").input_ids

    def true_loss():
        return F.cross_entropy(hf_logits(export, ids)[0, :-1], ids[0, 1:]).item()

    right = true_loss()
    scale(export, "1.mlp.down_proj", 8)
    result = tmp_path / "report.json"
    printed = cli("parity", hybrid, export, "--prompt", prompt, "--json", result, status=1)
    loss = read_json(result)["loss"]
    expected = {"source": right, "export": true_loss(), "uniform": math.log(512)}
    assert loss == pytest.approx(expected, abs=1e-4)
    assert all(f"{value:.4f}" in printed for value in loss.values())
