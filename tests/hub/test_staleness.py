"""Nothing stale is skipped or pushed, and nothing of the user's is lost or uploaded."""

import logging
import os
import shutil
import subprocess

import pytest
from safetensors.torch import save_file

from olmo_hybrid.hub import push, series
from olmo_hybrid_ref import load_model
from tests.support import (
    cli,
    contents,
    fixture,
    read_json,
    refused,
)

REPO = "lab/run"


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


def test_only_real_license_files_are_uploaded(export):
    real = ["LICENSE", "LICENCE.md", "license.txt", "LICENSE-APACHE-2.0", "NOTICE", "COPYING"]
    others = ["license_key.txt", "LICENSE.key", "licenses.json", "notice_to_team.md", "LICENSE.bak"]
    for name in real + others:
        (export / name).write_text("x")
    assert set(push(export, REPO, dry_run=True).files) & {*real, *others} == set(real)


def test_retried_upload_logs_no_signature(export, hub, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    hub.fail("PUT /lfs", 503)
    with caplog.at_level(logging.INFO):
        push(export, REPO)
    assert "/lfs/" in caplog.text and "secret" not in caplog.text
