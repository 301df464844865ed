"""Nothing stale is exported, skipped or pushed, and nothing of the user's is lost or shown."""

import logging
import os
import shutil
import signal
import subprocess
import time

import pytest
from safetensors.torch import save_file

from olmo_hybrid.checkpoint import Refusal
from olmo_hybrid.checkpoint.storage.folders import Folder
from olmo_hybrid.checkpoint.storage.locations import redacted
from olmo_hybrid.checkpoint.storage.staging import AtomicOutputDir
from olmo_hybrid.convert import convert, import_model
from olmo_hybrid.hub import push, series
from olmo_hybrid.parity import parity
from olmo_hybrid_ref import load_model
from tests.servers.files import FileServer
from tests.support import (
    CLI,
    cli,
    contents,
    editing_weights,
    fixture,
    raises_refusal,
    read_json,
    refused,
)

REPO = "lab/run"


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


@pytest.mark.parametrize("delete", [False, True])
def test_series_sees_a_change_in_any_weight(delete, step, out, hub):
    state = {name: value.clone() for name, value in load_model(step).state_dict().items()}
    shutil.rmtree(step / "model_and_optim")
    file = step / "model.safetensors"
    save_file(state, file)

    def status():
        return series(step.parent, out, push=REPO, delete_after_push=delete).steps[0].status

    assert (status(), status()) == ("done", "skipped")
    first, times = hub.files(REPO, "step300"), file.stat()
    file.touch()
    assert status() == ("done" if delete else "skipped") and hub.files(REPO, "step300") == first
    state["embeddings.weight"][7, 7] += 1
    save_file(state, file)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert status() == "done"
    assert hub.files(REPO, "step300")["model.safetensors"] != first["model.safetensors"]


def test_series_knows_a_moved_run_but_leaves_another_runs_exports(step, out, tmp_path):
    series(step.parent, out)
    assert series(step.parent.rename(tmp_path / "moved"), out).steps[0].status == "skipped"
    before = contents(out)
    error = refused("series", fixture("moe-dropless").parent, out)
    assert error["code"] == "output_exists" and str(step) in error["cause"]
    assert contents(out) == before


@pytest.mark.parametrize(
    "words",
    [
        ("--tokenizer", "/absent"),
        ("--chat-template", "/absent"),
        ("--config", "/absent"),
        ("--eos-token", "<|absent|>"),
        ("--max-sequence-length", 0),
        ("--json", "/"),
    ],
)
def test_series_writes_nothing_for_refused_arguments(words, hybrid, out):
    assert cli("series", hybrid.parent, out, *words, status=2).count("\n") == 1
    assert not out.exists()


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ("repos/create", 401, "Invalid credentials in Authorization header"),
        ("/commit/", 403, "You don't have the rights to write here"),
        ("objects/batch", 413, "Private repository storage limit reached"),
    ],
)
def test_series_stops_at_a_denial_with_the_hubs_message(request_, status, words, step, out, hub):
    shutil.copytree(step, step.with_name("step400"))
    hub.fail(request_, *[(status, words)] * 9)
    assert words in cli("series", step.parent, out, "--push", REPO, status=2)
    assert [path.name for path in out.glob("step*")] == ["step300"]
    (result,) = read_json(out / "series.json")["steps"]
    assert result["code"] == ("invalid_token" if status == 401 else "access_denied")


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


def test_deleting_after_a_push_leaves_a_git_repo_whole(hybrid, out, hub):
    series(hybrid.parent, out)
    subprocess.run(["git", "init", "--quiet", out / "step300"], check=True)
    paths = set((out / "step300" / ".git").rglob("*"))
    series(hybrid.parent, out, push=REPO, delete_after_push=True)
    assert set((out / "step300" / ".git").rglob("*")) == paths
    assert not (out / "step300" / "model.safetensors").exists()


def test_old_adapter_is_set_aside_here_and_removed_from_a_branch(hybrid, export, hub):
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"mine"}
    for name, data in adapter.items():
        (export / name).write_bytes(data)
    assert "superseded-1" in cli("convert", hybrid, export, "--overwrite", "--parity")
    assert contents(export / "superseded-1") == adapter and not list(export.glob("adapter*"))
    assert "Would remove: nothing" in cli("push", export, REPO, "--dry-run", "--ask-hub")
    hub.put(REPO, adapter)
    printed = cli("push", export, REPO, "--dry-run", "--ask-hub")
    assert f"Would remove: {', '.join(adapter)}" in printed
    assert {method for method, _ in hub.requests} == {"GET"}
    push(export, REPO)
    assert not adapter.keys() & hub.files(REPO).keys()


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


def test_only_real_license_files_are_uploaded(export):
    real = ["LICENSE", "LICENCE.md", "license.txt", "LICENSE-APACHE-2.0", "NOTICE", "COPYING"]
    others = ["license_key.txt", "LICENSE.key", "licenses.json", "notice_to_team.md", "LICENSE.bak"]
    for name in real + others:
        (export / name).write_text("x")
    assert set(push(export, REPO, dry_run=True).files) & {*real, *others} == set(real)


def test_no_option_prints_its_secret(hybrid, export, out, tmp_path):
    (tmp_path / "bad").write_text("neither ids nor JSON nor a template")
    with FileServer(tmp_path, query="sig=hush") as server:
        url = f"{server.url.replace('//', '//me:hush@')}/bad?sig=hush"
        commands = [
            *(
                ("parity", hybrid, export, flag, url)
                for flag in ("--input-ids", "--json", "--length")
            ),
            *(
                ("convert", hybrid, out, flag, url)
                for flag in ("--config", "--tokenizer", "--chat-template", "--dtype")
            ),
            ("convert", hybrid, out, url),
            ("parity", "--trace", url, export),
            ("record", hybrid, url),
            ("import", url, out),
            ("push", url, REPO),
            ("push", export, url),
            ("series", hybrid.parent, out, "--steps", url),
        ]
        for words in commands:
            assert "hush" not in cli(*words, status=2), words


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("PUT https://h/a?Signature=x&b=y.", "PUT https://h/a."),
        ("no '/cwd/https:/me:pw@h/a?s=1' here", "no '/cwd/https:/h/a' here"),
        ("Use https://, s3:// or C:/a?b. Why?", "Use https://, s3:// or C:/a?b. Why?"),
    ],
)
def test_urls_within_text_are_redacted(text, shown):
    assert redacted(text) == shown


def test_retried_upload_logs_no_signature(export, hub, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    hub.fail("PUT /lfs", 503)
    with caplog.at_level(logging.INFO):
        push(export, REPO)
    assert "/lfs/" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize("stalled", ["metadata", "PUT /lfs", "resolve/.*safetensors"])
def test_sigterm_acts_while_a_server_stalls(stalled, hybrid, export, out, hub):
    hub.put("lab/stalls", contents(export))
    with FileServer(hybrid.parent) as files:
        server, words = {
            "metadata": (files, ["inspect", f"{files.url}/step300"]),
            "PUT /lfs": (hub, ["push", export, REPO]),
        }.get(stalled, (hub, ["import", "lab/stalls", out]))
        server.fail(stalled, "stall")
        process = subprocess.Popen([*CLI, *words])
        try:
            while server.faults:
                assert process.poll() is None
                time.sleep(0.01)
            process.send_signal(signal.SIGTERM)
            # The server never answers, so any exit at all shows that nothing waited for it.
            assert process.wait(timeout=50) == 2
        finally:
            process.kill()
