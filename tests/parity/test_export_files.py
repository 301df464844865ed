"""PASS covers every file that `push` uploads."""

import inspect
import random
import re
import shutil
from pathlib import Path

import pytest
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from olmo_hybrid.convert import convert
from olmo_hybrid.convert.families import FAMILIES
from olmo_hybrid.convert.hf.config_keys import INERT_KEYS, NEUTRAL
from olmo_hybrid.hub import push
from olmo_hybrid.parity import parity, record
from tests import architectures as a
from tests.file_faults import FILE_FAULTS, config, setting, writing
from tests.support import (
    ROOT,
    TOKENIZER,
    cli,
    contents,
    editing,
    editing_weights,
    read_json,
    refused,
)

# Where transformers reads the config of any model.
GENERIC = [
    "cache_utils",
    "masking_utils",
    "modeling_utils",
    "modeling_rope_utils",
    "modeling_layers",
    "generation/utils",
    "utils/generic",
    "utils/output_capturing",
    "models/auto/auto_factory",
    "models/auto/tokenization_auto",
]


@pytest.fixture(
    scope="module", params=[f.model_type for f in FAMILIES if not f.bundle or f.bundle.files]
)
def family(request, tmp_path_factory):
    """A step and its float32 export, for each family."""
    run = tmp_path_factory.mktemp("family")
    step = a.save(a.PLAIN[request.param], run)
    convert(step, run / "export", dtype="float32", custom_code=True)
    return step, run / "export"


def edited(export, change, out):
    shutil.rmtree(out, ignore_errors=True)
    change(shutil.copytree(export, out))
    return out


def another(value):
    """Return a different value of the same type."""
    match value:
        case bool():
            return not value
        case int():
            return value + 1
        case float():
            return 3 * value + 0.25
        case str():
            return "other"
        case list():
            return value[1:]
        case dict():
            return {
                key: another(item) if key != "rope_type" else item for key, item in value.items()
            }
    return 150


def test_planted_faults_in_files(family, out):
    step, export = family
    published = (ROOT / "docs" / "faults.md").read_text()
    for name, (plant, check) in FILE_FAULTS.items():
        assert parity(step, edited(export, plant, out), length=8).checks[check] == "failed", name
        assert f"| {name} | {check} |" in published


def test_every_written_key_matters_or_is_declared_inert(family, out):
    step, export = family
    for key, value in read_json(export / "config.json").items():
        edited(export, config(**{key: another(value)}), out)
        status = 0 if key in INERT_KEYS else 2 if key == "model_type" else 1
        cli("parity", step, out, "--length", 8, status=status)


def test_every_key_that_transformers_reads_generically_matters_or_is_declared_inert(
    hybrid, verified, out
):
    root = Path(transformers.__file__).parent
    code = "".join((root / f"{name}.py").read_text() for name in GENERIC)
    keys = set(re.findall(r"""(?:get|has)attr\(\s*[\w.]*config, "(\w+)\"""", code))
    keys |= set(re.findall(r"\blayer_config\.(\w+)", code))
    keys |= transformers.PreTrainedConfig.__annotations__.keys() & set(
        transformers.PreTrainedConfig().to_dict()
    )
    popped = inspect.getsource(transformers.PreTrainedConfig.__post_init__)
    keys |= set(re.findall(r'kwargs\.pop\("([a-z]\w+)"', popped)) - {"name_or_path"}
    # These are looked up on a generation config, and dropped from a model's.
    keys -= transformers.GenerationConfig().to_dict().keys() - {"sep_token_id"}
    keys -= {key for key in keys if key.startswith("_")} | INERT_KEYS
    assert {"sliding_window", "attention_chunk_size", "attn_implementation"} <= keys
    for key in sorted((keys | NEUTRAL.keys()) - read_json(verified / "config.json").keys()):
        edited(verified, config(**{key: 150}), out)
        is_refused = key in ("transformers_weights", "quantization_config")
        cli("parity", hybrid, out, "--length", 8, status=2 if is_refused else 1)


@pytest.mark.parametrize("seed", range(6))
def test_no_edit_ends_in_an_unexpected_error(seed, hybrid, verified, out):
    rng = random.Random(seed)
    values = [None, 0, -1, 1.5, True, "", "x", [], [1], ["x"] * 4, {}, {"x": {}}]
    for file in ("config.json", "generation_config.json", "tokenizer_config.json") * 4:
        key = rng.choice(sorted(read_json(verified / file)))
        edited(verified, setting(file, **{key: rng.choice(values)}), out)
        # Under OLMO_HYBRID_DEBUG, an unexpected error is raised.
        cli("parity", hybrid, out, "--length", 8, "--generation", status=(0, 1, 2))


def test_unread_keys_and_a_resaved_copy_raise_no_alarm(family, out, tmp_path):
    step, export = family
    edited(export, config(my_note="x", use_cache=False, attn_implementation="eager"), out)
    setting("generation_config.json", my_note="x")(out)
    for loader in (AutoModelForCausalLM, AutoTokenizer):
        loader.from_pretrained(export, trust_remote_code=True).save_pretrained(tmp_path / "copy")
    for folder in (out, tmp_path / "copy"):
        report = parity(step, folder)
        assert report.passed and not report.unchecked, report.verdict
        push(folder, "lab/model", dry_run=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda c: c.pop("rope_scaling"), "rope_theta and rope_scaling give"),
        (lambda c: c["rope_parameters"].update(factor=2.0), "rope_parameters alone"),
        (lambda c: c["rope_scaling"].update(type="linear"), "RoPE's type"),
        (lambda c: c.pop("architectures"), "architectures is missing"),
    ],
)
def test_spellings_that_only_other_runtimes_read(change, words, tmp_path, out):
    convert(step := a.save(a.PLAIN["llama"], tmp_path), out)
    with editing(out / "config.json") as document:
        change(document)
    report = parity(step, out)
    assert report.checks["function"] == "passed" and words in report.verdict


