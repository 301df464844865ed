"""`parity --packed`: several documents in one row, against the original on each alone."""

import inspect
import shutil
from itertools import accumulate

import pytest
import torch
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening
from transformers.models.olmo2 import modeling_olmo2
from transformers.models.olmo_hybrid import modeling_olmo_hybrid

from olmo_hybrid.convert import convert
from olmo_hybrid.hub import push, verify
from olmo_hybrid.parity import parity
from olmo_hybrid.parity.runners.packing import document_lengths
from olmo_hybrid_ref import load_model
from tests import architectures as a
from tests.support import cli, editing, editing_weights, fixture, read_json, refused, token_ids

RECEIPT = "parity_receipt.json"
PORT = """
from transformers import Olmo2ForCausalLM


class Port(Olmo2ForCausalLM):
    def forward(self, input_ids, attention_mask=None, position_ids=None, **kwargs):
        return super().forward(input_ids, attention_mask, POSITIONS, **kwargs)
"""


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """A checkpoint with attention only, and its export."""
    folder = tmp_path_factory.mktemp("dense")
    step = a.save(a.PLAIN["olmo2"], folder / "run")
    convert(step, folder / "export", dtype="float32")
    return step, folder / "export"


def causes(report):
    return [(diagnosis.layer, diagnosis.cause) for diagnosis in report.diagnoses]


def reset_kernels(monkeypatch, *, convolution, state):
    """Make transformers' hybrid run some of its kernels on one document at a time."""
    convolve = inspect.unwrap(modeling_olmo_hybrid.causal_conv1d_fn)
    recur = inspect.unwrap(modeling_olmo_hybrid.torch_chunk_gated_delta_rule)
    layer_class = modeling_olmo_hybrid.OlmoHybridLinearAttentionDecoderLayer
    forward = layer_class.forward
    starts = []

    def find_documents(layer, hidden, **kwargs):
        starts[:] = ((kwargs["position_ids"][0, 1:] == 0).nonzero().flatten() + 1).tolist()
        return forward(layer, hidden, **kwargs)

    def convolve_each(hidden, **kwargs):
        return torch.cat([convolve(part, **kwargs) for part in hidden.tensor_split(starts, -1)], -1)

    def recur_each(q, k, v, g, beta, **kwargs):
        outputs = []
        documents = [tensor.tensor_split(starts, 1) for tensor in (q, k, v, g, beta)]
        for document in zip(*documents, strict=True):
            output, last_state = recur(*document, **kwargs)
            outputs.append(output)
        return torch.cat(outputs, 1), last_state

    monkeypatch.setattr(layer_class, "forward", find_documents)
    if convolution:
        monkeypatch.setattr(modeling_olmo_hybrid, "causal_conv1d_fn", convolve_each)
    if state:
        monkeypatch.setattr(modeling_olmo_hybrid, "torch_chunk_gated_delta_rule", recur_each)


@pytest.mark.quick
def test_documents_fill_the_row_and_start_off_chunk_edges():
    assert document_lengths(135) == [36, 2, 70, 1, 26]
    for num_tokens in range(8, 3000):
        lengths = document_lengths(num_tokens)
        assert sum(lengths) == num_tokens and min(lengths) == 1
        assert all(start % 64 for start in accumulate(lengths[:-1]))


def test_stock_hybrid_leaks_but_is_pushed(hybrid, export, hub, tmp_path):
    page = tmp_path / "report.html"
    shown = cli("parity", hybrid, export, "--packed", "--html", page, status=1)
    assert "recurrent state" in shown and "Packed documents" in page.read_text()
    packed = read_json(export / RECEIPT)["packed"]
    assert (packed["passed"], packed["stock_class"], packed["first_layer"]) == (False, True, 0)
    assert packed["causes"] == ["recurrent state", "convolution"]
    assert verify(export).passed

    assert parity(hybrid, export).passed
    receipt = read_json(export / RECEIPT)
    assert (receipt["packed"], receipt["checks"]["packed"]) == (packed, "failed")
    push(export, "lab/model")
    assert "not kept apart** from layer 0" in hub.files("lab/model")["README.md"].decode()

    with editing(export / "config.json") as config:
        config["comment"] = "other files"
    assert parity(hybrid, export).passed and read_json(export / RECEIPT)["packed"] is None


def test_error_is_what_a_trainer_gets(hybrid, out):
    convert(hybrid, out, dtype="float32")
    ids = token_ids(40)
    report = parity(hybrid, out, packed=True, input_ids=ids[0].tolist())
    documents = ids.split(report.packed.documents, 1)
    batch = DataCollatorWithFlattening()([{"input_ids": document[0]} for document in documents])
    original = load_model(hybrid)
    with torch.no_grad():
        actual = AutoModelForCausalLM.from_pretrained(out)(**batch, use_cache=False).logits
        expected = torch.cat([original(document) for document in documents], 1)
    error = (actual - expected).abs().max().item()
    assert report.packed.calls[0].outputs[-1].max_abs == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize(
    ("convolution", "state", "expected"),
    [
        (True, True, []),
        (True, False, [(0, "recurrent state")]),
        (False, True, [(0, "convolution")]),
    ],
)
def test_leaks_in_a_recurrent_layer(convolution, state, expected, hybrid, export, monkeypatch):
    reset_kernels(monkeypatch, convolution=convolution, state=state)
    report = parity(hybrid, export, packed=True)
    assert (report.passed, causes(report)) == (not expected, expected)


