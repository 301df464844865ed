"""`series --watch`, and the stages of a series side by side."""

import hashlib
import shutil
import signal
import subprocess
import threading
import time

import pytest
from huggingface_hub import lfs

from olmo_hybrid.hub import series, stages, verify
from olmo_hybrid.hub.run.selection import find_steps
from tests.servers.files import FileServer
from tests.support import CLI, cli, contents, editing_weights, read_json, refused
from tests.training import train

REPO = "lab/run"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("olmo_hybrid.hub.run.watch.POLL_SECONDS", 0.05)


def statuses(result):
    return {step.name: step.status for step in result.steps}


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.05)


def test_beside_the_real_trainer_through_a_kill_and_ctrl_c(hybrid, tmp_path, out, hub):
    def is_pushed(name):
        commit = REPO in hub.repos and hub.repos[REPO].resolve(name)
        return commit and "config.json" in commit.files

    def watching():
        saves = tmp_path / "saves"
        words = ("--push", REPO, "--tokenizer", hybrid.parent / "tokenizer")
        return subprocess.Popen(
            [*CLI, "series", saves, out, "--watch", "--main", *words],
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )

    with watching() as first:
        try:
            train(hybrid, tmp_path, steps=3)
            wait_until(lambda: is_pushed("step1"), first)
        finally:
            first.kill()
    (out / "series.json").unlink(missing_ok=True)
    with watching() as second:
        try:
            wait_until((out / "series.json").exists, second)
            wait_until(lambda: read_json(out / "series.json")["steps"][-1]["step"] == 3, second)
        finally:
            second.send_signal(signal.SIGINT)
    assert second.returncode == 0 and read_json(out / "series.json")["passed"]
    weights = {
        b: hub.files(REPO, b)["model.safetensors"] for b in ("step1", "step2", "step3", "main")
    }
    assert len(set(weights.values())) == 3 and weights["main"] == weights["step3"]
    assert all(verify(REPO, revision=branch).passed for branch in weights)


@pytest.mark.parametrize("last", ["config.json", "model_and_optim/.metadata", ".metadata.json"])
def test_only_finished_steps_are_taken(last, step, out, tmp_path):
    later = shutil.copytree(step, step.with_name("step400"))
    (later / "train").mkdir()
    for name in ("train/rank0.pt", ".metadata.json"):
        (later / name).touch()
    (later / last).rename(tmp_path / "aside")
    result = series(step.parent, out, watch=True, idle_timeout=0.2)
    assert statuses(result) == {"step300": "done"} and "step400 is not" in result.warnings[-1]

    def finish(done):
        if done.name == "step300":
            (tmp_path / "aside").rename(later / last)

    result = series(step.parent, out, watch=True, idle_timeout=0.2, on_step=finish)
    assert statuses(result) == {"step300": "skipped", "step400": "done"}


@pytest.mark.parametrize("during", ["Converting", "Comparing"])
def test_step_deleted_meanwhile(during, step, out):
    shutil.copytree(step, step.with_name("step400"))

    def delete(label, *_):
        if label == during:
            shutil.rmtree(step, ignore_errors=True)

    result = series(step.parent, out, watch=True, idle_timeout=0.2, progress=delete)
    assert statuses(result) == {"step300": "gone", "step400": "done"} and result.passed
    assert [path.name for path in out.glob("*step*")] == ["step400"]


def test_step_that_passed_is_pushed_though_its_source_is_gone(step, out, hub):
    series(step.parent, out)
    shutil.rmtree(step)
    assert "1 done" in cli(
        "series", step.parent, out, "--watch", "--idle-timeout", 0.1, "--push", REPO
    )
    assert verify(REPO, revision="step300").passed


def test_step_that_was_still_being_copied_is_tried_again(step, out):
    shard = next(step.glob("*/*.distcp"))
    whole = shard.read_bytes()
    shard.write_bytes(whole[:100])
    seen = []

    def go_on(result):
        seen.append(result.status)
        if result.status == "error":
            shard.write_bytes(whole)

    assert series(step.parent, out, watch=True, idle_timeout=0.2, on_step=go_on).passed
    assert seen == ["error", "done"]


def test_step_overwritten_in_place_is_taken_again(step, out, tmp_path):
    with editing_weights(shutil.copytree(step, tmp_path / "newer")) as state:
        state["lm_head.norm.weight"] += 0.125
    # Both saves then have the same file names, so that overwriting changes no folder.
    with editing_weights(step):
        pass
    seen = []

    def overwrite(result):
        seen.append(result.weights)
        if len(seen) == 1:
            for file in (tmp_path / "newer" / "model_and_optim").iterdir():
                (step / "model_and_optim" / file.name).write_bytes(file.read_bytes())

    assert series(step.parent, out, watch=True, idle_timeout=0.2, on_step=overwrite).passed
    assert len(set(seen)) == 2


@pytest.mark.parametrize("broken", [b"st", b"step20", b"st\n", b"\xc3"])
def test_half_written_list_is_waited_for(broken, step, out, monkeypatch, caplog):
    for name in ("step20", "step2000"):
        shutil.copytree(step, step.with_name(name))
    listing = step.parent / "list"
    listing.write_text("step300\n")
    edits = [b"step300\n" + broken] * 5 + [b"step300\nstep2000"]

    def edit_list(seconds):
        if not edits:
            raise KeyboardInterrupt
        listing.write_bytes(edits[0])
        if len(edits) > 1 or (out / "step2000").exists():
            edits.pop(0)

    monkeypatch.setattr("olmo_hybrid.hub.run.watch.pause", edit_list)
    assert statuses(series(listing, out, watch=True)) == {"step300": "done", "step2000": "done"}
    started, *problems = (message for message in caplog.messages if str(listing) in message)
    assert started.startswith("Watching") and len(problems) == 1


