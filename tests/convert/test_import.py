"""`import` writes a checkpoint that OLMo-core loads, and that computes the same function."""

import json
import os
import subprocess

import pytest
import torch
from olmo_core.distributed.checkpoint import load_model_and_optim_state
from olmo_core.nn.transformer import TransformerConfig
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
    Qwen3_5Config,
    Qwen3_5ForConditionalGeneration,
)

from olmo_hybrid.convert import convert, import_model
from olmo_hybrid.parity import parity
from olmo_hybrid_ref import load_model, torch_kernels
from tests import architectures as a
from tests.support import (
    CLI,
    assert_same_tensors,
    cli,
    contents,
    editing,
    logit_error,
    raises_refusal,
    read_json,
    refused,
    weights,
)
from tests.training import on_ranks, weights_at_start


def rounded(step):
    return {name: value.bfloat16().float() for name, value in load_model(step).state_dict().items()}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_olmo_cores_loader_reads_it(dtype, hybrid, export, out, monkeypatch):
    monkeypatch.setattr("olmo_hybrid.checkpoint.formats.dcp_writer._CHUNK_BYTES", 9000)
    monkeypatch.setattr("olmo_hybrid.checkpoint.formats.dcp_writer._FILE_BYTES", 200_000)
    cli("import", export, out, "--dtype", dtype)
    with torch_kernels():
        model = TransformerConfig.from_dict(read_json(out / "config.json")["model"]).build()
    load_model_and_optim_state(out / "model_and_optim", model)
    assert_same_tensors(model.state_dict(), rounded(hybrid))
    cli("parity", out, export)


def test_trainer_starts_from_those_weights_on_one_rank(hybrid, export, out, tmp_path):
    import_model(export, out)
    assert_same_tensors(weights_at_start(out, tmp_path / "work"), rounded(hybrid))


def test_trainer_starts_from_those_weights_on_three_ranks(hybrid, export, out, tmp_path):
    import_model(export, out)
    on_ranks(3, "train", out, tmp_path / "work")
    assert_same_tensors(torch.load(tmp_path / "work" / "state.pt"), rounded(hybrid))


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        "olmo_hybrid",
        "olmo_core",
        "olmo_core/mixed",
        "olmo3moe",
        "flex_olmo",
        "qwen3_5_text",
        "olmo3",
        "llama",
        "gemma3_text",
        "olmoe",
        "qwen3_moe",
    ],
)
def test_layouts_that_save_pretrained_leaves(name, original_format, tmp_path):
    ours, saved, native, again = (
        tmp_path / folder for folder in ("ours", "saved", "native", "again")
    )
    convert(a.save(a.PLAIN[name], tmp_path), ours, custom_code=True)
    model = AutoModelForCausalLM.from_pretrained(ours, trust_remote_code=True)
    model.save_pretrained(saved, max_shard_size="100KB", save_original_format=original_format)
    import_model(saved, native)
    report = parity(native, saved)
    assert report.passed, report.verdict
    convert(native, again, no_tokenizer=True, custom_code=True)
    # transformers saves a hybrid's A_log in float32, and the import keeps it so.
    expected, stored = weights(ours), weights(saved)
    for key in expected.keys() & stored.keys():
        expected[key] = expected[key].to(stored[key].dtype)
    assert_same_tensors(weights(again), expected)


def test_language_model_of_a_multimodal_qwen(tmp_path, out):
    convert(a.save(a.PLAIN["qwen3_5_text"], tmp_path), text := tmp_path / "text")
    language = AutoModelForCausalLM.from_pretrained(text)
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 64,
    }
    config = Qwen3_5Config(
        text_config=language.config.to_dict(), vision_config=vision, tie_word_embeddings=True
    )
    model = Qwen3_5ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(language.model.state_dict())
    model.save_pretrained(whole := tmp_path / "whole")
    assert "model.visual" in cli("import", whole, out)
    cli("parity", out, whole)
    assert logit_error(out, text) < 2e-4


