"""`convert` and `inspect`: the files, tensors and options of an export."""

import codecs
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from olmo_hybrid.checkpoint.formats.dtypes import DTYPES, checked_cast
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.checkpoint.storage.folders import Folder
from olmo_hybrid.configs import example_config
from olmo_hybrid.convert import convert
from olmo_hybrid.convert.families.family import weight_mappings
from olmo_hybrid.convert.families.support import assess_support
from olmo_hybrid.convert.weights.mapping import source_shapes, target_shapes
from olmo_hybrid.parity import parity
from olmo_hybrid_ref import load_model
from olmo_hybrid_ref.model import build_model
from tests import architectures as a
from tests.support import (
    assert_same_tensors,
    cli,
    contents,
    editing,
    raises_refusal,
    read_json,
    refused,
    weights,
)


def test_7b_recipe_plans_the_released_layout():
    model = current_model_config(example_config("hybrid-7b")["model"])
    support = assess_support(model)
    mappings = weight_mappings(support.family(custom_code=False), support.architecture, 100_352)
    shapes = target_shapes(mappings)
    assert len(shapes) == 523
    assert sum(np.prod(shape) for shape in shapes.values()) == 7_430_870_688
    assert shapes["model.layers.30.linear_attn.v_conv1d.weight"] == (5760, 1, 4)
    assert [i for i in range(32) if f"model.layers.{i}.self_attn.q_norm.weight" in shapes] == list(
        range(3, 32, 4)
    )
    assert source_shapes(mappings) == {
        k: v.shape for k, v in build_model(model, "meta").state_dict().items()
    }


@pytest.mark.quick
def test_writes_the_released_files_and_keys(hybrid, out):
    cli("convert", hybrid, out)
    assert {
        "model.safetensors",
        "config.json",
        "generation_config.json",
        "tokenizer.json",
    } <= contents(out).keys()
    expected = {
        "model_type": "olmo_hybrid",
        "dtype": "bfloat16",
        "max_position_embeddings": 96,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "rope_parameters": {"rope_theta": 500_000.0, "rope_type": "default"},
        "linear_allow_neg_eigval": True,
        "num_key_value_heads": 2,
        "attention_bias": False,
        "tie_word_embeddings": False,
        "eos_token_id": 496,
        "pad_token_id": 499,
    }
    assert expected.items() <= read_json(out / "config.json").items()
    name = "model.layers.1.linear_attn.A_log"
    assert torch.equal(
        weights(out)[name], load_model(hybrid).blocks["1"].attention.A_log.bfloat16()
    )


@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.parametrize("target", DTYPES)
@pytest.mark.quick
def test_casts_equal_torchs_bit_for_bit(source, target):
    bits = np.random.default_rng(0).integers(0, 1 << 32, 400_000, dtype=np.uint32)
    halfway = np.concatenate([bits & 0xFFFF0000 | 0x8000, bits & 0xFFFFE000 | 0x1000])
    values = torch.from_numpy(np.concatenate([bits, halfway]).view(np.float32)).to(
        getattr(torch, source)
    )
    values = values[values.to(getattr(torch, target)).isfinite()]
    ours = checked_cast(values.view(torch.uint8).numpy().view(DTYPES[source]), DTYPES[target], "x")
    assert ours.tobytes() == values.to(getattr(torch, target)).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("name", a.REARRANGED)
def test_bytes_do_not_depend_on_pieces_or_threads(name, tmp_path, monkeypatch):
    step = a.save(a.REARRANGED[name], tmp_path)
    convert(step, tmp_path / "first")
    monkeypatch.setattr(Folder, "piece_bytes", 3000)
    monkeypatch.setattr("olmo_hybrid.checkpoint.storage.folders.cores", lambda: 5)
    convert(step / "model_and_optim", tmp_path / "second")
    assert contents(tmp_path / "first") == contents(tmp_path / "second")


@pytest.mark.quick
def test_shards_get_an_index(hybrid, export, out):
    cli("convert", hybrid, out, "--max-shard-size", "150KB", "--parity")
    index = read_json(out / "model.safetensors.index.json")
    assert set(index["weight_map"].values()) == {path.name for path in out.glob("*.safetensors")}
    assert 3 < len(set(index["weight_map"].values())) < 8
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in weights(out).values())
    assert_same_tensors(weights(out), weights(export))


