"""A port on batches, with padding, with its cache and at its context length, and its folder."""

import shutil
import sys

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from olmo_hybrid.convert import convert
from olmo_hybrid.parity import parity
from tests import architectures as a
from tests.support import cli, editing, read_json, refused

CONTEXT = 200
LONG = f"a context of {CONTEXT} tokens"
HEADER = """
import sys
from pathlib import Path
import torch
from transformers import LlamaConfig, LlamaForCausalLM as Stock

class Config(LlamaConfig):
    model_type = "mine"
"""
FORWARD = """
class Port(Stock):
    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
        {}
        return super().forward(input_ids, attention_mask, position_ids, **kwargs)
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    step = a.save(a.PLAIN["llama"], folder / "run")
    convert(step, folder / "export", max_sequence_length=CONTEXT)
    return step, folder / "export"


@pytest.fixture
def port(made, tmp_path):
    return shutil.copytree(made[1], tmp_path / "port")


@pytest.fixture
def check(made, port):
    """Put some code into the port, and check it."""

    def check_code(code, length=24, **options):
        (port / "modeling_port.py").write_text(HEADER + code)
        with editing(port / "config.json") as config:
            config.setdefault("auto_map", {})["AutoModelForCausalLM"] = "modeling_port.Port"
        return parity(made[0], port, trust_remote_code=True, length=length, **options)

    return check_code


def uses_with(status, report):
    return [use.name for use in report.uses if use.status == status]


@pytest.mark.parametrize(
    "code",
    [
        FORWARD.format("pass"),
        FORWARD.format("kwargs['use_cache'] = True"),
        "class Port(Stock):\n def forward(self, **kwargs): return super().forward(**kwargs)",
        FORWARD.replace("return ", "output = ").format("pass")
        + "        input_ids.zero_()\n        return output",
    ],
    ids=["plain", "always caches", "only keywords", "changes its input"],
)
def test_right_ports_pass(code, check):
    report = check(code)
    assert report.passed and not report.unchecked, report.verdict
    assert {"left padding", "its cache", LONG} <= set(uses_with("passed", report))


@pytest.mark.parametrize(
    ("fault", "first_use"),
    [
        ("input_ids = input_ids.flip(0)", "a batch of different rows"),
        ("attention_mask = None", "left padding"),
        (
            "if attention_mask is not None: attention_mask = attention_mask.sort()[0]",
            "right padding",
        ),
        ("kwargs.pop('cache', None), kwargs.pop('past_key_values', None)", "its cache"),
        ("position_ids = torch.arange(input_ids.shape[1])[None]", "its cache"),
        (
            "if position_ids is None: position_ids = torch.arange(input_ids.shape[1])[None] % 150",
            LONG,
        ),
        ("assert input_ids.shape[1] < 150", LONG),
        ("if len(input_ids) > 1: sys.exit()", "a batch of different rows"),
    ],
)
def test_faults_in_use_fail(fault, first_use, check):
    report = check(FORWARD.format(fault))
    assert report.checks["function"] == "passed"
    assert (report.first_failure.check, report.first_failure.name) == ("use", first_use)


@pytest.mark.parametrize(
    ("crash", "first_use"),
    [
        ("input_ids.view(1, input_ids.shape[1])", "a batch of different rows"),
        ("if attention_mask is not None: attention_mask.float() << 1", "right padding"),
        ("if kwargs.get('use_cache'): dict(1, size=2)", "its cache"),
    ],
)
def test_accidental_crash_fails_and_names_its_line(crash, first_use, check):
    failure = check(FORWARD.format(crash)).first_failure
    assert failure.name == first_use and "modeling_port.py, line 12" in failure.message


def test_port_without_padding_is_not_pushed(check, port):
    plain = "class Port(Stock):\n def forward(self, ids): return super().forward(ids).logits"
    report = check(plain, length=None)
    assert report.passed and uses_with("passed", report) == ["a batch of different rows", LONG]
    assert len(uses_with("not supported", report)) == 5
    assert "attention_mask" in refused("push", port, "lab/port", "--dry-run")["cause"]


def test_card_says_what_a_port_supports(check, port, hub):
    plain = """
class Port(Stock):
    def forward(self, ids, attention_mask=None):
        if attention_mask is not None and not attention_mask[:, 0].all():
            raise NotImplementedError("Pad on the right.")
        return super().forward(ids, attention_mask, return_dict=False)
