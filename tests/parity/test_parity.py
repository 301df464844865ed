"""`parity` of an export against its checkpoint or a trace: verdicts, reports and options."""

import os

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.models.olmo_hybrid import modeling_olmo_hybrid

from olmo_hybrid.convert import convert
from olmo_hybrid.parity import ParityOptions, parity, record
from olmo_hybrid.parity.checks.weights import WeightsCheck
from olmo_hybrid.parity.difference import Difference
from olmo_hybrid.parity.inputs import choose_input
from olmo_hybrid_ref import load_model
from tests.support import (
    FIXTURES,
    cli,
    contents,
    editing,
    editing_weights,
    hf_logits,
    raises_refusal,
    read_json,
    refused,
    token_ids,
)

RECORDING = FIXTURES / "hybrid-fla" / "activations.safetensors"


def swap_mlp(export, layer):
    gate, up = (f"model.layers.{layer}.mlp.{name}_proj.weight" for name in ("gate", "up"))
    with editing(export / "model.safetensors") as tensors:
        tensors[gate], tensors[up] = tensors[up], tensors[gate]


@pytest.mark.quick
def test_layerwise_table_and_json(hybrid, export, tmp_path):
    printed = cli("parity", hybrid, export, "--layerwise", "--json", tmp_path / "r.json")
    report = read_json(tmp_path / "r.json")
    assert (report["passed"], report["first_failure"], report["version"]) == (True, None, 1)
    assert (report["device"], report["kernels"], report["length"]) == ("cpu", "torch", 135)
    assert {point["name"] for point in report["points"]} == load_file(RECORDING).keys() - {
        "input_ids"
    }
    for point in report["points"]:
        assert point["name"] in printed and point["passed"] and 0 <= point["relative"] < 1e-4


@pytest.mark.quick
def test_swap_exits_1_and_names_the_layer_within_80_columns(hybrid, export, tmp_path):
    swap_mlp(export, 2)
    printed = cli("parity", hybrid, export, "--layerwise", "--json", tmp_path / "r.json", status=1)
    assert "FAIL First failure in layer 2" in printed
    assert max(map(len, printed.splitlines())) <= 80
    assert read_json(tmp_path / "r.json")["first_failure"]["layer"] == 2


def test_two_faults_show_as_two_layers_and_their_parts(hybrid, export):
    swap_mlp(export, 2)
    with editing(export / "model.safetensors") as tensors:
        tensors["model.layers.0.linear_attn.k_conv1d.weight"] *= -1
    report = parity(hybrid, export, check_weights=False)
    assert report.failing_layers == [0, 2]
    verdicts = {point.name: point.verdict for point in report.points}
    assert [verdicts[f"blocks.{n}"] for n in range(4)] == ["FAIL", "inherited", "FAIL", "inherited"]
    firsts = [
        next(p.name for p in report.inside if p.layer == layer and not p.passed) for layer in (0, 2)
    ]
    assert firsts == ["blocks.0.attention.k_conv1d", "blocks.2.feed_forward.w1"]


@pytest.mark.parametrize(
    ("size", "error", "hidden", "passes"),
    [
        (27_000, 1.0, True, True),
        (27_000, 1.0, False, False),
        (1, 9e-4, False, True),
        (1, 2e-3, True, False),
        (1e-4, 1e-5, True, False),
        (0, 0, True, True),
        (0, 1e-9, True, False),
        (1, torch.nan, True, False),
    ],
)
@pytest.mark.quick
def test_tolerances(size, error, hidden, passes):
    expected = torch.full((1, 3, 16), float(size))
    actual = expected.clone()
    actual[0, 1, 0] += error
    measure = Difference.of(expected, actual).measure(1e-3, 1e-3, hidden=hidden)
    assert (measure.passed, measure.first_position) == (passes, None if passes else 1)


@pytest.mark.parametrize(
    ("file", "damage", "layer"),
    [
        ("model.safetensors", lambda t: t.update({"model.layers.1.extra": torch.zeros(2)}), 1),
        ("model.safetensors", lambda t: t.pop("model.layers.2.linear_attn.k_conv1d.weight"), 2),
        ("model.safetensors", lambda t: t.pop("model.norm.weight"), None),
        (
            "model.safetensors",
            lambda t: t.update({"model.norm.weight": t["model.norm.weight"][:3]}),
            None,
        ),
        ("model.safetensors", None, None),
        ("config.json", lambda c: c.update(num_hidden_layers=3), 3),
        ("config.json", lambda c: c.update(intermediate_size=1 << 23), 0),
        ("config.json", lambda c: c.update(vocab_size=100, pad_token_id=None), None),
        (
            "config.json",
            lambda c: c.update(num_attention_heads=4, num_key_value_heads=4, head_dim=16),
            3,
        ),
        ("config.json", lambda c: c.update(num_key_value_heads=3), 3),
        ("config.json", lambda c: c["layer_types"].reverse(), 0),
        ("config.json", lambda c: c.update(hidden_act="nonsense"), None),
    ],
)
def test_broken_export_fails_with_json(file, damage, layer, hybrid, export, tmp_path):
    if damage:
        with editing(export / file) as document:
            damage(document)
    else:
        os.truncate(export / file, 20_000)
    cli(
        "parity",
        hybrid,
        export,
        "--json",
        tmp_path / "r.json",
        "--html",
        tmp_path / "r.html",
        status=1,
    )
    report = read_json(tmp_path / "r.json")
    assert (report["passed"], report["first_failure"]["layer"]) == (False, layer)
    assert read_json(export / "parity_receipt.json")["passed"] is False


