"""`--json`, `--html` and `record` never damage an input, a model or one of our records."""

import os
import subprocess

import pytest

from olmo_hybrid.checkpoint.storage.result_files import check_result_path
from olmo_hybrid.convert.hf.files import MODEL_PATTERNS
from olmo_hybrid.parity import parity, record
from tests.support import CLI, ROOT, cli, contents, raises_refusal, read_json

RELEASED = ROOT / "tests" / "released" / "0.1.0"


@pytest.mark.parametrize(
    "data",
    [
        b"step1\n",
        b"PK\x03\x04",
        b'{"version": 1, "notes": "mine"}',
        b"<!doctype html><title>Mine</title>",
        (RELEASED / "options/parity_receipt.json").read_bytes(),
        (RELEASED / "options/olmo_hybrid_manifest.json").read_bytes(),
        (RELEASED / "series/.series/step300.json").read_bytes(),
    ],
    ids=["list", "weights", "json", "page", "receipt", "manifest", "series record"],
)
def test_only_results_are_replaced(data, hybrid, verified, tmp_path):
    (file := tmp_path / "file").write_bytes(data)
    assert str(file) in cli("inspect", hybrid, "--json", file, status=2)
    cli("inspect", "absent", "--json", file, status=2)
    cli("inspect", "--json", file, status=2)
    for option in ("json", "html"):
        with raises_refusal("output_exists"):
            parity(hybrid, verified, **{option: file})
    assert file.read_bytes() == data


def test_each_result_replaces_the_one_before(hybrid, export, tmp_path, hub):
    (file := tmp_path / "result").touch()
    cli("parity", hybrid, export, "--html", file)
    commands = [
        ("parity", hybrid, export),
        ("convert", hybrid, tmp_path / "a"),
        ("diff", hybrid, hybrid),
        ("average", hybrid, hybrid, tmp_path / "b"),
        ("push", export, "lab/model"),
        ("series", hybrid.parent, tmp_path / "c"),
        ("verify", export),
        ("record", hybrid, tmp_path / "d", "--length", 4),
        ("inspect", hybrid),
    ]
    for command in commands:
        cli(*command, "--json", file)
    cli("inspect", "absent", "--json", file, status=2)
    assert "absent" in read_json(file)["error"]
    check_result_path(file)


@pytest.mark.parametrize("pattern", [*MODEL_PATTERNS, "model_and_optim/a", ".series/step1.json"])
def test_new_file_does_not_join_a_model(pattern, hybrid, out):
    file = out / pattern.replace("*", "1")
    assert str(file) in cli("convert", hybrid, out, "--json", file, status=2)
    with raises_refusal("reserved_name"):
        check_result_path(file)
    assert not out.exists()


def test_result_shares_no_path_with_another_argument(hybrid, verified, out, tmp_path):
    (steps := tmp_path / "steps.txt").touch()
    (link := tmp_path / "link").symlink_to(steps)
    assert str(steps) in cli("series", steps, out, "--json", link, status=2)
    with raises_refusal("output_is_input"):
        check_result_path(link, [steps])
    cli("series", steps, "--json", steps, status=2)
    cli("convert", hybrid, out, "--json", out, status=2)
    cli("parity", hybrid, verified, "--json", out, "--html", out, status=2)
    assert steps.read_bytes() == b"" and not out.exists()


def test_pipes_and_redirected_output(hybrid, tmp_path):
    reader, writer = os.pipe()
    cli("inspect", hybrid, "--json", f"/dev/fd/{writer}")
    os.close(writer)
    with open(reader) as pipe:
        assert '"verdict": "converts"' in pipe.read()
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("a") as output:
        words = ["inspect", hybrid, "--json", "/dev/stdout"]
        subprocess.run([*CLI, *words], stdout=output, check=True)
    assert log.read_text().startswith("earlier\n{")


def test_trace_does_not_join_a_model(step, export):
    before = contents(step), contents(export)
    with raises_refusal("reserved_name"):
        record(step, step / "model.safetensors", overwrite=True)
    with raises_refusal("unwritable_output"):
        record(step, export / "trace.safetensors", overwrite=True)
    assert (contents(step), contents(export)) == before
