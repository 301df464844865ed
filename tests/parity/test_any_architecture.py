"""Originals that convert does not know: OLMo-core's other models, users' classes and objects."""

import shutil
import subprocess
import sys

import pytest
import torch
from olmo_core.config import DType
from olmo_core.distributed.checkpoint import save_model_and_optim_state
from olmo_core.nn.attention import AttentionBackendName
from olmo_core.nn.moe.emo import EmoRouterConfig
from olmo_core.nn.moe.v2 import gpt_oss, nemotron
from olmo_core.nn.transformer import TransformerConfig
from safetensors.torch import load_file, save_file

from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.convert import convert
from olmo_hybrid.parity import extract, parity, record
from olmo_hybrid.parity.runners import base
from olmo_hybrid_ref import load_model, reference, torch_kernels
from tests import architectures as a
from tests.parity import own_classes
from tests.support import (
    TOKENIZER,
    assert_same_tensors,
    cli_json,
    editing,
    fixture,
    raises_refusal,
    read_json,
    refused,
    token_ids,
)

SMALL = {"vocab_size": 512, "d_model": 64, "n_layers": 2}
ON_CPU = {"dtype": DType.float32, "attention_backend": AttentionBackendName.torch}
IDS = token_ids(20)
# Each of the input's two documents may use only three of the experts.
POOLS = EmoRouterConfig(
    eos_token_id=int(IDS[0, 9]),
    min_document_expert_pool=3,
    max_document_expert_pool=3,
    eval_document_expert_pool=3,
)
MODELS = {
    "ngpt": lambda: TransformerConfig.ngpt_like(**SMALL, n_heads=4),
    "hybrid-moe": lambda: TransformerConfig.small_hybrid_moe(**SMALL, n_heads=4),
    "gpt-oss": lambda: gpt_oss.build_debug_gpt_oss_20b_config(
        **SMALL, moe_intermediate_size=64, **ON_CPU
    ),
    "nemotron": lambda: nemotron.build_debug_nemotron3_nano_config(
        **SMALL | {"n_layers": 6}, **ON_CPU
    ),
    "expert-pools": lambda: a.fused_model(*[a.fused_block(a.attention(), a.routed(emo=POOLS))] * 2),
    "scalar-buffer": lambda: a.model(*[a.block(a.attention(), "default_scaled")] * 2),
    "own": lambda: a.model(
        a.block(own_classes.RunningMeanConfig(checkpoint_scale=3.0), "default"),
        a.block(a.attention(), "default"),
        lm_head=own_classes.CenteredHeadConfig(layer_norm=a.NORM),
    ),
}


def save(name, step):
    """Build and save a model with OLMo-core alone, and return it."""
    config = TransformerConfig.from_dict(MODELS[name]().as_config_dict())
    torch.manual_seed(0)
    with torch_kernels(), torch.no_grad():
        model = config.build(init_device="meta")
        model.init_weights(device=torch.device("cpu"))
        model.float().eval()
        for value in model.state_dict().values():
            value.normal_(0, 0.125) if value.ndim > 1 else value.uniform_(0.5, 1.5)
    save_model_and_optim_state(step / "model_and_optim", model)
    (step / "config.json").write_bytes(to_json({"model": config.as_config_dict()}))
    return model


def logits_of(model):
    with torch_kernels(), torch.no_grad():
        return model(IDS)


def recorded(step, **options):
    trace = step / "trace"
    return load_file(record(step, trace, input_ids=IDS[0].tolist(), dtypes=["fp32"], **options))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(base, "_ROW_CHUNK_BYTES", 1 << 15)
    monkeypatch.setattr(reference, "_EXPERT_GROUP_BYTES", 1 << 17)


@pytest.mark.parametrize(
    ("name", "sublayers"),
    [
        ("ngpt", "attention feed_forward"),
        ("hybrid-moe", "attention feed_forward feed_forward_moe"),
        ("gpt-oss", "attention feed_forward"),
        ("nemotron", "attention"),
        ("expert-pools", "attention feed_forward"),
        ("scalar-buffer", "attention feed_forward"),
    ],
)
def test_streamed_model_gives_olmo_cores_logits(name, sublayers, tmp_path):
    expected = logits_of(save(name, tmp_path))
    trace = recorded(tmp_path)
    torch.testing.assert_close(trace["logits"], expected)
    torch.testing.assert_close(load_model(tmp_path)(IDS), expected)
    in_layer = {
        key.split(".")[2] for key in trace if key.startswith("blocks.1.") and key.count(".") == 2
    }
    assert in_layer == set(sublayers.split())