@pytest.mark.parametrize(
    "plant",
    [
        writing("vocab.json", {"!": 5}),
        writing("merges.txt", "#version: 0.2\na b\n"),
        writing("chat_template.json", {"chat_template": "x"}),
        writing("special_tokens_map.json", {"eos_token": "<|pad|>"}),
        writing("generation_config.json", "{"),
        setting("tokenizer_config.json", add_bos_token=True),
        setting("tokenizer_config.json", padding_side="left"),
        setting("tokenizer_config.json", model_max_length=5),
        setting("tokenizer_config.json", mask_token="<|pad|>"),
        setting("tokenizer_config.json", auto_map={"AutoTokenizer": ["x.X", None]}),
        setting("generation_config.json", eos_token_id=[496, 498, 7]),
        lambda export: (export / "chat_template.jinja").unlink(),
        lambda export: (export / "generation_config.json").unlink(),
        lambda export: [path.unlink() for path in export.glob("*[tk]e[nm]*")],
    ],
)
def test_every_tokenizer_file_is_compared(plant, hybrid, export):
    plant(export)
    assert not parity(hybrid, export, length=8).passed


def test_options_of_convert_are_remembered_here_and_on_the_hub(step, out, tmp_path, hub):
    shutil.move(step.parent / "tokenizer", mine := tmp_path / "mine")
    setting("tokenizer.json", normalizer={"type": "NFC"})(mine)
    (chat := tmp_path / "chat.jinja").write_text("{{ messages[-1].content }}<|im_start|>")
    options = ("--tokenizer", mine, "--chat-template", chat, "--eos-token", "<|pad|>")
    printed = cli("convert", step, out, *options, "--max-sequence-length", 999)
    assert f"Chat template: from {chat}" in printed
    shutil.rmtree(mine)
    chat.unlink()
    assert not parity(step, out).unchecked
    push(out, "lab/told")
    assert not any(tmp_path.name.encode() in data for data in hub.files("lab/told").values())
    assert parity(step, "lab/told").checks["tokenizer"] == "passed"
    setting("tokenizer.json", normalizer=None)(out)
    assert parity(step, out).checks["tokenizer"] == "failed"


def test_export_that_remembers_nothing_takes_the_options(hybrid, out):
    convert(hybrid, out, eos_tokens=[7], max_sequence_length=999)
    (out / "olmo_hybrid_manifest.json").unlink()
    assert "--eos-token" in cli("parity", hybrid, out, status=1)
    cli("parity", hybrid, out, "--eos-token", 7)
    error = refused("push", out, "lab/model", "--dry-run")
    assert error["code"] == "unverified_export" and "--max-sequence-length" in error["error"]
    cli("parity", hybrid, out, "--eos-token", 7, "--max-sequence-length", 999)
    cli("push", out, "lab/model", "--dry-run")


def test_tokenizer_that_could_not_be_checked_is_not_pushed(step, export):
    shutil.rmtree(step.parent / "tokenizer")
    with editing(step / "config.json") as experiment:
        experiment["dataset"]["tokenizer"]["identifier"] = "lab/absent"
    report = parity(step, export)
    assert report.checks["tokenizer"] == "not run" and "push will refuse" in report.verdict
    error = refused("push", export, "lab/model", "--dry-run")
    assert error["code"] == "unverified_export" and "--tokenizer" in error["error"]
    parity(step, export, tokenizer=TOKENIZER)
    cli("push", export, "lab/model", "--dry-run")


def test_adapter_is_never_passed_or_pushed(hybrid, export, hub):
    (export / "adapter_config.json").write_text("{}")
    hub.put("lab/adapted", contents(export))
    for words in (
        ("parity", hybrid, export),
        ("parity", hybrid, "lab/adapted"),
        ("push", export, "a/b"),
    ):
        assert "adapter" in cli(*words, status=2)


@pytest.mark.parametrize("name", [n for n, m in a.PLAIN.items() if "moe" in m.name])
def test_a_tie_in_only_one_model_is_no_tie(name, tmp_path, out):
    routed = a.PLAIN[name]
    step = a.save(routed, tmp_path)
    with editing_weights(step) as state:
        # Nearly even scores: the original's choice is clear, yet its weights are a zeroed router's.
        for key in state:
            if key.startswith("blocks.1.") and key.endswith("router.weight"):
                state[key] *= 1e-3
    convert(step, out, custom_code=True)
    trace = record(step, tmp_path / "trace")
    assert parity(None, out, trace=trace).passed
    with editing(out / "model.safetensors") as tensors:
        (router,) = (
            n for n in tensors if re.fullmatch(r"model.layers.1.mlp.(router.)?gate.weight", n)
        )
        tensors[router] *= 0
    report = parity(None, out, trace=trace)
    assert report.failing_layers == [1]
    assert max(p.own.relative for p in report.points if ".1.feed_forward" in p.name) > 0.1


def test_trace_keeps_the_sources_unsupported_settings(tmp_path, out):
    convert(step := a.save(a.PLAIN["olmo2"], tmp_path), out)
    with editing(step / "config.json") as experiment:
        experiment["model"]["block"]["b0"]["sequence_mixer"]["clip_qkv"] = 1000.0
    report = parity(None, out, trace=record(step, tmp_path / "trace"))
    assert report.checks["function"] == "passed" and "clip_qkv" in report.verdict