def test_trim_vocab_drops_only_padding(hybrid, export, out):
    convert(hybrid, out, trim_vocab=True)
    assert read_json(out / "config.json")["vocab_size"] == 500
    assert torch.equal(weights(out)["lm_head.weight"], weights(export)["lm_head.weight"][:500])
    assert parity(hybrid, out, rounding=True).passed


def test_sequence_length_comes_from_the_option_the_train_module_or_the_dataset(step, out):
    def length(**options):
        plan = convert(step, out, dry_run=True, **options)
        return json.loads(plan.documents["config.json"])["max_position_embeddings"]

    with editing(step / "config.json") as config:
        config["dataset"]["sequence_length"] = 48
    assert (length(max_sequence_length=7), length()) == (7, 96)
    with editing(step / "config.json") as config:
        del config["train_module"]
    assert length() == 48
    with editing(step / "config.json") as config:
        del config["dataset"]
    with raises_refusal("missing_option") as raised:
        length()
    assert "--max-sequence-length" in raised.value.next_step


@pytest.mark.quick
def test_dry_run_is_the_real_plan_from_metadata_alone(step, export, out):
    for shard in step.glob("*/*.distcp"):
        shard.unlink()
    printed = cli("convert", step, out, "--dry-run")
    assert all(name in printed for name in weights(export))
    assert convert(step, out, dry_run=True).tensors == {
        n: t.shape for n, t in weights(export).items()
    }
    assert not out.exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_and_paths_as_users_have_them(encoding, step, export, tmp_path):
    run = step.parent.rename(tmp_path / "mes entraînements [1]")
    for path in (run / "step300" / "config.json", run / "tokenizer" / "tokenizer_config.json"):
        path.write_bytes(
            json.dumps(json.loads(path.read_bytes(), parse_int=float), indent=2)
            .replace("\n", "\r\n")
            .encode(encoding)
        )
    tokenizer = run / "tokenizer" / "tokenizer.json"
    tokenizer.write_bytes(codecs.BOM_UTF8 + tokenizer.read_bytes())
    cli("convert", f"{run}/step300/", out := tmp_path / "modèle final", "--parity")
    assert contents(out).items() - contents(export).items() <= {
        ("parity_receipt.json", contents(out)["parity_receipt.json"])
    }


def test_config_option_takes_a_bare_model_config(step, export, out, tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(read_json(step / "config.json")["model"]))
    (step / "config.json").unlink()
    error = refused("convert", step, out)
    assert error["code"] == "missing_config" and "--config" in error["error"]
    cli(
        "convert",
        step,
        out,
        "--config",
        tmp_path / "model.json",
        "--max-sequence-length",
        96,
        "--parity",
    )
    assert_same_tensors(weights(out), weights(export))


@pytest.mark.parametrize(
    "words",
    [
        ("--dtype", "int8"),
        ("--max-shard-size", "big"),
        ("--max-shard-size", "0"),
        ("--max-sequence-length", "0"),
    ],
)
def test_bad_option_is_refused(words, hybrid, out):
    error = refused("convert", hybrid, out, *words)
    assert error["code"] == "invalid_option" and words[1] in error["cause"]


def test_light_commands_do_not_import_torch(hybrid, export, out):
    code = (
        "import sys; from olmo_hybrid.cli.main import app\n"
        "assert 'numpy' not in sys.modules\n"
        "for words in sys.argv[1:]: assert not app(words.split('|'), standalone_mode=False)\n"
        "assert not {'torch', 'transformers', 'olmo_core'} & sys.modules.keys()"
    )
    shutil.copytree(export, copy := out.with_name("copy"))
    commands = [
        f"convert|{hybrid}|{out}",
        f"inspect|{hybrid}",
        f"import|{copy}|{out}-native",
        f"push|{export}|a/b|--dry-run",
    ]
    subprocess.run([sys.executable, "-c", code, *commands], check=True)


def test_plain_convert_imports_neither_parity_nor_pydantic(hybrid, out):
    code = (
        "import sys; from olmo_hybrid.convert import convert; convert(*sys.argv[1:])\n"
        "assert not {'olmo_hybrid.parity', 'olmo_hybrid.hub', 'pydantic'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, hybrid, out], check=True)


def test_inspect_shows_architecture_size_and_verdict(hybrid):
    printed = cli("inspect", hybrid)
    for words in ("layers 0-2", "GatedDeltaNet", "282,460 parameters", "Verdict: converts"):
        assert words in printed