def test_two_unknown_checkpoints_are_compared_by_name(tmp_path):
    state = save("nemotron", tmp_path / "first").state_dict()
    other = tmp_path / "other"
    other.mkdir()
    shutil.copy(tmp_path / "first" / "config.json", other)
    state = {name: value.bfloat16() for name, value in state.items()}
    save_file(state, other / "model.safetensors")
    report = parity(tmp_path / "first", other, length=8)
    assert report.passed
    assert (report.checks["weights"], report.checks["config"]) == ("passed", "not run")

    # The input has no such token, so only the weights show this.
    state["embeddings.weight"][511] += 1
    save_file(state, other / "model.safetensors")
    report = parity(tmp_path / "first", other, input_ids=[1, 2, 3])
    assert [(found.check, found.name) for found in report.findings] == [
        ("weights", "embeddings.weight")
    ]


@pytest.mark.parametrize("saved_as", ["tests.parity.own_classes", "__main__"])
def test_own_classes_need_the_option(saved_as, tmp_path):
    expected = logits_of(save("own", tmp_path))
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("tests.parity.own_classes", saved_as))
    error = refused("record", tmp_path, tmp_path / "trace")
    assert error["code"] == "unknown_class" and "--import-module" in error["error"]
    with raises_refusal("unknown_class"):
        load_model(tmp_path)

    trace = recorded(tmp_path, import_modules=[own_classes.__file__])
    torch.testing.assert_close(trace["logits"], expected)
    loaded = load_model(tmp_path, import_modules=["tests.parity.own_classes"])
    torch.testing.assert_close(loaded(IDS), expected)
    assert refused("convert", tmp_path, tmp_path / "export")["code"] == "unknown_class"


@pytest.mark.parametrize("label", ["planted.LayerNormConfig", "olmo_core.nn.layer_norm.torch"])
def test_checkpoint_cannot_choose_an_import(label, tmp_path, monkeypatch):
    save("nemotron", tmp_path)
    (tmp_path / "planted.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    with editing(tmp_path / "config.json") as config:
        for block in config["model"]["block"].values():
            block["norm"]["eps"] = [{"deep": {"_CLASS_": label}}]
    with raises_refusal("unknown_class"):
        load_model(tmp_path, import_modules=["tests.parity.own_classes"])
    assert "planted" not in sys.modules


def test_module_that_cannot_be_imported(tmp_path):
    save("ngpt", tmp_path)
    (tmp_path / "exits_at_once.py").write_text("raise SystemExit(0)")
    for module in (tmp_path / "exits_at_once.py", tmp_path / "absent.py", "absent"):
        error = refused("record", tmp_path, tmp_path / "trace", "--import-module", module)
        assert error["code"] == "import_failed"


def test_model_object_as_the_original_is_left_as_it_was(tmp_path):
    step = a.save(a.hybrid(), tmp_path)
    convert(step, tmp_path / "export")
    model = load_model(step).train().requires_grad_()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert parity(model, tmp_path / "export", length=8).passed
    assert_same_tensors(model.state_dict(), before)
    assert all(module.training for module in model.modules())
    assert all(weight.requires_grad for weight in model.parameters())

    with torch.no_grad():
        model.blocks["1"].feed_forward.w2.weight *= 2 + torch.arange(64)[:, None]
    assert parity(model, tmp_path / "export", length=8).findings[0].layer == 1
    with raises_refusal("invalid_original"):
        parity(model.to("meta"), step)


@pytest.mark.parametrize("name", ["own", "scalar-buffer"])
def test_extract_writes_the_state_dict_without_torch(name, tmp_path):
    state = save(name, tmp_path / "step1").state_dict()
    shutil.copytree(TOKENIZER, tmp_path / "tokenizer")
    script = (
        "import sys; from olmo_hybrid.parity import extract; "
        "extract(*sys.argv[1:], dtype='float32'); assert 'torch' not in sys.modules"
    )
    out = tmp_path / "port"
    subprocess.run([sys.executable, "-c", script, tmp_path / "step1", out], check=True)
    assert_same_tensors(load_file(out / "model.safetensors"), state)
    assert (out / "tokenizer.json").is_file() and (out / "generation_config.json").is_file()

    with editing(out / "config.json") as config:
        config["model_type"] = "mine"
    (out / "modeling_mine.py").write_text("")
    with raises_refusal("output_exists"):
        extract(tmp_path / "step1", out)
    assert cli_json("extract", tmp_path / "step1", out, "--overwrite")["dtype"] == "bfloat16"
    assert read_json(out / "config.json")["model_type"] == "mine"
    assert (out / "modeling_mine.py").is_file()


def test_extract_gives_flat_weights_their_shapes(tmp_path):
    step = fixture("kda-moe")
    extract(step, tmp_path / "port", dtype="float32")
    written = load_file(tmp_path / "port" / "model.safetensors")
    assert_same_tensors(written, load_model(step).state_dict())
