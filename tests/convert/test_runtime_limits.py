"""What `inspect`, `convert` and the manual say about other runtimes."""

import pytest

from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.convert import convert
from olmo_hybrid.convert.families.runtime_status import (
    find_limits,
    is_fixed,
    needed_transformers,
    runtime_statuses,
    runtime_warnings,
)
from olmo_hybrid.convert.families.support import assess_support
from tests import architectures as a
from tests.runtime_tables import PAGE, with_current_tables
from tests.support import cli, fixture, read_json


def written(model):
    support = assess_support(current_model_config(model.as_config_dict()))
    return support.family(custom_code=True).write(support.architecture)


def results(config, runtime):
    statuses = runtime_statuses(config)
    return [(status.versions, status.result) for status in statuses if status.runtime == runtime]


def test_the_manual_shows_the_data():
    page = PAGE.read_text()
    assert page == with_current_tables(page), "Run `python -m tests.runtime_tables`."


def test_a_runtime_that_cannot_load_the_model_is_shown_without_a_warning(hybrid, out, tmp_path):
    assert convert(hybrid, out).notes == []
    printed = cli("inspect", hybrid, "--json", tmp_path / "result.json")
    assert "llama.cpp" in printed and "cannot load" in printed
    statuses = read_json(tmp_path / "result.json")["runtimes"]
    later, broken = (status for status in statuses if status["runtime"] == "vLLM")
    assert (later["versions"], later["result"]) == ("0.35 or later", "not tested")
    assert (broken["result"], broken["fixed_in"]) == ("cannot load", "0.35")


def test_olmo_3_5_is_served_by_plugins_that_read_only_its_config():
    model = read_json(fixture("kda-moe") / "config.json")["model"]
    support = assess_support(current_model_config(model))
    config = support.family(custom_code=False).write(support.architecture)
    assert needed_transformers(config) == "5.24" and runtime_warnings(config) == []
    for module, result in (("configuration", "not tested"), ("modeling", "cannot load")):
        config["auto_map"] = {"AutoConfig": f"{module}_olmo3moe.Olmo3MoeConfig"}
        assert results(config, "Ai2's plugins")[0][1] == result
    assert results(written(a.PLAIN["llama"]), "Ai2's plugins") == []


@pytest.mark.parametrize(
    ("name", "changes", "wrong_in"),
    [
        ("olmo2", {}, set()),
        ("olmo2", {"hidden_act": "gelu_pytorch_tanh"}, {"mlx-lm", "llama.cpp"}),
        ("olmoe", {"rms_norm_eps": 1e-5, "norm_topk_prob": False}, set()),
        ("olmoe", {"rms_norm_eps": 1e-6, "norm_topk_prob": True}, {"vLLM", "llama.cpp"}),
        ("qwen3", {}, {"mlx-lm", "llama.cpp"}),
        # mlx-lm would ignore this model's window, but it cannot load its biases.
        ("qwen3", {"attention_bias": True}, {"llama.cpp"}),
        # Only old releases of vLLM cannot load this model.
        ("olmo_hybrid", {"attention_bias": True}, {"vLLM"}),
        ("olmo3", {}, {"transformers"}),
    ],
)
def test_warnings_name_the_runtimes_that_are_silently_wrong(name, changes, wrong_in):
    warnings = runtime_warnings(written(a.PLAIN[name]) | changes)
    assert {warning.split()[0] for warning in warnings} == wrong_in


@pytest.mark.parametrize(
    ("version", "fixed"),
    [("0.34.1", False), ("0.35.0", True), ("0.100.0+cpu", True), ("dev", False), ("", False)],
)
def test_a_limit_ends_at_the_release_that_fixed_it(version, fixed):
    (limit,) = find_limits(written(a.hybrid()), "vLLM")
    assert is_fixed(limit, version) == fixed
