"""OLMo 3.5: its stored form, its two modeling files, and loading it back in OLMo-core."""

import shutil
import subprocess
import sys

import pytest
import torch
from olmo_core.nn.moe.v2.hf.modeling_olmo3moe import Olmo3MoeForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from benchmarks.shapes import SHAPES
from olmo_hybrid.checkpoint import Refusal
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.configs import example_config
from olmo_hybrid.convert import convert, import_model, inspect
from olmo_hybrid.convert.custom_code import Bundle
from olmo_hybrid.convert.families.family import weight_mappings
from olmo_hybrid.convert.families.olmo3moe import Olmo3Moe
from olmo_hybrid.convert.families.support import assess_support
from olmo_hybrid.hub import series
from olmo_hybrid.parity import parity, record
from olmo_hybrid_ref import load_model
from olmo_hybrid_ref.model import build_model
from olmo_hybrid_ref.patches import fla_fallback_modules
from tests import architectures as a
from tests.handmade import editing_index, write_chunks
from tests.support import (
    assert_same_tensors,
    cli,
    editing,
    editing_weights,
    fixture,
    token_ids,
    weights,
)
from tests.training import on_ranks

STEP = fixture("kda-moe")
THEIR_EXPORT = """
import sys
from olmo_core.nn.hf import save_hf_model
from transformers import AutoTokenizer
from olmo_hybrid_ref import load_model, patches

step, ours, out = sys.argv[1:]
model, tokenizer = load_model(step), AutoTokenizer.from_pretrained(ours, trust_remote_code=False)
with patches.fla_fallback_modules():
    save_hf_model(out, model.state_dict(), model, tokenizer)
tokenizer.save_pretrained(out)
"""


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    convert(STEP, out := tmp_path_factory.mktemp("exact") / "export", dtype="float32")
    return out


@pytest.fixture
def step(tmp_path):
    return shutil.copytree(STEP.parent, tmp_path / "run") / STEP.name


def loaded(export, **options):
    return AutoModelForCausalLM.from_pretrained(export, trust_remote_code=True, **options)


@torch.no_grad()
def their_logits(export, ids):
    with fla_fallback_modules():
        model, info = Olmo3MoeForCausalLM.from_pretrained(export, output_loading_info=True)
        assert not any(info.values())
        # Where RoPE differs by type of layer, its `from_pretrained` leaves the frequencies unset.
        built = Olmo3MoeForCausalLM(model.config).eval()
        built.load_state_dict(model.state_dict())
        return built(ids, use_cache=False).logits


def test_olmo_cores_modeling_file_gives_the_recorded_logits(exact):
    recorded = load_file(STEP.parent / "activations.safetensors")
    assert (their_logits(exact, recorded["input_ids"]) - recorded["logits"]).abs().max() < 2e-4


@pytest.mark.parametrize("name", ["olmo3moe", "olmo3moe/no-kda"])
def test_olmo_cores_modeling_file_agrees_on_other_settings(name, tmp_path, out):
    convert(step := a.save(a.PLAIN[name], tmp_path), out, dtype="float32")
    assert (their_logits(out, token_ids()) - load_model(step)(token_ids())).abs().max() < 2e-4


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("spelling", ["module.{}.main", "model.{}"])
def test_any_cut_of_either_form_gives_the_same_export(spelling, seed, step, exact, out):
    state = load_model(STEP).state_dict()
    flat = {name: tensor.flatten() for name, tensor in state.items()}
    write_chunks(step, flat if "main" in spelling else state, seed, spelling)
    convert(step, out, dtype="float32")
    assert_same_tensors(weights(out), weights(exact))


def test_no_optimizer_moment_is_read(step, exact, out):
    with editing_index(step) as index:
        moments = [place for key, place in index.storage_data.items() if "exp_avg" in key.fqn]
    assert moments
    for place in moments:
        with open(step / "model_and_optim" / place.relative_path, "r+b") as shard:
            shard.seek(place.offset)
            shard.write(bytes(place.length))
    convert(step, out, dtype="float32")
    assert_same_tensors(weights(out), weights(exact))


def test_a_config_that_does_not_fit_the_flat_tensors_is_refused(step, out):
    with editing(step / "config.json") as config:
        for block in (config["model"]["block"], config["model"]["block_overrides"]["3"]):
            block["routed_experts"]["hidden_size"] += 1
    with pytest.raises(Refusal, match="routed_experts"):
        convert(step, out)
    assert not out.exists()


def test_the_real_train_module_loads_an_import_and_saves_the_same_weights(exact, tmp_path):
    import_model(exact, native := tmp_path / "native")
    assert_same_tensors(load_model(native).state_dict(), load_model(STEP).state_dict())
    on_ranks(2, "ddp", native, tmp_path)
    # It keeps its model in bfloat16, and loads plain weights by way of that.
    rounded = {name: t.bfloat16().float() for name, t in load_model(STEP).state_dict().items()}
    for degree in (1, 2):
        assert_same_tensors(load_model(tmp_path / f"experts-on-{degree}").state_dict(), rounded)


