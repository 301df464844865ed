"""The command line as people type it, and as scripts read it."""

import json
import re
import subprocess

import pytest
from typer.testing import CliRunner

from olmo_hybrid.cli.main import app
from olmo_hybrid.convert import convert, import_model
from tests.support import CLI, cli, editing, fixture, read_json

COMMANDS = [command.name for command in app.registered_commands]


def as_json(*words, status=0):
    result = CliRunner().invoke(app, [*map(str, words), "--json", "-"], catch_exceptions=False)
    document = json.loads(result.stdout)
    assert result.exit_code == status and document["version"] == 1, result.output
    return document


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_no_types(command):
    said = cli(command, "--help")
    assert f"Examples:\n  olmo-hybrid {command} " in said and not re.search(
        r"<\w|\{[\[A-Z]|None", said
    )
    examples = said.partition("Examples:")[2]
    assert all(f"  {option}" in said for option in re.findall(r"--[\w-]+", examples))


def test_every_command_gives_json_alone(hybrid, export, tmp_path, hub):
    results = {
        "convert": as_json("convert", hybrid, tmp_path / "a", "--parity")["report"]["passed"],
        "parity": as_json("parity", hybrid, export)["passed"],
        "inspect": as_json("inspect", hybrid)["verdict"] == "converts",
        "diff": as_json("diff", hybrid, hybrid)["same"],
        "average": as_json("average", hybrid, hybrid, tmp_path / "b")["ingredients"],
        "push": as_json("push", export, "lab/model")["commit"],
        "series": as_json("series", hybrid.parent, tmp_path / "c")["steps"],
        "verify": as_json("verify", export)["passed"],
        "import": as_json("import", export, tmp_path / "d")["parameters"],
        "record": as_json("record", hybrid, tmp_path / "e")["trace"],
        "demo": as_json("demo")["passed"],
    }
    assert [name for name in COMMANDS if not results[name]] == []


@pytest.mark.parametrize("command", [*COMMANDS, "absent"])
def test_words_that_cannot_be_parsed_are_refused_in_json(command):
    assert as_json(command, "--absent", status=2)["error"]


def test_refusal_replaces_an_earlier_report_but_no_file_of_a_model(hybrid, export, tmp_path):
    cli("parity", hybrid, export, "--json", report := tmp_path / "report.json")
    cli("parity", hybrid, tmp_path / "absent", "--json", report, status=2)
    assert read_json(report)["passed"] is False and "absent" in read_json(report)["error"]
    cli("inspect", "absent", "--json", export / "config.json", status=2)
    cli("inspect", f"--json={export / 'config.json'}", status=2)
    cli("verify", export)
    (steps := tmp_path / "steps.csv").write_text("step1")
    cli("series", "--json", steps, tmp_path / "out", status=2)
    assert steps.read_text() == "step1"


def test_short_dtypes_and_layerwise_in_a_real_process(hybrid, out):
    words = ["convert", hybrid, out, "--dtype", "fp16", "--layerwise", "--json", "-"]
    done = subprocess.run([*CLI, *words], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["dtype"] == read_json(out / "config.json")["dtype"] == "float16"
    assert "blocks.2.feed_forward" in done.stderr and "overflow" in done.stderr


def test_messages_wrap_and_findings_have_both_names(export, out):
    with editing(export / "model.safetensors") as tensors:
        tensors["model.layers.2.mlp.up_proj.weight"] *= 2
    said = cli("parity", fixture("hybrid-fla"), export, status=1, columns="50")
    assert "model.layers.2.mlp.up_proj.weight" in said and "blocks.2.feed_forward.w3.weight" in said
    said += cli("convert", fixture("hybrid-postnorm"), out, status=2, columns="50")
    assert max(map(len, said.splitlines())) <= 50


def test_import_counts_a_tied_matrix_once(tmp_path, out):
    from tests import architectures as a

    exported = convert(a.save(a.PLAIN["llama"], tmp_path / "run"), out)
    assert import_model(out, tmp_path / "back").parameters == exported.parameters


def test_reader_that_leaves_changes_no_result(hybrid, tmp_path):
    words = ["inspect", hybrid, "--json", tmp_path / "found.json"]
    with subprocess.Popen([*CLI, *words], stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0 and read_json(tmp_path / "found.json")["verdict"] == "converts"
