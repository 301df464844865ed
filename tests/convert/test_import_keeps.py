"""What a model has besides its function survives import, training and export."""

import json
import shutil

import pytest
import torch
from olmo_core.nn.transformer import TransformerConfig
from transformers import AutoTokenizer

from olmo_hybrid.convert import convert, diff, import_model
from olmo_hybrid.parity import parity
from olmo_hybrid_ref import torch_kernels
from tests import architectures as a
from tests.convert.test_round_trip import later_step
from tests.support import (
    assert_same_tensors,
    editing,
    editing_weights,
    raises_refusal,
    read_json,
    weights,
)

LOSS_KEYS = ("router_aux_loss_coef", "router_z_loss_coef")


def with_loss_weights(name, tmp_path, **fields):
    """A step of that family, with `fields` set wherever OLMo-core keeps the loss weights."""
    step = a.save(a.PLAIN[name], tmp_path)

    def set_fields(section):
        if section.get("_CLASS_", "").endswith((".MoEConfig", ".MoERouterConfigV2")):
            return section | fields
        return section

    config = json.loads((step / "config.json").read_text(), object_hook=set_fields)
    (step / "config.json").write_text(json.dumps(config))
    return step


def applied_weights(step):
    """The weights that OLMo-core's routers really apply, two for each router."""
    with torch_kernels():
        config = TransformerConfig.from_dict(read_json(step / "config.json")["model"])
        model = config.build(init_device="meta")
    routers = [module for module in model.modules() if hasattr(module, "lb_loss_weight")]
    assert routers
    return [weight or 0 for r in routers for weight in (r.lb_loss_weight, r.z_loss_weight)]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("olmoe", {"lb_loss_weight": 0.03, "z_loss_weight": 0.002}),
        ("olmoe", {"lb_loss_weight": 0.03, "scale_loss_by_num_layers": False}),
        ("flex_olmo", {"lb_loss_weight": 0.0, "z_loss_weight": 0.002}),
        ("qwen3_moe", {"lb_loss_weight": 0.03, "z_loss_weight": 0.002}),
        ("olmo3moe", {"lb_loss_weight": 0.03, "z_loss_weight": 0.002}),
        ("olmo3moe", {"lb_loss_weight": 0.0}),
    ],
)
def test_loss_weights_come_back(name, fields, tmp_path, out):
    step = with_loss_weights(name, tmp_path, **fields)
    convert(step, out)
    plan = import_model(out, native := tmp_path / "native")
    assert "recipe" not in str(plan.notes)
    assert applied_weights(native) == pytest.approx(applied_weights(step))
    convert(native, again := tmp_path / "again")
    assert read_json(again / "config.json") == read_json(out / "config.json")


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("olmoe", [0.01, 0.001]), ("qwen3_moe", [0.001, 0.0]), ("olmo3moe", [0.01, 0.0])],
)
def test_missing_loss_weights_are_the_recipes(name, recipe, tmp_path, out):
    convert(step := with_loss_weights(name, tmp_path, lb_loss_weight=0.5), out)
    with editing(out / "config.json") as config:
        for key in LOSS_KEYS:
            del config[key]
    assert parity(step, out).passed
    notes = str(import_model(out, native := tmp_path / "native").notes)
    assert all(f"no {key}" in notes for key in LOSS_KEYS)
    assert convert(native, tmp_path / "again", parity=True).report.passed
    assert [read_json(tmp_path / "again" / "config.json")[key] for key in LOSS_KEYS] == recipe


@pytest.mark.parametrize("keeps_record", [True, False])
def test_float32_tensors_stay_float32(keeps_record, tmp_path, out):
    convert(a.save(a.PLAIN["qwen3_5_text"], tmp_path), model := tmp_path / "model")
    with editing(model / "model.safetensors") as tensors:
        wide = [name for name in tensors if name.endswith(("A_log", "linear_attn.norm.weight"))]
        tensors.update({name: tensors[name].float() + 1e-4 for name in wide})
    import_model(model, native := tmp_path / "native")
    assert parity(native, model).passed
    convert(native, again := tmp_path / "again", max_shard_size="100KB")
    assert_same_tensors(weights(again), weights(model))

    step = tmp_path / "run" / "step1"
    later_step(native, step, keeps_record=keeps_record, load_path=str(native))
    with editing_weights(step) as state:
        state["blocks.0.attention.A_log"] += 1e-4
    assert convert(step, out, parity=True).report.passed
    trained = weights(out)
    assert {name for name in trained if trained[name].dtype == torch.float32} == set(wide)
    assert torch.equal(
        trained["model.layers.0.linear_attn.A_log"], state["blocks.0.attention.A_log"]
    )


