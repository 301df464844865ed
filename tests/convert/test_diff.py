"""`diff` sees everything that a runtime would load, and nothing that changes nothing."""

import shutil

import pytest
from transformers import AutoConfig

from olmo_hybrid.convert import convert, diff
from tests import architectures as a
from tests.servers.files import FileServer
from tests.support import cli, contents, editing, fixture

EVERY = a.PLAIN | a.REARRANGED
ADAPTER = {"adapter_config.json": '{"r": 8}', "adapter_model.safetensors": "weights"}


def add_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def test_modeling_code(out, tmp_path):
    convert(step := fixture("kda-moe"), out, dtype="float32")
    other = shutil.copytree(out, tmp_path / "other")
    code = other / "modeling_olmo3moe.py"
    code.write_bytes(code.read_bytes().replace(b"\n", b"\r\n"))
    add_files(other, {"train.py": "", "README.md": "Mine"})
    assert diff(out, other).same and diff(step, other).same
    code.write_text(code.read_text() + "from .helper import patch\n")
    add_files(other, {"helper.py": "patch = 1"})
    assert diff(out, other).files == [f"{code.name} differs", "helper.py is only in B"]
    assert code.name in cli("diff", step, other, status=1)
    with FileServer(tmp_path) as server:
        assert diff(out, f"{server.url}/other").files == diff(out, other).files


@pytest.mark.parametrize(
    "files",
    [ADAPTER, {"custom_generate/generate.py": "pass"}, {"old.safetensors": "weights"}],
    ids=["adapter", "generate", "weights"],
)
def test_file_that_only_one_has(files, verified, export):
    add_files(export, files)
    assert diff(export, verified).files == [f"{name} is only in A" for name in files]
    assert diff(export, export).same


def test_tokenizer_code(verified, export):
    add_files(export, {"mine.py": "pass"})
    with editing(export / "tokenizer_config.json") as config:
        config["auto_map"] = {"AutoTokenizer": [None, "mine.Tokenizer"]}
    assert diff(verified, export).files == ["mine.py is only in B"]


def test_adapter_weights_on_the_hub(export, hub):
    add_files(export, ADAPTER)
    hub.put("lab/adapted", contents(export))
    assert diff(export, "lab/adapted").same
    add_files(export, {"adapter_model.safetensors": "others"})
    assert diff(export, "lab/adapted").files == ["adapter_model.safetensors differs"]


@pytest.mark.parametrize(
    ("key", "value", "matters"),
    [
        ("quantization_config", {"quant_method": "fp8"}, True),
        ("final_logit_softcapping", 30.0, True),
        ("auto_map", {"AutoModelForCausalLM": "lab/code--modeling.Model"}, True),
        ("unheard_of", 1, True),
        ("final_logit_softcapping", None, False),
        ("mlp_bias", False, False),
        ("initializer_range", 0.02, False),
        ("torch_dtype", "bfloat16", False),
    ],
)
def test_key_that_only_one_has(key, value, matters, hybrid, verified, export):
    with editing(export / "config.json") as config:
        config[key] = value
    for pair in ((verified, export), (export, verified), (hybrid, export)):
        assert [key in line for line in diff(*pair).config] == ([True] if matters else [])


@pytest.mark.parametrize("name", EVERY)
def test_keys_that_transformers_adds_are_no_difference(name, out, tmp_path):
    step = a.save(EVERY[name], tmp_path / "run")
    convert(step, out, dtype="float32", custom_code=True)
    other = shutil.copytree(out, tmp_path / "other")
    loaded = AutoConfig.from_pretrained(out, trust_remote_code=True)
    for use_diff in (True, False):
        (other / "config.json").write_text(loaded.to_json_string(use_diff=use_diff))
        assert diff(out, other).config == diff(step, other).config == []
