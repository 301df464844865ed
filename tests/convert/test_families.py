"""Every family converts in both directions, and computes what OLMo-core does."""

import random
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from olmo_hybrid.convert import convert, import_model, inspect
from olmo_hybrid.convert.families import FAMILIES
from olmo_hybrid.parity import parity, record
from olmo_hybrid_ref import load_model
from tests import architectures as a
from tests.draws import draw, draw_fused
from tests.support import (
    assert_same_tensors,
    editing,
    editing_weights,
    logit_error,
    raises_refusal,
    read_json,
    token_ids,
    weights,
)

EVERY = a.PLAIN | a.REARRANGED


@pytest.mark.parametrize("name", EVERY)
def test_both_directions(name, tmp_path):
    step = a.save(EVERY[name], tmp_path)
    exact, rounded, native, again = (
        tmp_path / folder for folder in ("exact", "rounded", "native", "again")
    )
    assert convert(step, exact, dtype="float32", custom_code=True).model_type == name.split("/")[0]
    assert logit_error(step, exact) < 2e-4

    convert(step, rounded, custom_code=True)
    report = parity(step, rounded, generation=True)
    not_passed = {check: state for check, state in report.checks.items() if state != "passed"}
    assert not_passed == dict.fromkeys(["use", "packed", "gradients"], "not run"), report.verdict
    assert parity(None, rounded, trace=record(step, tmp_path / "trace")).passed

    import_model(rounded, native)
    assert parity(native, rounded).passed
    convert(native, again, custom_code=True)
    assert_same_tensors(weights(again), weights(rounded))
    assert read_json(again / "generation_config.json") == read_json(
        rounded / "generation_config.json"
    )

    import_model(exact, native, overwrite=True)
    before, after = load_model(step), load_model(native)
    assert (before(token_ids()) - after(token_ids())).abs().max() < 2e-4
    if name in a.PLAIN:
        assert_same_tensors(after.state_dict(), before.state_dict())


@pytest.mark.parametrize(
    ("drawn", "seed"), [*((draw, n) for n in range(60)), *((draw_fused, n) for n in range(24))]
)
def test_drawn_architecture_is_refused_or_right(drawn, seed, tmp_path, out):
    step = a.save(drawn(random.Random(seed)), tmp_path, seed)
    verdict = inspect(step).verdict
    if verdict != "converts":
        with raises_refusal("unsupported_model" if verdict == "refused" else "needs_custom_code"):
            convert(step, out, custom_code=verdict == "refused")
        assert not out.exists()
    if verdict != "refused":
        convert(step, out, dtype="float32", custom_code=True)
        report = parity(step, out, generation=seed % 4 == 0)
        assert report.passed, report.verdict
        assert report.points[-1].max_abs < 2e-4


def test_draws_reach_every_verdict():
    from olmo_hybrid.checkpoint.native.schema import current_model_config
    from olmo_hybrid.convert.families.support import assess_support

    drawn = (draw(random.Random(seed)).as_config_dict() for seed in range(60))
    verdicts = [
        (bool(s.reasons), s.custom_code_helps)
        for s in map(assess_support, map(current_model_config, drawn))
    ]
    assert min(verdicts.count(kind) for kind in [(False, True), (True, True), (True, False)]) >= 8


@pytest.mark.parametrize(
    "family", [f for f in FAMILIES if not f.bundle], ids=lambda f: f.model_type
)
def test_our_defaults_are_those_of_transformers(family):
    theirs = transformers.AutoConfig.for_model(family.model_type)
    rope = theirs.rope_parameters.get("full_attention", theirs.rope_parameters)
    for key, value in family.defaults.items():
        assert value == (rope[key] if key in rope else getattr(type(theirs), key)), key


@pytest.mark.parametrize(
    "name", ["flex_olmo", "qwen3_5_text", "olmo3", "llama", "gemma3_text", "olmoe", "qwen3_moe"]
)
def test_swapped_tensors_are_diagnosed_in_other_families(name, tmp_path, out):
    step = a.save(EVERY[name], tmp_path)
    convert(step, out)
    mlp = "model.layers.1.mlp.experts.2" if "moe" in EVERY[name].name else "model.layers.1.mlp"
    gate = f"{mlp}.gate_proj.weight"
    up = f"{mlp}.up_proj.weight"
    with editing(out / "model.safetensors") as tensors:
        tensors[gate], tensors[up] = tensors[up], tensors[gate]
    report = parity(step, out)
    assert report.failing_layers == [1]
    assert [(d.cause, d.restores_agreement) for d in report.diagnoses] == [
        ("swapped tensors", True)
    ]
    assert report.inside[0].passed


