"""An output folder is written atomically, and only our own earlier output is replaced."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from olmo_hybrid.checkpoint import Refusal
from olmo_hybrid.convert import convert
from tests.servers.files import FileServer
from tests.support import CLI, contents, editing, raises_refusal, refused


def test_existing_export_needs_overwrite(hybrid, export):
    before = contents(export)
    error = refused("convert", hybrid, export)
    assert error["code"] == "output_exists" and "--overwrite" in error["next_step"]
    assert contents(export) == before


def test_overwrite_drops_stale_files_and_keeps_the_users(hybrid, out):
    convert(hybrid, out, max_shard_size="200KB")
    (out / "notes").mkdir()
    (out / "notes" / "eval.txt").write_text("mine")
    (out / "parity_receipt.json").write_text("{}")
    convert(hybrid, out, overwrite=True, no_tokenizer=True)
    assert contents(out).keys() == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "olmo_hybrid_manifest.json",
        "notes/eval.txt",
    }


def test_overwrite_never_takes_the_source_or_a_foreign_folder(step, export, tmp_path):
    (export / "olmo_hybrid_manifest.json").unlink()
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to(step)
    before = contents(tmp_path)
    for target in (
        step,
        step.parent,
        step / "model_and_optim",
        export,
        tmp_path / "file",
        tmp_path / "link",
    ):
        with pytest.raises(Refusal):
            convert(step, target, overwrite=True)
    assert contents(tmp_path) == before


def test_export_that_holds_its_source_is_not_replaced(step, export):
    inner = shutil.copytree(step.parent, export / "run") / step.name
    with raises_refusal("output_is_input"):
        convert(inner, export, overwrite=True)


def test_empty_folder_and_missing_parents_are_fine(hybrid, out):
    out.mkdir()
    convert(hybrid, out)
    convert(hybrid, out.parent / "a" / "b")
    assert contents(out) == contents(out.parent / "a" / "b")


def test_replacement_is_flushed_before_the_earlier_export_moves(hybrid, export, monkeypatch):
    flushed = set()

    def note(descriptor):
        if (export / "parity_receipt.json").exists():
            flushed.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", note)
    convert(hybrid, export, overwrite=True)
    assert {path.stat().st_ino for path in export.iterdir()} <= flushed


def test_full_disk_leaves_the_earlier_export(hybrid, export, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(export.parent)
    monkeypatch.setattr(
        "olmo_hybrid.checkpoint.formats.safetensors_files.SafetensorsWriter.write", full
    )
    error = refused("convert", hybrid, export, "--overwrite")
    assert error["code"] == "unwritable_output" and "No space left" in error["cause"]
    assert contents(export.parent) == before


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interrupted_run_leaves_the_earlier_export(sent, hybrid, export):
    before = contents(export)
    with FileServer(hybrid.parent) as server:
        command = [
            *CLI,
            "convert",
            f"{server.url}/step300",
            export,
            "--overwrite",
            "--dtype",
            "float32",
        ]
        server.fail("distcp", *["stall"] * 64)
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        while not any("distcp" in path for _, path in server.requests):
            assert process.poll() is None
            time.sleep(0.01)
        with raises_refusal("output_locked"):
            convert(hybrid, export, overwrite=True)
        process.send_signal(sent)
        printed = process.communicate(timeout=30)[1]
    assert contents(export) == before
    if sent == signal.SIGKILL:
        assert len(os.listdir(export.parent)) == 2
        convert(hybrid, export, overwrite=True)
    else:
        assert (process.returncode, printed.count("\n")) == (2, 1) and "Interrupted" in printed
    assert os.listdir(export.parent) == ["export"]


def test_export_stranded_between_the_two_renames_comes_back(hybrid, export):
    before = contents(export)
    (work := export.with_name(".export.olmo-hybrid-partial")).mkdir()
    export.rename(work / "old")
    with raises_refusal("output_exists"):
        convert(hybrid, export)
    assert contents(export) == before and not work.exists()


@pytest.mark.parametrize(
    ("files", "code"),
    [("config.json", "damaged_record"), ([1], "damaged_record"), (["../a"], "unsafe_path")],
)
def test_damaged_manifest_deletes_nothing(files, code, hybrid, export):
    with editing(export / "olmo_hybrid_manifest.json") as manifest:
        manifest["files"] = files
    before = contents(export)
    with raises_refusal(code):
        convert(hybrid, export, overwrite=True)
    assert contents(export) == before


def test_converting_into_a_new_folder_does_not_import_pydantic(hybrid, out):
    program = (
        "import sys; from olmo_hybrid.convert import convert; convert(*sys.argv[1:]); "
        "sys.exit('pydantic' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, hybrid, out], check=True)