def move_template_to_processor(folder):
    template = AutoTokenizer.from_pretrained(folder).chat_template
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    with editing(folder / "tokenizer_config.json") as config:
        config.pop("chat_template", None)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    return template


def test_template_that_only_the_processor_has(hybrid, export, hub, tmp_path, out):
    template = move_template_to_processor(export)
    assert not parity(hybrid, export).passed
    for name in ("olmo_hybrid_manifest.json", "parity_receipt.json"):
        (export / name).unlink()
    hub.put("lab/processor", {path.name: path.read_bytes() for path in export.iterdir()})
    import_model("lab/processor", native := tmp_path / "native")
    assert parity(native, export).passed
    step = later_step(native, tmp_path / "run" / "step1", keeps_record=True, load_path="gone")
    assert convert(step, out, parity=True).report.passed
    assert AutoTokenizer.from_pretrained(out).chat_template == template
    assert parity(step, out, tokenizer=export).passed


def test_export_from_before_the_processors_template_was_read_still_passes(tmp_path, out):
    step = a.save(a.PLAIN["llama"], tmp_path)
    (tokenizer,) = tmp_path.rglob("tokenizer")
    move_template_to_processor(tokenizer)
    shutil.move(tokenizer / "chat_template.json", tmp_path / "aside.json")
    convert(step, out)
    shutil.move(tmp_path / "aside.json", tokenizer / "chat_template.json")
    assert not parity(step, out).passed
    with editing(out / "olmo_hybrid_manifest.json") as manifest:
        del manifest["told"]["reads_processor_template"]
    assert parity(step, out).passed


def test_second_template_is_reported_and_a_malformed_one_refused(export, out):
    (export / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    assert "another chat template" in str(import_model(export, out, dry_run=True).notes)
    (export / "chat_template.json").write_text('{"chat_template": 3}')
    with raises_refusal("invalid_chat_template") as raised:
        import_model(export, out)
    assert "chat_template.json" in raised.value.cause


@pytest.mark.parametrize(
    ("key", "value"),
    [("length", 0), ("vocab", "512"), ("licence_files", [1]), ("generation", None)],
)
def test_damaged_import_record_is_refused_by_field(key, value, export, tmp_path, out):
    import_model(export, tmp_path / "native")
    with editing(tmp_path / "native" / "config.json") as config:
        config["olmo_hybrid_import"][key] = value
    with raises_refusal("damaged_record") as raised:
        convert(tmp_path / "native", out)
    assert key in raised.value.cause


def respell(folder):
    with editing(folder / "tokenizer.json") as tokenizer:
        model = tokenizer["model"]
        model.update(continuing_subword_prefix="", end_of_word_suffix="", dropout=0.0)
        model["merges"] = [m if isinstance(m, str) else " ".join(m) for m in model["merges"]]
        tokenizer["normalizer"] = {"type": "Sequence", "normalizers": []}
        tokenizer["decoder"] = {"type": "Sequence", "decoders": [tokenizer["decoder"]]}
    with editing(folder / "tokenizer_config.json") as config:
        config.update(padding_side="right", truncation_side="right", extra_special_tokens=[])


def test_diff_ignores_how_a_tokenizer_is_spelled(verified, export, tmp_path):
    saved = shutil.copytree(export, tmp_path / "saved")
    AutoTokenizer.from_pretrained(export).save_pretrained(saved)
    assert diff(verified, saved).tokenizer == []
    respell(export)
    assert diff(verified, export).same


@pytest.mark.parametrize(
    ("file", "change", "part"),
    [
        ("tokenizer.json", lambda t: t["model"].update(end_of_word_suffix="</w>"), "merges"),
        ("tokenizer.json", lambda t: t["model"]["merges"].reverse(), "merges"),
        ("tokenizer.json", lambda t: t.update(normalizer={"type": "NFC"}), "normalizer"),
        ("tokenizer.json", lambda t: t["added_tokens"][0].update(lstrip=True), "added_tokens"),
        ("tokenizer_config.json", lambda c: c.update(padding_side="left"), "padding_side"),
    ],
)
def test_diff_sees_what_changes_a_tokenizer(file, change, part, verified, export):
    with editing(export / file) as document:
        change(document)
    assert diff(verified, export).tokenizer == [f"{part} differs"]