@pytest.mark.parametrize("name", ["flex_olmo", "olmoe", "qwen3_moe"])
def test_wrong_routing_scale_is_diagnosed(name, tmp_path, out):
    convert(step := a.save(EVERY[name], tmp_path), out)
    with editing(out / "config.json") as config:
        config["norm_topk_prob"] = not config["norm_topk_prob"]
    found = {(d.cause, d.restores_agreement) for d in parity(step, out).diagnoses}
    assert found == {("routing scale", True)}


def test_tied_routing_raises_no_alarm_but_a_wrong_router_does(tmp_path, out, monkeypatch):
    from olmo_core.nn.moe.router import MoERouter

    step = a.save(a.model(*[a.experts("dropless", top_k=1)] * 2, name="moe"), tmp_path)
    with editing_weights(step) as state:
        router = state["blocks.1.feed_forward_moe.router.weight"].view(4, 64)
        router[3] = router[0]

    def with_rounding_noise(self, scores):
        return (scores * (1 + 1e-6 * torch.randn_like(scores))).topk(1)

    monkeypatch.setattr(MoERouter, "get_top_k", with_rounding_noise)
    convert(step, out, dtype="float32")
    assert logit_error(step, out) > 0.1
    assert parity(step, out, generation=True).passed
    with editing(out / "model.safetensors") as tensors:
        tensors["model.layers.1.mlp.gate.weight"][3] *= 0.9
    assert parity(step, out, check_weights=False).failing_layers == [1]


def test_reports_what_the_capacity_limit_would_drop(tmp_path, out):
    block = a.experts("default")
    block.feed_forward_moe.capacity_factor = 1.0
    step = a.save(a.model(block, name="moe"), tmp_path)
    convert(step, out, dtype="float32")
    routes = load_file(record(step, tmp_path / "trace"))["blocks.0.feed_forward_moe.router"]
    # 270 assignments over 4 experts, rounded up to a multiple of 8.
    dropped = int((torch.bincount(routes.flatten()) - 72).clamp(min=0).sum())
    assert dropped > 0
    assert parity(step, out).capacity == {"dropped": dropped, "routed": 270}


@pytest.mark.parametrize(
    "name", ["flex_olmo", "flex_olmo/capacity", "qwen3_moe", "qwen3_moe/fused", "olmo3moe"]
)
def test_neither_model_loads_all_experts_at_once(name, tmp_path, out, monkeypatch):
    from olmo_hybrid.parity.checks.weights import WeightsCheck

    def counted(self, comparison, pair):
        original = comparison.original._reference.model
        held.append(
            [
                key
                for model in (original, comparison.candidate.model)
                for key, weight in model.named_parameters()
                if re.search(r"\.(routed_)?experts\.", key) and not weight.is_meta
            ]
        )
        return examine(self, comparison, pair)

    held, examine = [], WeightsCheck.after_layer
    monkeypatch.setattr(WeightsCheck, "after_layer", counted)
    convert(step := a.save(EVERY[name], tmp_path), out)
    assert parity(step, out).passed
    assert held == [[]] * EVERY[name].n_layers


@pytest.mark.parametrize("name", ["flex_olmo", "olmo3moe"])
@pytest.mark.parametrize("fault", ["missing", "extra", "misshapen"])
def test_a_streamed_experts_tensor_must_fit(name, fault, tmp_path, out):
    convert(step := a.save(EVERY[name], tmp_path), out)
    key = "model.layers.1.mlp.experts.2.up_proj.weight"
    with editing(out / "model.safetensors") as tensors:
        if fault == "extra":
            tensors[key.replace(".2.", ".99.")] = tensors[key]
        else:
            weight = tensors.pop(key)
            tensors |= {key: weight[1:]} if fault == "misshapen" else {}
    assert parity(step, out).checks["load"] == "failed"
