"""Checkpoints and lists as other releases and trainers write them."""

import json
import re
import shutil
import sys

import pytest
from olmo_core.nn.transformer import TransformerConfig

from olmo_hybrid.convert import convert, import_model, inspect
from olmo_hybrid.hub.run.selection import find_steps, select_steps
from tests import architectures as a
from tests.support import (
    TOKENIZER,
    assert_same_tensors,
    cli,
    contents,
    editing,
    editing_weights,
    fixture,
    refused,
    weights,
)


def test_float8_run(verified, out):
    assert convert(fixture("hybrid-float8"), out, tokenizer=TOKENIZER, parity=True).report.passed
    assert_same_tensors(weights(out), weights(verified))
    assert "torchao" not in sys.modules


def test_inspect_refuses_a_wrapper_that_convert_would(tmp_path):
    step = shutil.copytree(fixture("hybrid-float8"), tmp_path / "step300")
    for shard in step.glob("*/*.distcp"):
        shard.write_bytes(shard.read_bytes().replace(b"WithDynamic", b"WithUnknown"))
    cli("inspect", step, status=2)


@pytest.mark.parametrize("release", ["1.9", "1.8", "1.6"])
def test_configs_of_release_1(release, tmp_path, out):
    rope = a.RoPEConfig(scaling=a.ropes.StepwiseRoPEScalingConfig(old_context_len=64))
    block = a.block(a.attention(rope=rope), a.POST)
    step = a.save(a.model(block, block, by_overrides=True), tmp_path / "step1")
    convert(step, today := tmp_path / "today")
    if release == "1.6":
        with editing_weights(step) as state:
            for name in ("norm.weight", "w_out.weight"):
                state[name] = state.pop(f"lm_head.{name}")
    with editing(step / "config.json") as config:
        model = config["model"] | {"compile": True, "dp_config": {"_CLASS_": "DataParallelConfig"}}
        del model["block_overrides"]
        model["block"]["attention"] = mixer = model["block"].pop("sequence_mixer")
        del mixer["type"]
        mixer["rope"]["scaling"] = {
            "_CLASS_": "olmo_core.nn.rope.RoPEScalingConfig",
            "old_context_len": 64,
        }
        if release == "1.6":
            model |= {"layer_norm": model.pop("lm_head")["layer_norm"], "bias": False}
        text = json.dumps(model).replace("config.TransformerBlock", "block.TransformerBlock")
        bare = re.sub(r"olmo_core[a-z_.]+", "", text)
        config["model"] = json.loads(text if release == "1.9" else bare)
    assert convert(step, out, parity=True).report.passed
    assert contents(today).items() < contents(out).items()


@pytest.mark.parametrize("name", ["hybrid-grouped", "hybrid-postnorm", "moe-dropless", "kda-moe"])
@pytest.mark.parametrize("given", ["", "config.json"])
def test_config_may_be_a_hugging_face_one(name, given, tmp_path, out):
    convert(fixture(name), base := tmp_path / "base", custom_code=True)
    convert(fixture(name), out, config=base / given, custom_code=True)
    for file in ("model.safetensors", "config.json"):
        assert contents(out)[file] == contents(base)[file]


@pytest.mark.parametrize("width", [40, 64])
def test_borrowed_experts_are_never_taken_the_wrong_way_round(width, tmp_path, out):
    step = a.save(a.model(a.experts("default", width)), tmp_path / "step1")
    convert(step, base := tmp_path / "base")
    if width == 64:
        assert refused("convert", step, out, "--config", base)["code"] == "ambiguous_config"
    else:
        cli("convert", step, out, "--config", base)
        assert_same_tensors(weights(out), weights(base))


def test_borrowed_model_may_have_been_padded_and_untied(tmp_path, out):
    convert(a.save(a.hybrid(tie_word_embeddings=True), tmp_path / "step1"), tmp_path / "base")
    step = a.save(a.hybrid().replace(vocab_size=640), tmp_path / "b" / "step2")
    assert convert(step, out, config=tmp_path / "base", parity=True).report.passed
    assert weights(out)["lm_head.weight"].shape[0] == 512


def test_import_fixes_the_names_of_olmo_core_3(export, verified, tmp_path, out):
    with editing(export / "model.safetensors") as tensors:
        for name in list(tensors):
            wrong = name.replace("r_attn.o_proj", "r_attn.out_proj").replace(".o_norm", ".norm")
            tensors[wrong] = tensors.pop(name)
    assert "Fixed 6 names" in import_model(export, tmp_path / "native").notes[0]
    convert(tmp_path / "native", out)
    assert_same_tensors(weights(out), weights(verified))


def test_list_with_ingredients_and_stages(tmp_path):
    rows = [
        "Ingredient,Step,Checkpoint Directory",
        "1,7,a/step7",
        "2,7,b/step7",
        "soup,7,c/step7-x",
    ]
    (listing := tmp_path / "list.csv").write_text("\n".join(rows))
    names = ["ingredient1-step7", "ingredient2-step7", "soup-step7"]
    assert [step.name for step in find_steps(listing)] == names
    chosen = select_steps(listing, find_steps(listing), stages=["2,soup"])
    assert [step.name for step in chosen] == names[1:]

    stages = ["stage1_pre", "stage2_mid_ingredient1", "stage_3_long", "stage10"]
    listing.write_text("\n".join(["Stage,Path", *(f"{stage},{stage}/step1" for stage in stages)]))
    for asked, found in {"1": 0, "stage1": 0, "MID": 1, "stage3": 2, "stage10": 3}.items():
        chosen = select_steps(listing, find_steps(listing), stages=[asked])
        assert [step.stage for step in chosen] == [stages[found]]
    assert "stage_3_long" in cli("series", listing, tmp_path / "out", "--stage", "4", status=2)


def test_folders_with_a_suffix(step, out):
    for suffix in ("merged", "tmp", "hf"):
        shutil.copytree(step, f"{step}-{suffix}")
    cli("series", step.parent, out)
    assert sorted(path.name for path in out.glob("step*")) == ["step300", "step300-merged"]


def _mamba(model):
    model["block"]["gdn"]["sequence_mixer"] = {"_CLASS_": "olmo_core.nn.mamba.Mamba2Config"}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (_mamba, "Mamba2Config"),
        (
            lambda m: m.update(
                TransformerConfig.ngpt_271M(512).as_config_dict(), block_pattern=None
            ),
            "normalized",
        ),
        (lambda m: m["lm_head"].pop("layer_norm"), "lm_head"),
    ],
)
def test_unsupported_architecture_gets_a_verdict(change, named, step, out):
    with editing(step / "config.json") as config:
        change(config["model"])
    found = inspect(step)
    assert found.verdict == "refused" and named in found.reasons[0] and found.parameters
    assert "Verdict: refused" in cli("inspect", step)
    assert refused("convert", step, out)["code"] == "unsupported_model"


def test_windows_is_sent_to_wsl(hybrid, export, out, monkeypatch):
    monkeypatch.setattr(
        "olmo_hybrid.checkpoint.native.platforms.sys", type("", (), {"platform": "win32"})
    )
    for words in (("parity", hybrid, export), ("convert", hybrid, out, "--parity"), ("demo",)):
        error = refused(*words)
        assert error["code"] == "unsupported_platform" and "WSL" in error["next_step"]
    assert not out.exists()
    cli("convert", hybrid, out)