"""
    report = check(plain, length=None)
    assert uses_with("passed", report) == ["a batch of different rows", "right padding", LONG]
    assert len(uses_with("not supported", report)) == 4
    cli("push", port, "lab/port")
    card = hub.files("lab/port")["README.md"].decode()
    assert "| left padding | not supported |" in card and "model.generate" not in card

    check(FORWARD.format("pass"), length=None)
    cli("push", port, "lab/port")
    card = hub.files("lab/port")["README.md"].decode()
    assert "| left padding | the logits agree" in card and "model.generate" in card


def test_port_without_a_cache_generates_as_it_is_configured(check, port):
    code = FORWARD.format("kwargs = {'use_cache': False}")
    assert check(code).first_failure.name == "generate"
    with editing(port / "generation_config.json") as settings:
        settings["use_cache"] = False
    report = check(code)
    assert report.passed and uses_with("not supported", report) == ["its cache"]


@pytest.mark.parametrize(
    "code",
    [
        "sys.exit()",
        "class Port(Stock):\n def __init__(self, config): sys.exit(0)",
        FORWARD.format("sys.exit()"),
    ],
)
def test_exit_is_a_failure(code, check):
    assert "sys.exit" in check(code).first_failure.message


def test_config_is_checked(check, port):
    original = read_json(port / "config.json")
    code = """
class Port(Stock):
    def __init__(self, config):
        config.rms_norm_eps, config.num_hidden_layers = {rms_norm_eps}, {num_hidden_layers}
        super().__init__(config)
""".format(**original)
    with editing(port / "config.json") as config:
        config.update(rms_norm_eps=0.5, architectures=["Port"])
    assert {finding.check for finding in check(code).findings} == {"config"}
    with editing(port / "config.json") as config:
        config["rms_norm_eps"] = original["rms_norm_eps"]
    assert check(code).passed

    # With a type of its own, the port's code always runs, and decides what a key means.
    code += "    config_class = Config\n"
    with editing(port / "config.json") as config:
        config.update(model_type="mine", rms_norm_eps=0.5)
        config["auto_map"]["AutoConfig"] = "modeling_port.Config"
    report = check(code)
    assert report.passed, report.verdict
    with editing(port / "config.json") as config:
        config["num_hidden_layers"] += 1
    assert [finding.check for finding in check(code).findings] == ["config"]


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("Path('{port}/table.txt').read_text()", "table.txt"),
        ("Path('{outside}/table.txt').read_text()", "table.txt"),
        ("import safetensors.torch as st; st.load_file('{outside}/table.st')", "table.st"),
        ("import port_helper", "port_helper"),
    ],
)
def test_files_that_users_would_lack_stop_the_push(statement, name, check, port, monkeypatch):
    outside = port.parent
    for folder in (port, outside):
        (folder / "table.txt").write_text("1")
    save_file({"table": torch.ones(1)}, outside / "table.st")
    (outside / "port_helper.py").write_text("")
    monkeypatch.syspath_prepend(outside)
    code = statement.format(port=port, outside=outside) + "\nclass Port(Stock): pass"
    # In the second run, Python has already imported the code.
    for length in (24, None):
        report = check(code, length=length)
        assert report.passed and name in report.unchecked[0]
    sys.modules.pop("port_helper", None)
    assert name in refused("push", port, "lab/port", "--dry-run")["cause"]


def test_class_that_did_not_run_is_not_listed_as_checked(check, port):
    (port / "heads.py").write_text("class Classifier: pass")
    with editing(port / "config.json") as config:
        config["auto_map"] = {"AutoModelForSequenceClassification": "heads.Classifier"}
    report = check("class Port(Stock): pass")
    assert report.code["files"] == ["modeling_port.py"]
    assert report.code["not_run"] == ["heads.Classifier"]
    assert "heads.py" in read_json(port / "parity_receipt.json")["files"]


def test_model_object_with_experts_passes_every_use(tmp_path, out):
    convert(step := a.save(a.PLAIN["olmoe"], tmp_path / "run"), out, max_sequence_length=CONTEXT)
    model = AutoModelForCausalLM.from_pretrained(out)
    report = parity(step, model, length=24)
    assert len(uses_with("passed", report)) == 7, report.verdict


def test_narrow_fault_is_not_taken_for_noise(check):
    code = FORWARD.replace("return ", "output = ").format("pass")
    code += "        output.logits *= 1.005 if len(input_ids) > 1 else 1\n        return output"
    report = check(code)
    assert report.first_failure.name == "a batch of different rows"