@pytest.mark.parametrize(
    ("text", "is_taken"),
    [
        ("Step,Path\n2000,step2000", True),
        ("Step,Path\n2000,step20", False),
        ("Step,Path\n2000,", False),
        ("Path,Step\nstep2000,20", False),
        ("Path,Stage\nstep2000", False),
        ("s3://bucket/step20", False),
        ("s3://bucket/step20/", True),
    ],
)
def test_last_line_without_a_break_is_taken_only_if_it_is_whole(text, is_taken, tmp_path):
    for name in ("step20", "step2000"):
        (tmp_path / name).mkdir()
    (tmp_path / "list").write_text(text)
    warnings = []
    steps = find_steps(tmp_path / "list", warn=warnings.append)
    assert (len(steps), len(warnings)) == ((1, 0) if is_taken else (0, 1))


def test_stray_folders_are_named_once_and_stay_off_main(step, out, hub, caplog):
    def add_strays(result):
        for name in ("step0300", "step300.bak", "step400.bak"):
            if not step.with_name(name).exists():
                shutil.copytree(step, step.with_name(name))

    options = {"push": REPO, "branch": "step{step}", "main": True, "on_step": add_strays}
    result = series(step.parent, out, watch=True, idle_timeout=0.2, **options)
    assert statuses(result) == {"step300": "done", "step400-bak": "done"}
    assert "| Training step | 300 |" in hub.files(REPO)["README.md"].decode()
    for words in ("step0300", "step300-bak"):
        assert sum(words in record.message for record in caplog.records) == 1


def test_bad_watch_is_refused(tmp_path, out):
    error = refused("series", tmp_path / "absent", out, "--watch", "--idle-timeout", 0.1)
    assert error["code"] == "not_found" and "absent" in error["cause"]
    for words in (
        ("--tokenizer", "/absent"),
        ("--push", REPO, "--branch", "same"),
        ("--idle-timeout", 0),
    ):
        cli("series", tmp_path, out, "--watch", *words, status=2)
    assert not out.exists()


def test_stages_overlap_and_each_export_is_hashed_once(step, out, hub, monkeypatch):
    for number in (400, 500):
        shutil.copytree(step, step.with_name(f"step{number}"))
    send = stages.Upload.send
    check = stages.check_converted
    sha_fileobj = lfs.sha_fileobj
    checked = threading.Event()
    hashed = []
    hashed_in_upload = []

    def hash_file(path, should_continue):
        hashed.append(path)
        return hashlib.sha256(path.read_bytes()).hexdigest()

    def hash_upload(file):
        hashed_in_upload.append(file.name)
        return sha_fileobj(file)

    def checking(checkpoint, *rest):
        if checkpoint.step_number == 500:
            checked.set()
        return check(checkpoint, *rest)

    def sending(self, repo, branch, **options):
        assert branch != "step400" or checked.wait(120)
        return send(self, repo, branch, **options)

    monkeypatch.setattr(stages, "check_converted", checking)
    monkeypatch.setattr(stages.Upload, "send", sending)
    monkeypatch.setattr(lfs, "sha_fileobj", hash_upload)
    monkeypatch.setattr("olmo_hybrid.parity.hashing.sha256", hash_file)
    assert set(statuses(series(step.parent, out, push=REPO)).values()) == {"done"}
    assert hashed and len(hashed) == len(set(hashed))
    # The upload has a hash of its own, which is compared with the receipt's.
    assert hashed_in_upload and len(hashed_in_upload) == len(set(hashed_in_upload))


def test_steps_end_in_order_with_three_exports_at_most_and_one_parity_thread(
    step, out, hub, monkeypatch
):
    numbers = [300, 400, 500, 600, 700]
    for number in numbers[1:]:
        shutil.copytree(step, step.with_name(f"step{number}"))
    check = stages.check_converted
    parity_threads = set()
    ended = []
    exports = {}

    def checking(*arguments):
        parity_threads.add(threading.current_thread())
        return check(*arguments)

    def on_step(result):
        ended.append(result.step)
        if result.step == 400:
            # While this step holds the last stage, the two before it fill up and then wait.
            while not (out / "step600").exists():
                time.sleep(0.01)
            time.sleep(1)
        exports[result.step] = sorted(path.name for path in out.glob("step*"))

    monkeypatch.setattr(stages, "check_converted", checking)
    assert series(step.parent, out, push=REPO, delete_after_push=True, on_step=on_step).passed
    assert ended == numbers and len(parity_threads) == 1
    assert exports[300] == [] and exports[400] == ["step500", "step600"]


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("command", ["convert", "series"])
def test_remote_source_is_fetched_once_where_the_disk_has_room(
    command, has_room, hybrid, out, monkeypatch
):
    monkeypatch.setattr("olmo_hybrid.checkpoint.storage.folders.Folder.piece_bytes", 30_000)
    if not has_room:
        monkeypatch.setattr("olmo_hybrid.checkpoint.native.saved.free_bytes", lambda path: 0)
    with FileServer(hybrid.parent) as server:
        if command == "convert":
            cli("convert", f"{server.url}/step300", out, "--parity")
        else:
            cli("series", server.url, out, "--steps", 300)
    assert (server.sent < 1.15 * sum(map(len, contents(hybrid.parent).values()))) == has_room
    assert [path.name for path in out.parent.iterdir()] == [out.name]
