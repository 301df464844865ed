"""Steps of open-instruct, whose config holds the run's arguments and no architecture."""

import json
import shutil

import pytest
from olmo_core.nn.transformer import TransformerConfig

from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.convert import average, convert
from olmo_hybrid.convert.architecture import architecture_mismatches
from olmo_hybrid.convert.architecture.reader import read_native
from olmo_hybrid.convert.native.open_instruct import find_preset, with_yarn
from olmo_hybrid.convert.native.opening import open_native
from olmo_hybrid.hub import push
from olmo_hybrid.parity import parity
from tests import architectures as a
from tests import presets
from tests.servers.files import FileServer
from tests.support import TOKENIZER, cli, contents, logit_error, read_json, refused

PRESET = "olmo3_14M"
YARN = a.ropes.YaRNRoPEScalingConfig(factor=4.0, old_context_len=64)
YARN_ARGUMENTS = {"rope_scaling_factor": 4.0, "rope_scaling_old_context_len": 64}


def fine_tuned(weights, folder, base, length=96, **arguments):
    """Save the weights of a step as open-instruct's olmo_core_finetune.py does."""
    step = folder / "tuned" / "step20"
    shutil.copytree(weights / "model_and_optim", step / "model_and_optim")
    model = {"model_name_or_path": str(base), "config_name": None, "rope_scaling_factor": None}
    config = {"model": model | arguments, "training": {"max_seq_length": length}, "dataset": {}}
    (step / "config.json").write_text(json.dumps(config))
    return step


def preset(**changes):
    return TransformerConfig.olmo3_14M(vocab_size=512, **changes)


