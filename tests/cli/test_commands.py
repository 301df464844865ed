"""The commands' output, as people read it and as scripts read it."""

import json
import subprocess

import pytest

from olmo_hybrid.cli.main import COMMANDS
from tests.support import CLI, cli, cli_json, editing, fixture, read_json


@pytest.mark.quick
def test_every_command_prints_only_json(hybrid, export, tmp_path, hub):
    results = {
        "convert": cli_json("convert", hybrid, tmp_path / "a", "--parity")["report"]["passed"],
        "parity": cli_json("parity", hybrid, export)["passed"],
        "inspect": cli_json("inspect", hybrid)["verdict"] == "converts",
        "diff": cli_json("diff", hybrid, hybrid)["same"],
        "average": cli_json("average", hybrid, hybrid, tmp_path / "b")["ingredients"],
        "push": cli_json("push", export, "lab/model")["commit"],
        "series": cli_json("series", hybrid.parent, tmp_path / "c")["steps"],
        "verify": cli_json("verify", export)["passed"],
        "import": cli_json("import", export, tmp_path / "d")["parameters"],
        "record": cli_json("record", hybrid, tmp_path / "e")["trace"],
        "extract": cli_json("extract", hybrid, tmp_path / "f")["tensors"],
        "demo": cli_json("demo")["passed"],
        "docs": cli_json("docs")["pages"],
    }
    assert [name for name in COMMANDS if not results[name]] == []


def test_short_dtypes_and_layerwise_in_a_real_process(hybrid, out):
    words = ["convert", hybrid, out, "--dtype", "fp16", "--layerwise", "--json", "-"]
    done = subprocess.run([*CLI, *words], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["dtype"] == read_json(out / "config.json")["dtype"] == "float16"
    assert "blocks.2.feed_forward" in done.stderr and "overflow" in done.stderr


def test_messages_wrap_and_findings_have_both_names(export, out):
    with editing(export / "model.safetensors") as tensors:
        tensors["model.layers.2.mlp.up_proj.weight"] *= 2
    output = cli("parity", fixture("hybrid-fla"), export, status=1, columns="50")
    assert "model.layers.2.mlp.up_proj.weight" in output
    assert "blocks.2.feed_forward.w3.weight" in output
    output += cli("convert", fixture("hybrid-postnorm"), out, status=2, columns="50")
    assert max(len(line) for line in output.splitlines()) <= 50


def test_closed_pipe_does_not_change_the_result(hybrid, tmp_path):
    words = ["inspect", hybrid, "--json", tmp_path / "found.json"]
    with subprocess.Popen([*CLI, *words], stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert read_json(tmp_path / "found.json")["verdict"] == "converts"


def test_convert_and_import_both_count_a_tied_matrix_once(tmp_path, out):
    from tests import architectures

    step = architectures.save(architectures.PLAIN["llama"], tmp_path / "run")
    exported = cli_json("convert", step, out)
    assert cli_json("import", out, tmp_path / "back")["parameters"] == exported["parameters"]
