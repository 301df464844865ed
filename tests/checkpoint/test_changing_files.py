"""A source that changes while it is read, and an output folder that the user also uses."""

import os
import shutil
import subprocess

import pytest

from olmo_hybrid.checkpoint import Refusal
from olmo_hybrid.checkpoint.storage.folders import Folder
from olmo_hybrid.checkpoint.storage.staging import AtomicOutputDir
from olmo_hybrid.convert import convert, import_model
from olmo_hybrid.parity import parity
from tests.servers.files import FileServer
from tests.support import (
    contents,
    editing_weights,
    raises_refusal,
)


def once(action):
    """A progress function that acts at its first call."""
    pending = [action]
    return lambda *_: pending and pending.pop()()


def saved_again(step, tmp_path):
    later = shutil.copytree(step, tmp_path / "later")
    with editing_weights(later) as state:
        state["embeddings.weight"] *= 2
    with editing_weights(step):
        pass

    def save():
        for path in (later / "model_and_optim").iterdir():
            path.replace(step / "model_and_optim" / path.name)

    return once(save)


@pytest.mark.parametrize("location", ["local", "remote", "remote, without ETags"])
def test_source_saved_again_midway_is_refused(location, step, out, tmp_path, monkeypatch):
    monkeypatch.setattr(Folder, "piece_bytes", 20_000)
    with FileServer(step.parent) as server, pytest.raises(Refusal) as raised:
        server.gives_etags = location == "remote"
        source = step if location == "local" else f"{server.url}/step300"
        convert(source, out, progress=saved_again(step, tmp_path))
    # Without ETags, only a chunk's checksum may show the change.
    assert raised.value.code == "source_changed" or "CRC" in raised.value.cause
    assert not out.exists()


def test_parity_and_import_refuse_it_too(step, export, out, tmp_path):
    before = contents(export)
    with raises_refusal("source_changed"):
        parity(step, export, progress=saved_again(step, tmp_path))
    assert contents(export) == before
    with raises_refusal("source_changed"):
        import_model(export, out, progress=once((export / "model.safetensors").touch))


def test_output_folder_stays_the_users(hybrid, out):
    out.mkdir()
    out.chmod(0o2750)
    if os.geteuid() == 0:
        os.chown(out, -1, 54321)
    before, modes = out.stat(), []
    convert(
        hybrid,
        out,
        progress=once(lambda: modes.extend(p.stat().st_mode for p in out.parent.glob(".out*"))),
    )
    assert [mode & 0o077 for mode in modes] == [0]
    subprocess.run(["git", "init", "--quiet", out], check=True)
    (out / "link").symlink_to("absent")
    (out / "model.safetensors").chmod(0o600)
    paths = set(out.rglob("*"))
    convert(hybrid, out, overwrite=True, dtype="float32")
    after, weights = out.stat(), (out / "model.safetensors").stat()
    assert (after.st_ino, after.st_mode, after.st_gid) == (
        before.st_ino,
        before.st_mode,
        before.st_gid,
    )
    assert (weights.st_mode & 0o777, weights.st_gid) == (0o600, before.st_gid)
    assert set(out.rglob("*")) == paths


def test_exchange_that_a_kill_cut_short_is_finished(hybrid, export, monkeypatch):
    def killed(*_):
        raise SystemExit

    (export / "notes.txt").write_text("mine")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        moves = iter([shutil.move] * 2)
        patch.setattr(shutil, "move", lambda *args: next(moves, killed)(*args))
        convert(hybrid, export, overwrite=True, dtype="float32")
    assert not export.exists()
    with (
        raises_refusal("output_exists") as raised,
        AtomicOutputDir(export, "export", overwrite=False).staged([], 0, {}),
    ):
        pass
    assert "--overwrite" in str(raised.value)
    assert parity(hybrid, export).dtype == "float32" and (export / "notes.txt").exists()
