"""The forms in which models are published, and the folders that only look like a model."""

import json
import os

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

from olmo_hybrid.convert import convert, diff, import_model
from olmo_hybrid.hub import push
from olmo_hybrid.parity import parity
from tests import architectures as a
from tests.convert.test_round_trip import later_step
from tests.servers.hub import Commit
from tests.support import (
    assert_same_tensors,
    cli,
    contents,
    editing,
    raises_refusal,
    refused,
    weights,
)


def save_as_bin(folder, state, shards=1):
    """As save_pretrained did before transformers 5, with safe_serialization=False."""
    (folder / "model.safetensors").unlink()
    if shards == 1:
        torch.save(state, folder / "pytorch_model.bin")
        return
    files = [f"pytorch_model-{n + 1:05}-of-{shards:05}.bin" for n in range(shards)]
    weight_map = {name: files[n % shards] for n, name in enumerate(state)}
    for file in files:
        torch.save({name: state[name] for name in state if weight_map[name] == file}, folder / file)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def views_of_one_buffer(state):
    """As a trainer with flat parameters leaves them."""
    flat = torch.cat([tensor.flatten() for tensor in state.values()])
    pieces = flat.split([tensor.numel() for tensor in state.values()])
    return {name: piece.view(state[name].shape) for name, piece in zip(state, pieces, strict=True)}


def downloaded(hub):
    paths = [path for method, path in hub.requests if method == "GET" and "/resolve/" in path]
    return {path.rpartition("/")[2] for path in paths}


@pytest.mark.parametrize(
    ("name", "shards", "arrange"),
    [("llama", 1, dict), ("olmoe", 3, dict), ("olmo2", 1, views_of_one_buffer)],
)
def test_pytorch_model_bin(name, shards, arrange, tmp_path, out):
    convert(step := a.save(a.PLAIN[name], tmp_path), ours := tmp_path / "ours")
    convert(step, model := tmp_path / "model")
    state = AutoModelForCausalLM.from_pretrained(ours).state_dict()
    save_as_bin(model, arrange(state), shards)
    import_model(model, native := tmp_path / "native")
    convert(native, out)
    assert_same_tensors(weights(out), weights(ours))
    assert diff(ours, model).same
    for source in (native, ours):
        report = parity(source, model)
        assert report.passed, report.verdict
    stored = {path.name for path in model.glob("pytorch_model*")}
    assert stored <= set(push(model, "lab/model", dry_run=True).files)


def test_bin_that_would_run_code_is_refused(hybrid, export, out):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(export / "ran"),)

    save_as_bin(export, weights(export) | {"extra": Payload()})
    error = refused("import", export, out)
    assert error["code"] == "unsafe_pickle" and "mkdir" in error["cause"]
    cli("parity", hybrid, export, status=1)
    assert not (export / "ran").exists() and not out.exists()


def test_fused_tensor_that_is_not_contiguous_is_refused(tmp_path, out):
    convert(a.save(a.PLAIN["olmoe"], tmp_path), model := tmp_path / "model")
    state = AutoModelForCausalLM.from_pretrained(model).state_dict()
    name = "model.layers.0.mlp.experts.gate_up_proj"
    save_as_bin(model, state | {name: state[name].mT.contiguous().mT})
    with raises_refusal("unsupported_format") as raised:
        import_model(model, out)
    assert name in raised.value.cause


def test_tensor_names_without_the_model_prefix(tmp_path, out):
    convert(step := a.save(a.PLAIN["llama"], tmp_path), ours := tmp_path / "ours")
    convert(step, model := tmp_path / "model")
    AutoModel.from_pretrained(ours).save_pretrained(base := tmp_path / "base")
    (base / "model.safetensors").replace(model / "model.safetensors")
    assert "norm.weight" in weights(model)
    import_model(model, native := tmp_path / "native")
    assert "lack the prefix" in cli("parity", native, model)
    assert diff(ours, model).same
    convert(native, out)
    assert_same_tensors(weights(out), weights(ours))