def architecture(model):
    return read_native(current_model_config(model))[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The same weights under three configs, and exports of them."""
    folder = tmp_path_factory.mktemp("presets")
    configs = {
        "plain": preset(),
        "yarn": preset().with_rope_scaling(YARN),
        "theta": preset(rope_theta=10_000),
    }
    for name, config in configs.items():
        convert(a.save(config, folder / name), folder / name / "export")
    return folder


def assert_same_model(first, second):
    for name in ("model.safetensors", "config.json", "tokenizer.json", "chat_template.jinja"):
        assert contents(first)[name] == contents(second)[name], name


def test_stored_presets_are_olmo_cores():
    """After an upgrade of OLMo-core, run `python -m tests.presets`."""
    assert read_json(presets.FILE) == json.loads(json.dumps(presets.build_presets()))


def test_hybrid_preset_has_the_released_size_and_no_rope():
    model = find_preset("olmo3_hybrid_7B")
    assert TransformerConfig.from_dict(model).num_params == 7_430_870_688
    assert "rope" not in json.dumps(model)


@pytest.mark.parametrize("name", ["olmo2_7B", "olmo3_7B", "olmo3_32B", "qwen3_4B", "olmoe_1B_7B"])
def test_yarn_goes_where_olmo_core_puts_it(name):
    wanted = getattr(TransformerConfig, name)(100352).with_rope_scaling(YARN).as_config_dict()
    got = with_yarn(find_preset(name), YARN.as_config_dict())
    assert architecture(got) == architecture(wanted)
    assert list(
        architecture_mismatches(architecture(got), architecture(find_preset(name)), "the preset")
    )


@pytest.mark.parametrize("base", ["export", "step1", "step1/model_and_optim/", "hub"])
def test_preset_wins_over_the_base(base, saved, tmp_path, out, hub):
    place = saved / "theta" / base
    if base == "hub":
        push(saved / "theta/export", place := "lab/base", revision="v1", verify=False)
        hub.requests.clear()
    weights = saved / "plain/step1"
    step = fine_tuned(weights, tmp_path, place, 256, config_name=PRESET, model_revision="v1")
    notes = convert(step, out).notes
    assert PRESET in notes[0] and "the base model has" in notes[1]
    assert_same_model(out, saved / "plain/export")
    assert not any("safetensors" in path for _, path in hub.requests)


def test_hub_id_stands_for_a_preset(saved, tmp_path, hub):
    checkpoint = open_native(fine_tuned(saved / "plain/step1", tmp_path, "Qwen/Qwen3-4B"))
    assert checkpoint.base.preset == "qwen3_4B" and checkpoint.model["n_layers"] == 36


@pytest.mark.parametrize("given", [None, "export", "step1", "step1/config.json"])
@pytest.mark.parametrize(("base", "trained"), [("plain", "yarn"), ("yarn", "plain")])
def test_yarn_and_length_are_the_runs(given, base, trained, saved, tmp_path, out):
    arguments = YARN_ARGUMENTS if trained == "yarn" else {}
    weights, place = saved / trained / "step1", saved / base / "step1/model_and_optim"
    step = fine_tuned(weights, tmp_path, place, 200, config_name=PRESET, **arguments)
    convert(step, out, config=given and saved / base / given)
    wanted = read_json(saved / trained / "export/config.json")
    assert read_json(out / "config.json") == wanted | {"max_position_embeddings": 200}


def test_yarn_computes_what_was_trained(saved, tmp_path, out):
    weights, base = saved / "yarn/step1", saved / "theta/export"
    step = fine_tuned(weights, tmp_path, base, config_name=PRESET, **YARN_ARGUMENTS)
    convert(step, out, dtype="float32")
    assert logit_error(weights, out) < 1e-4 < logit_error(saved / "plain/step1", out)


@pytest.mark.parametrize("base", ["export", "step1"])
@pytest.mark.parametrize(("length", "wanted"), [(64, 256), (9000, 9000)])
def test_short_texts_do_not_shorten_an_unchanged_model(base, length, wanted, saved, tmp_path, out):
    plain = saved / "plain"
    convert(fine_tuned(plain / "step1", tmp_path, plain / base, length, config_name=PRESET), out)
    assert read_json(out / "config.json")["max_position_embeddings"] == wanted


def test_config_file_relative_to_where_training_ran(saved, tmp_path, out):
    shutil.copy(saved / "yarn/step1/config.json", tmp_path / "model.json")
    base = saved / "theta/export"
    convert(fine_tuned(saved / "yarn/step1", tmp_path, base, 256, config_name="model.json"), out)
    assert_same_model(out, saved / "yarn/export")


@pytest.mark.parametrize("name", ["my_preset", "llama_like", "/gone/model.json", "lab/base"])
def test_unknown_preset_is_refused_by_name(name, saved, tmp_path, out):
    export, weights = saved / "plain/export", saved / "plain/step1"
    if name == "lab/base":
        step = fine_tuned(weights, tmp_path, name)
    else:
        step = fine_tuned(weights, tmp_path, export, config_name=name)
    error = refused("convert", step, out)
    assert error["code"] == "unknown_preset" and name in error["cause"] and not out.exists()
    convert(step, out, config=export)
    assert_same_model(out, export)


def test_preset_needs_no_base(saved, tmp_path, out):
    step = fine_tuned(saved / "plain/step1", tmp_path, "/gone/step9", 256, config_name=PRESET)
    error = refused("convert", step, out)
    assert error["code"] == "tokenizer_not_found" and "--tokenizer" in error["next_step"]
    assert any("/gone/step9" in note for note in convert(step, out, tokenizer=TOKENIZER).notes)
    assert_same_model(out, saved / "plain/export")


def test_local_base_serves_where_no_preset_is_named(hybrid, export, tmp_path, out):
    step = fine_tuned(hybrid, tmp_path, export)
    assert f"borrowed from {export}" in convert(step, out).notes[0]
    assert_same_model(out, export)


def test_remote_step_never_reads_this_machine(hybrid, export, tmp_path, out):
    step = fine_tuned(hybrid, tmp_path, export, config_name=str(hybrid / "config.json"))
    with FileServer(step.parent) as server:
        error = refused("convert", f"{server.url}/step20", out)
        assert error["code"] == "unknown_preset" and "--config" in error["next_step"]
        cli("convert", f"{server.url}/step20", out, "--config", export)


@pytest.mark.parametrize("kind", ["step", "average", "own template"])
def test_receipt_and_card_say_what_was_borrowed(kind, saved, tmp_path, out, hub):
    step = fine_tuned(saved / "plain/step1", tmp_path, saved / "plain/export", config_name=PRESET)
    if kind == "average":
        average([step, step], step := tmp_path / "soup")
    template = saved / "plain/export/chat_template.jinja" if kind == "own template" else None
    convert(step, out, chat_template=template)
    report = parity(step, out)
    assert report.passed and not report.unchecked and "borrowed" in report.notes[0]
    source = read_json(out / "parity_receipt.json")["source"]
    assert source["borrowed"] and source["preset"] == PRESET
    assert source.get("base_chat_template", False) == (template is None)
    push(out, "lab/tuned")
    card = hub.files("lab/tuned")["README.md"].decode()
    assert PRESET in card and ("chat template" in card) == (template is None)