def test_export_of_another_step_is_not_given_a_cause(step, export):
    with editing_weights(step) as state:
        for weight in state.values():
            weight += 0.02 * torch.randn_like(weight)
    report = parity(step, export)
    assert report.failing_layers == [0, 1, 2, 3]
    assert {d.cause for d in report.diagnoses if d.layer is not None} == {"unknown"}


def test_mixed_dtypes_are_each_compared_as_stored(hybrid, export):
    exact = load_model(hybrid).state_dict()
    with editing(export / "model.safetensors") as tensors:
        tensors["model.layers.0.linear_attn.A_log"] = exact["blocks.0.attention.A_log"]
        tensors["model.embed_tokens.weight"] = exact["embeddings.weight"]
    assert parity(hybrid, export).passed


def test_resaved_export_passes_with_a_note(hybrid, export, out):
    AutoModelForCausalLM.from_pretrained(export).save_pretrained(out)
    report = parity(hybrid, out)
    assert report.passed and "known bug of save_pretrained" in report.notes[0]


def test_hub_id_with_a_revision(hybrid, export, hub):
    hub.put("lab/model", {})
    hub.repos["lab/model"].branches["good"] = hub.repos["lab/model"].branches["main"]
    hub.put("lab/model", contents(export), "good")
    swap_mlp(export, 1)
    hub.put("lab/model", contents(export))
    cli("parity", hybrid, "lab/model", "--revision", "good")
    cli("parity", hybrid, "lab/model", status=1)
    assert "HTTP 404" in cli("parity", hybrid, "lab/model", "--revision", "absent", status=2)


def test_rounding_cost_equals_a_direct_computation(hybrid, export, monkeypatch):
    monkeypatch.setattr("olmo_hybrid.parity.runners.base._ROW_CHUNK_BYTES", 100_000)
    ids = token_ids()
    exact, rounded = (
        x[0].double().log_softmax(-1) for x in (load_model(hybrid)(ids), hf_logits(export, ids))
    )
    report = parity(hybrid, export, rounding=True, input_ids=ids[0].tolist())
    assert report.passed
    assert report.rounding["mean_kl"] == pytest.approx(
        (exact.exp() * (exact - rounded)).sum(-1).mean().item(), rel=0.01
    )
    assert (
        report.rounding["top1_agreement"]
        == (exact.argmax(-1) == rounded.argmax(-1)).double().mean()
    )


@pytest.mark.parametrize(
    ("function", "broken", "modes"),
    [
        (
            "causal_conv1d_update",
            lambda hidden, *_, **__: hidden,
            {"cached decoding", "left-padded batch"},
        ),
        ("apply_mask_to_padding_states", lambda hidden, mask: hidden, {"left-padded batch"}),
    ],
)
def test_generation_catches_what_a_full_pass_cannot(
    function, broken, modes, hybrid, export, monkeypatch
):
    monkeypatch.setattr(modeling_olmo_hybrid, function, broken)
    report = parity(hybrid, export, generation=True)
    assert (report.checks["function"], report.checks["generation"]) == ("passed", "failed")
    assert report.first_failure.layer == 0
    assert {point.name for point in report.generation if not point.passed} == modes


def test_one_layer_is_loaded_at_a_time(hybrid, export, monkeypatch):
    def counted(self, comparison, pair):
        upcast = {
            n.split(".")[2]
            for n, p in comparison.candidate.model.named_parameters()
            if p.dtype == torch.float32 and p.ndim == 2
        }
        loaded = {
            n.split(".")[1]
            for n, p in comparison.original._reference.model.named_parameters()
            if not p.is_meta
        }
        seen.append((upcast, loaded))
        return compare(self, comparison, pair)

    seen, compare = [], WeightsCheck.after_layer
    monkeypatch.setattr(WeightsCheck, "after_layer", counted)
    assert parity(hybrid, export).passed
    assert seen == [({str(n)}, {str(n)}) for n in range(4)]