def test_folder_in_a_pull_request(export, hub, tmp_path, out):
    hub.put("lab/proposed", {"README.md": b"Nothing yet"})
    files = {f"sft/{name}": data for name, data in contents(export).items() if "parity" not in name}
    hub.repos["lab/proposed"].branches["refs/pr/1"] = Commit(files)
    url = "hf://lab/proposed@refs/pr/1/sft"
    cli("import", url, native := tmp_path / "native")
    assert "receipt" not in cli("parity", native, url)
    step = later_step(native, tmp_path / "run" / "step1", keeps_record=True, load_path="gone")
    convert(step, out)
    assert (out / "tokenizer.json").read_bytes() == files["sft/tokenizer.json"]
    error = refused("import", url, tmp_path / "other", "--revision", "main")
    assert error["code"] == "conflicting_options" and "--revision" in error["error"]


@pytest.mark.parametrize(
    ("setting", "code", "named"),
    [
        ({"model_type": "gpt2"}, "unsupported_model", "gpt2"),
        ({"hidden_act": "relu"}, "unsupported_model", "hidden_act"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "unsupported_model", "convolution activation"),
        ({"rope_parameters": None}, "missing_option", "--rope-theta"),
        ({"quantization_config": {"bits": 4}}, "unsupported_model", "quantization_config"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "mlx_layout", "mlx-lm"),
    ],
)
def test_hub_model_is_refused_before_its_weights_are_fetched(
    setting, code, named, export, hub, out
):
    with editing(export / "config.json") as config:
        config.update(setting)
    hub.put("lab/unsupported", contents(export))
    with raises_refusal(code) as raised:
        import_model("lab/unsupported", out)
    assert named in str(raised.value)
    assert "config.json" in downloaded(hub) and "model.safetensors" not in downloaded(hub)


def test_bin_files_are_fetched_only_without_safetensors(export, hub, tmp_path):
    safetensors = contents(export)
    save_as_bin(export, weights(export), shards=2)
    hub.put("lab/both", contents(export) | safetensors)
    import_model("lab/both", tmp_path / "both")
    assert not any("pytorch_model" in name for name in downloaded(hub))
    hub.put("lab/only-bin", contents(export) | {"training_args.bin": b"Not weights"})
    import_model("lab/only-bin", tmp_path / "only-bin")
    assert diff(tmp_path / "both", tmp_path / "only-bin").same
    assert "training_args.bin" not in downloaded(hub)


def test_lora_folder_is_named(export, hub, tmp_path, out):
    (lora := tmp_path / "lora").mkdir()
    (lora / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    hub.put("lab/lora", contents(lora))
    for words in (("import", lora, out), ("import", "lab/lora", out), ("diff", export, lora)):
        assert refused(*words)["code"] == "unmerged_adapter"
    with editing(export / "model.safetensors") as tensors:
        tensors["model.layers.0.mlp.up_proj.lora_A.default.weight"] = torch.zeros(2, 4)
    assert refused("import", export, out)["code"] == "unmerged_adapter"


@pytest.mark.parametrize("name", ["qwen3_5_text", "olmoe"])
def test_mlx_layout_is_named(name, tmp_path, out):
    """The changes are those of the `sanitize` methods of mlx-lm's models."""
    convert(a.save(a.PLAIN[name], tmp_path), model := tmp_path / "model")
    with editing(model / "model.safetensors") as tensors:
        for key in list(tensors):
            if key.endswith("conv1d.weight"):
                tensors[key] = tensors[key].movedim(2, 1)
            if ".experts.0." in key:
                stack = [tensors.pop(key.replace("experts.0", f"experts.{n}")) for n in range(4)]
                tensors[key.replace("experts.0", "switch_mlp")] = torch.stack(stack)
    with raises_refusal("mlx_layout"):
        import_model(model, out)