def test_fast_decays_are_no_leak(step, out, monkeypatch):
    with editing_weights(step) as state:
        for layer in range(3):
            state[f"blocks.{layer}.attention.A_log"] += 2
            state[f"blocks.{layer}.attention.w_a.weight"] *= 10
    convert(step, out)
    reset_kernels(monkeypatch, convolution=True, state=True)
    report = parity(step, out, packed=True)
    assert report.passed and report.checks["packed"] == "passed"
    assert report.settled


def test_a_large_leak_is_not_run_again_in_float64(hybrid, export, monkeypatch):
    monkeypatch.delattr("olmo_hybrid.parity.float64.Float64Recurrences")
    assert parity(hybrid, export, packed=True).checks["packed"] == "failed"


def test_positions_that_run_on_are_named(dense, monkeypatch):
    step, export = dense
    rotate = modeling_olmo2.apply_rotary_pos_emb
    model = AutoModelForCausalLM.from_pretrained(export)

    def rotate_keys_by_place_in_row(q, k, cos, sin):
        in_row = model.model.rotary_emb(k, torch.arange(k.shape[2])[None])
        return rotate(q, k, cos, sin)[0], rotate(q, k, *in_row)[1]

    monkeypatch.setattr(modeling_olmo2, "apply_rotary_pos_emb", rotate_keys_by_place_in_row)
    assert causes(parity(step, export, packed=True)) == [(0, "positions")]


@pytest.mark.parametrize("as_object", [False, True])
def test_experts_pass(as_object, out):
    step = fixture("moe-dropless")
    convert(step, out)
    model = AutoModelForCausalLM.from_pretrained(out) if as_object else out
    report = parity(step, model, packed=True)
    assert report.passed and report.checks["packed"] == "passed"
    plain, flash = report.to_dict()["packed"]["calls"]
    assert plain["arguments"] == ["input_ids", "position_ids"]
    assert {"cu_seq_lens_q", "max_length_k", "seq_idx"} < set(flash["arguments"])
    assert [output["name"] for output in flash["outputs"]][-2:] == ["blocks.1", "logits"]


def test_an_export_can_be_the_original(dense):
    _, export = dense
    assert parity(export, export, packed=True).checks["packed"] == "passed"


@pytest.mark.parametrize(
    ("positions", "leaks"),
    [
        ("position_ids", False),
        ("None", True),
        ("position_ids if 'cu_seq_lens_q' not in kwargs else None", True),
    ],
)
def test_a_leak_in_a_port_blocks_push(positions, leaks, dense, out):
    step, export = dense
    shutil.copytree(export, out)
    (out / "modeling_port.py").write_text(PORT.replace("POSITIONS", positions))
    with editing(out / "config.json") as config:
        config["auto_map"] = {"AutoModelForCausalLM": "modeling_port.Port"}
    report = parity(step, out, packed=True, trust_remote_code=True)
    assert report.checks["function"] == "passed"
    assert report.checks["packed"] == ("failed" if leaks else "passed")
    assert ((0, "attention mask") in causes(report)) == leaks
    assert read_json(out / RECEIPT)["passed"] != leaks


def test_forward_that_takes_few_arguments(dense):
    step, export = dense
    model = AutoModelForCausalLM.from_pretrained(export)
    forward = model.forward
    model.forward = lambda input_ids: forward(input_ids, use_cache=False)
    assert parity(step, model, packed=True).checks["packed"] == "failed"

    model.forward = lambda input_ids, position_ids=None: forward(
        input_ids, position_ids=position_ids, use_cache=False
    )
    report = parity(step, model, packed=True)
    assert report.checks["packed"] == "passed"
    assert [call.name for call in report.packed.calls] == ["positions only"]


def test_a_wrong_export_is_not_excused(hybrid, export):
    with editing(export / "model.safetensors") as tensors:
        tensors["model.layers.2.mlp.up_proj.weight"] *= 2
    report = parity(hybrid, export, packed=True)
    assert report.checks["packed"] == "not run" and not read_json(export / RECEIPT)["passed"]


def test_a_loose_pass_is_not_kept(dense, out):
    step, export = dense
    shutil.copytree(export, out)
    assert parity(step, out, packed=True, atol=1.0).passed and parity(step, out).passed
    assert read_json(out / RECEIPT)["packed"] is None


def test_refusals(hybrid, export, tmp_path):
    for words in [
        (hybrid, hybrid),
        (hybrid, export, "--runtime", "mlx"),
        ("--trace", tmp_path / "trace", export),
    ]:
        assert refused("parity", *words, "--packed")["code"] == "conflicting_options"
    assert refused("parity", hybrid, export, "--packed", "--length", 7)["code"] == "invalid_input"