@pytest.mark.parametrize("original_format", [True, False])
def test_language_model_of_a_multimodal_gemma(original_format, tmp_path, out):
    convert(a.save(a.PLAIN["gemma3_text"], tmp_path), text := tmp_path / "text")
    language = AutoModelForCausalLM.from_pretrained(text)
    vision = dict.fromkeys(("hidden_size", "intermediate_size", "image_size"), 32)
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(
        text_config=language.config.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    model = Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(language.model.state_dict())
    model.save_pretrained(whole := tmp_path / "whole", save_original_format=original_format)
    with editing(whole / "config.json") as saved:
        # As Google's are: the older RoPE keys, and nothing that has its default.
        for key in ("rope_parameters", "hidden_activation", "rms_norm_eps", "layer_types"):
            del saved["text_config"][key]
        saved["text_config"]["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    assert "vision_tower" in cli("import", whole, out)
    assert "Only the language model" in cli("parity", out, whole, "--generation")
    assert logit_error(out, text) < 2e-4


def test_gemma_with_another_score_scale_is_refused_and_diagnosed(tmp_path, out):
    convert(step := a.save(a.PLAIN["gemma3_text"], tmp_path), out)
    with editing(out / "config.json") as config:
        config["query_pre_attn_scalar"] = 12
    error = refused("import", out, tmp_path / "native")
    assert error["code"] == "unsupported_model" and "query_pre_attn_scalar" in error["cause"]
    found = {(d.cause, d.restores_agreement) for d in parity(step, out).diagnoses}
    assert found == {("attention scale", True)}


def test_padding_is_zeros_and_trims_back(hybrid, out, tmp_path):
    convert(hybrid, trimmed := tmp_path / "trimmed", trim_vocab=True)
    cli("import", trimmed, out, "--pad-vocab", 384)
    embeddings = load_model(out).embeddings.weight
    assert len(embeddings) == 768 and not embeddings[500:].any()
    assert parity(out, trimmed).passed
    convert(out, tmp_path / "again")
    assert_same_tensors(weights(tmp_path / "again"), weights(trimmed))


def test_builds_what_transformers_computes_from_a_sparse_config(export, out, tmp_path):
    with editing(export / "config.json") as config:
        for key in (
            "head_dim",
            "layer_types",
            "rms_norm_eps",
            "linear_allow_neg_eigval",
            "hidden_act",
        ):
            del config[key]
        config["rope_parameters"] = None
    assert refused("import", export, out)["code"] == "missing_option"
    cli("import", export, tmp_path / "nope", "--rope-theta", "none")
    assert load_model(tmp_path / "nope").blocks["3"].attention.rope is None
    import_model(export, out, rope_theta=10_000)
    blocks = read_json(out / "config.json")["model"]["block"]
    assert blocks["gdn"]["sequence_mixer"]["norm_eps"] == 1e-5
    assert blocks["attn"]["sequence_mixer"]["rope"]["theta"] == 10_000
    assert logit_error(out, export) < 2e-4


YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "convolution activation"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is dynamic"),
        ({"rope_parameters": YARN | {"attention_factor": 2.0}}, "attention factor 2"),
        ({"rope_parameters": YARN | {"original_max_position_embeddings": 65_536}}, "yarn"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"num_hidden_layers": 10**7}, "num_hidden_layers"),
        ({"intermediate_size": 161}, "gate_proj"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_what_olmo_core_cannot_express_is_refused_by_name(setting, named, export, out):
    with editing(export / "config.json") as config:
        config.update(setting)
    code = (
        "tensor_mismatch" if named in ("gate_proj", "tie_word_embeddings") else "unsupported_model"
    )
    with raises_refusal(code) as raised:
        import_model(export, out)
    assert named in raised.value.cause
    assert not out.exists()


def test_from_a_hub_id(export, hub, out, tmp_path):
    hub.put("lab/imported", contents(export))
    cli("import", "lab/imported", out)
    assert read_json(out / "config.json")["dataset"]["tokenizer"]["identifier"] == "lab/imported"
    convert(out, tmp_path / "again")
    assert_same_tensors(weights(tmp_path / "again"), weights(export))


def test_published_weights_survive_the_round_trip(tmp_path):
    name, native, again = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        tmp_path / "native",
        tmp_path / "again",
    )
    cache = tmp_path / "cache"
    env = json.loads(os.environ["OUTSIDE_ENVIRONMENT"]) | {"HF_HUB_CACHE": str(cache)}
    done = subprocess.run([*CLI, "import", name, native], env=env, capture_output=True, text=True)
    if "could not be fetched from the Hub" in done.stderr:
        pytest.skip(f"the Hub cannot be reached: {done.stderr.splitlines()[-1]}")
    assert done.returncode == 0, done.stderr
    (published,) = cache.glob("models--*/snapshots/*")
    subprocess.run([*CLI, "parity", native, name, "--layerwise"], env=env, check=True)
    cli("convert", native, again, "--parity")
    assert_same_tensors(weights(again), weights(published))

    def answer(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return tokenizer.decode(model.generate(**inputs, max_new_tokens=30)[0])

    text = answer(again)
    assert text == answer(published) and "Paris" in text and text.endswith("<|im_end|>")