def test_parity_checks_an_export_that_olmo_core_made(exact, out):
    # In its own process, since it registers its classes with transformers for good.
    subprocess.run([sys.executable, "-c", THEIR_EXPORT, STEP, exact, out], check=True)
    report = parity(STEP, out)
    assert report.passed, report.verdict
    with editing(out / "config.json") as config:
        config["restore_weight_scale"] = False
    assert {d.cause for d in parity(STEP, out).diagnoses} == {"routing scale"}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["olmo3moe", "olmo3moe/no-kda"])
def test_a_left_padded_batch_generates_what_the_original_does(name, attention, tmp_path, out):
    convert(step := a.save(a.PLAIN[name], tmp_path), out, dtype="float32")
    ids, padding = token_ids(140).view(2, 70), (0, 23)
    mask = (torch.arange(70) >= torch.tensor(padding)[:, None]).long()
    result = loaded(out, attn_implementation=attention).generate(
        ids,
        attention_mask=mask,
        max_new_tokens=6,
        eos_token_id=511,
        output_logits=True,
        return_dict_in_generate=True,
    )
    for row, skipped in enumerate(padding):
        expected = load_model(step)(result.sequences[row : row + 1, skipped:])[0, -7:-1]
        assert (torch.stack(result.logits)[:, row] - expected).abs().max() < 2e-4


@pytest.mark.parametrize("checkpointing", [False, True])
def test_fine_tuning_reaches_every_weight_and_lowers_the_loss(checkpointing, exact):
    model, ids, losses = loaded(exact).train(), token_ids(150, 256), []
    if checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[2] < losses[1] < losses[0]
    for name, weight in model.named_parameters():
        assert ".experts." in name or (weight.grad.isfinite().all() and weight.grad.any()), name


def test_a_wrong_output_gate_in_the_modeling_file_is_diagnosed(out, monkeypatch):
    files, name = Olmo3Moe.bundle.files, "modeling_olmo_core_linear_attention.py"
    assert files[name].count(b'eps, "sigmoid"') == 1
    files[name] = files[name].replace(b'eps, "sigmoid"', b'eps, "silu"')
    monkeypatch.setattr(Bundle, "files", files)
    convert(STEP, out)
    report = parity(STEP, out)
    assert report.failing_layers == [0, 1, 2]
    assert {(d.cause, d.restores_agreement) for d in report.diagnoses} == {("output gate", True)}


def test_an_expert_that_no_token_reaches_is_checked(tmp_path, out):
    step, ids = a.save(a.olmo35(64, 1), tmp_path), token_ids(20)[0].tolist()
    trace = load_file(record(step, tmp_path / "trace", input_ids=ids, dtypes=["float32"]))
    routes = trace["blocks.1.feed_forward_moe.router"]
    idle = min(set(range(64)) - set(routes.flatten().tolist()))
    convert(step, out)
    with editing(out / "model.safetensors") as tensors:
        tensors[f"model.layers.1.mlp.experts.{idle}.down_proj.weight"][3, 3] += 0.25
    report = parity(step, out, input_ids=ids)
    assert (report.checks["function"], report.checks["weights"]) == ("passed", "failed")
    assert report.failing_layers == [1]


def test_near_ties_among_512_experts_raise_no_alarm(tmp_path, out):
    step = a.save(a.olmo35(512, 15), tmp_path)
    with editing_weights(step) as state:
        for layer in (1, 2):
            pairs = state[f"blocks.{layer}.routed_experts_router.weight"].view(256, 2, 64)
            pairs[:, 1] = pairs[:, 0].nextafter(pairs[:, 0].roll(1, 0))
    convert(step, out, dtype="float32")
    report = parity(step, out, generation=True)
    assert report.passed, report.verdict


def test_inspect_counts_the_experts_that_a_token_uses():
    found, state = inspect(STEP), load_model(STEP).state_dict()
    routed = sum(t.numel() for name, t in state.items() if ".routed_experts." in name)
    assert found.parameters == sum(t.numel() for t in state.values())
    assert found.active_parameters == found.parameters - routed * (8 - 3) // 8
    assert f"{found.active_parameters:,}" in cli("inspect", STEP)


@pytest.mark.parametrize(
    ("config", "count"),
    [(example_config("olmo3.5-12b"), 12_496_341_632), (SHAPES["olmo3.5-72B"], 72_237_847_936)],
    ids=["12B", "72B"],
)
def test_the_recipes_have_the_published_sizes(config, count):
    model = current_model_config(config["model"])
    support = assess_support(model)
    assert not support.reasons
    mappings = weight_mappings(support.stock, support.architecture, model["vocab_size"])
    assert sum(mapping.target.size for mapping in mappings) == count
    assert sum(weight.numel() for weight in build_model(model, "meta").parameters()) == count


def test_series_converts_checks_and_pushes_it(step, out, hub):
    series(step.parent, out, push="lab/run")
    assert hub.files("lab/run", "step300").items() >= Olmo3Moe.bundle.files.items()


def test_demo_runs_the_tiny_recipe():
    assert "PASS" in cli("demo", "--model", "olmo3.5-tiny")
    assert "olmo3.5-tiny" in cli("demo", "--model", "olmo3.5-12b", status=2)