def test_callers_state_is_left_alone(hybrid, export):
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        state = torch.get_rng_state()
        assert parity(hybrid, export).passed
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
        assert torch.equal(state, torch.get_rng_state()) and torch.is_grad_enabled()
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize(
    "text",
    ["5,6,7", "[5, 6, 7]", "5 6 7", "\ufeff5\r\n6\r\n\r\n7\r\n", '"5";"6";"7"', "[[5, 6.0, 7]]"],
)
def test_input_ids_inline_or_in_a_file(text, tmp_path):
    (tmp_path / "ids").write_text(text, newline="")
    for given in (text.lstrip("\ufeff"), str(tmp_path / "ids")):
        assert choose_input(ParityOptions(input_ids=given), 500, None) == [5, 6, 7]


def test_prompt_and_length(hybrid, export):
    assert "on 300 tokens" in cli("parity", hybrid, export, "--length", 300)
    assert "on 2 tokens" in cli("parity", hybrid, export, "--prompt", "<|im_start|><|im_end|>")


@pytest.mark.parametrize(
    ("words", "code", "named"),
    [
        (("--input-ids", "1,2,999"), "invalid_input", "999"),
        (("--input-ids", "1,x"), "invalid_input", "'x'"),
        (("--length", 10**9), "invalid_input", "131,072"),
        (("--prompt", ""), "invalid_input", "is 0"),
        (("--length", 5, "--prompt", "a"), "conflicting_options", "--length"),
        (("--atol", "nan"), "invalid_option", "--atol"),
        (("--length", 3, "--generation"), "invalid_input", "8 tokens"),
        (("--device", "cuda:99"), "device_unavailable", "cuda:99"),
        (("--kernels", "fla"), "missing_option", "--device cuda"),
        (("--trace", RECORDING), "invalid_usage", "--trace"),
        (("--module", "mlp=ffn"), "conflicting_options", "--module "),
    ],
)
def test_bad_options(words, code, named, hybrid, export):
    error = refused("parity", hybrid, export, *words)
    assert error["code"] == code and named in error["error"]


def test_report_never_replaces_a_model_file(hybrid, export):
    config = hybrid / "config.json"
    before = config.read_bytes()
    assert "config.json" in cli("parity", hybrid, export, "--json", config, status=2)
    with raises_refusal("reserved_name"):
        parity(hybrid, export, json=config)
    assert config.read_bytes() == before


def test_page_is_self_contained_and_text_stays_text(hybrid, export, tmp_path):
    swap_mlp(export, 1)
    with editing(export / "model.safetensors") as tensors:
        tensors["<script>alert(1)</script>\x1b[2J"] = torch.zeros(1)
    printed = cli("parity", hybrid, export, "--html", tmp_path / "r.html", status=1)
    page = (tmp_path / "r.html").read_text()
    assert "\x1b" not in printed and "&lt;script&gt;" in page
    assert not any(word in page for word in ("<script", "src=", "href=", "url("))
    order = [
        page.index(words)
        for words in (
            "First failure in layer 1",
            "swapped tensors",
            "<svg",
            "<rect",
            "ai2-olmo-core",
        )
    ]
    assert order == sorted(order)


def test_trace_checks_both_default_dtypes_without_the_source(step, export, out, tmp_path):
    convert(step, out, dtype="float32")
    convert(step, tmp_path / "half", dtype="float16")
    cli("record", step, trace := tmp_path / "trace.safetensors")
    step.rename(tmp_path / "gone")
    for folder in (export, out):
        cli("parity", "--trace", trace, folder)
    assert not (out / "parity_receipt.json").exists()
    error = refused("parity", "--trace", trace, tmp_path / "half")
    assert error["code"] == "trace_lacks_dtype" and "--dtype float16" in error["next_step"]
    error = refused("parity", "--trace", out / "model.safetensors", out)
    assert error["code"] == "invalid_trace" and "input_ids" in error["cause"]
    swap_mlp(export, 3)
    assert "layer 3" in cli("parity", "--trace", trace, export, status=1)


def test_record_replaces_only_a_trace(hybrid, export, out):
    record(hybrid, out, length=4)
    with raises_refusal("output_exists"):
        record(hybrid, out)
    with raises_refusal("reserved_name"):
        record(hybrid, export / "model.safetensors", overwrite=True)
    assert load_file(record(hybrid, out, length=6, overwrite=True))["input_ids"].shape == (1, 6)


def test_read_only_folder_still_gets_its_verdict(hybrid, export):
    # Permissions do not bind root, but a folder in the receipt's place does.
    (export / "parity_receipt.json").unlink()
    (export / "parity_receipt.json").mkdir()
    assert "no new receipt" in cli("parity", hybrid, export)


def test_demo_keeps_its_files_on_request(out):
    assert "PASS" in cli("demo", out)
    assert refused("demo", out)["code"] == "output_exists"
    assert load_model(out / "step0").lm_head.norm.weight.std() > 0.1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kernels", ["torch", "fla"])
def test_on_a_gpu(kernels, hybrid, export):
    if kernels == "fla":
        pytest.importorskip("fla")
    report = parity(hybrid, export, device="cuda", kernels=kernels, generation=True)
    assert report.passed and report.device.startswith("cuda")
