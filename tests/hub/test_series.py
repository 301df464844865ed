"""`series`: lists of steps, resuming, what may be replaced, and Dask."""

import multiprocessing
import os
import re
import shutil
import signal
import threading
import time

import pytest

from olmo_hybrid.convert import convert
from olmo_hybrid.hub import push, series, verify
from olmo_hybrid.hub.run.selection import find_steps, select_steps
from olmo_hybrid.hub.run.steps import MAX_STEPS
from tests.support import (
    cli,
    contents,
    editing,
    editing_weights,
    raises_refusal,
    read_json,
    refused,
)

REPO = "lab/run"


def train_on(step):
    with editing_weights(step) as state:
        state["lm_head.norm.weight"] += 0.125


@pytest.fixture
def run(step):
    for earlier, number in ((300, 1000), (1000, 2000)):
        train_on(shutil.copytree(step.with_name(f"step{earlier}"), step.with_name(f"step{number}")))
    (step.parent / "step3000-tmp").mkdir()
    return step.parent


def statuses(result):
    return {step.name: step.status for step in result.steps}


@pytest.mark.quick
def test_bad_step_stops_nothing_and_a_rerun_does_only_what_is_left(run, out):
    shard = next((run / "step1000").glob("*/*.distcp"))
    shard.rename(run / "aside")
    printed = cli("series", run, out, status=2)
    assert re.search(r"step1000 +error", printed) and shard.name in printed
    summary = read_json(out / "series.json")
    assert [(step["step"], step["status"]) for step in summary["steps"]] == [
        (300, "done"),
        (1000, "error"),
        (2000, "done"),
    ]
    assert [step["code"] for step in summary["steps"]] == [None, "not_found", None]
    (run / "aside").rename(shard)
    assert statuses(series(run, out)) == {
        "step300": "skipped",
        "step1000": "done",
        "step2000": "skipped",
    }


def test_changed_source_options_or_export_is_done_again(run, out):
    series(run, out)
    train_on(run / "step300")
    with editing(out / "step2000" / "config.json") as config:
        config["rms_norm_eps"] = 1.0
    assert statuses(series(run, out)) == {
        "step300": "done",
        "step1000": "skipped",
        "step2000": "error",
    }
    assert read_json(out / "step2000" / "config.json")["rms_norm_eps"] == 1.0
    assert statuses(series(run, out, steps=[2000], overwrite=True)) == {"step2000": "done"}
    assert statuses(series(run, out, steps=[1000], dtype="float32")) == {"step1000": "done"}


def test_identical_weights_warn_without_failing(run, out):
    shutil.copytree(run / "step300", run / "step400")
    assert "step300, step400 have identical weights" in cli(
        "series", run, out, "--steps", "1-400,2000"
    )
    assert sorted(path.name for path in out.glob("step*")) == ["step2000", "step300", "step400"]


def test_failed_parity_exits_1_and_is_not_pushed(run, out, hub, monkeypatch):
    monkeypatch.setattr(
        "olmo_hybrid.convert.weights.stream.checked_cast",
        lambda values, dtype, name: (2 * values).astype(dtype),
    )
    assert "First failure" in cli("series", run, out, "--steps", 300, "--push", REPO, status=1)
    assert not hub.requests


def test_export_that_series_did_not_make_needs_overwrite(run, out):
    convert(run / "step1000", out / "step300")
    error = refused("series", run, out, "--steps", 300)
    assert error["code"] == "output_exists" and "--overwrite" in error["next_step"]
    cli("series", run, out, "--steps", 300, "--overwrite")


def test_stages_push_to_branches_and_exports_are_deleted_once_verified(run, out, hub):
    rows = [
        "Stage,Step,Tokens Seen,Checkpoint Directory",
        "Pre-training,10,1B,step300",
        "2,10,2B,step1000",
    ]
    (run / "list.csv").write_text("\n".join(rows))
    words = (
        "series",
        run / "list.csv",
        out,
        "--push",
        REPO,
        "--branch",
        "v1-{name}",
        "--delete-after-push",
    )
    hub.fail("/commit/v1-stage2", "corrupt")
    cli(*words, status=2)
    assert [path.name for path in out.glob("*step*")] == ["stage2-step10"]
    cli(*words)
    assert not list(out.glob("*step*"))
    branches = [hub.files(REPO, f"v1-{stage}-step10") for stage in ("Pre-training", "stage2")]
    assert branches[0]["model.safetensors"] != branches[1]["model.safetensors"]
    assert "| Training step | 300 |" in branches[0]["README.md"].decode()
    hub.requests.clear()
    assert "2 skipped" in cli(*words) and not hub.requests


@pytest.mark.parametrize(
    "text",
    [
        "Stage,Step,Tokens Seen,Checkpoint Directory\nstage1,1000,4B,https://x/a/step1000/\nstage2,1000,8B,/b/step1000\n",
        "\ufeffSTAGE;step;Tokens seen;checkpoint "
        'directory\r\n;;;\r\nstage1;1.000;4,1;https://x/a/step1000/\r\n\r\n"stage2"; '
        "1000,0 ;8;/b/step1000\r\n",
        'Our runs,,\n\nCheckpoint_Directory, Stage ,Step\nhttps://x/a/step1000/,1,"1,000"\n/b/step1000,2,1E+03\n',
        "stage\tpath\rstage1\thttps://x/a/step1000/\rstage2\t/b/step1000\rstage2\t/b/step1000\r",
    ],
)
def test_lists_as_spreadsheets_save_them(text, tmp_path):
    (tmp_path / "list").write_text(text, newline="")
    found = [(step.name, os.fspath(step.source)) for step in find_steps(tmp_path / "list")]
    assert found == [
        ("stage1-step1000", "https://x/a/step1000/"),
        ("stage2-step1000", "/b/step1000"),
    ]


def test_plain_list(tmp_path):
    (tmp_path / "list").write_text(
        '# best first\n"/a, b/step20/model_and_optim"\n\n  s3://b/step3  \nrun/step4,\n'
    )
    found = [(step.number, os.fspath(step.source)) for step in find_steps(tmp_path / "list")]
    assert found == [
        (20, "/a, b/step20/model_and_optim"),
        (3, "s3://b/step3"),
        (4, str(tmp_path / "run/step4")),
    ]


@pytest.mark.parametrize(
    ("text", "options", "code", "detail"),
    [
        ("", {}, "wrong_step_count", "0 steps"),
        ("/a/step1\n/b/step1", {}, "duplicate_step", "/b/step1"),
        ("/a/step1\n/a/latest", {}, "invalid_step_list", "Line 2"),
        ("Step,Path\n1.5,/a", {}, "invalid_step_list", "'1.5'"),
        ("Step,Path\n#REF!,/a/step1\n2,/a/step2", {}, "invalid_step_list", "'#REF!'"),
        ("/a/step1\n#N/A", {}, "invalid_step_list", "Line 2"),
        ("Step,Path\n1,", {}, "invalid_step_list", "no checkpoint"),
        ("/a/step1", {"steps": [2]}, "step_not_found", "step 2"),
        ("/a/step1\n/a/step2", {"push": REPO, "branch": "same"}, "shared_branch", "same"),
        ("/a/step1", {"push": REPO, "branch": "{step.__class__}"}, "invalid_option", "--branch"),
        ("/a/step1", {"delete_after_push": True}, "missing_option", "--push"),
    ],
)
def test_bad_list_or_option_is_refused_before_any_work(text, options, code, detail, tmp_path, out):
    (tmp_path / "list").write_text(text)
    with raises_refusal(code) as raised:
        series(tmp_path / "list", out, **options)
    assert detail in raised.value.cause
    assert not out.exists()


def test_stage_cannot_lead_out_of_the_output_folder(tmp_path):
    (tmp_path / "list").write_text("Stage,Path\n../../üp here,/a/step1")
    assert find_steps(tmp_path / "list")[0].name == "up-here-step1"


def weights_on(hub, branch):
    return hub.files(REPO, branch)["model.safetensors"]


@pytest.mark.parametrize("lost", ["step300", "main", "a file"])
def test_export_is_pushed_again_before_it_is_deleted(lost, step, out, hub):
    options = {"push": REPO, "main": True}
    series(step.parent, out, **options)
    shutil.rmtree(step)
    branches = hub.repos[REPO].branches
    if lost == "step300":
        del branches["step300"]
    elif lost == "main":
        branches["main"] = branches["main"].history()[-1]
    else:
        hub.put(REPO, {"tokenizer.json": b"{}"}, "step300")
    series(step.parent, out, delete_after_push=True, watch=True, idle_timeout=0.1, **options)
    assert not (out / "step300").exists()
    assert verify(REPO, revision="step300").passed and verify(REPO).passed


@pytest.mark.parametrize(
    ("deleted", "has_source"), [("parity_receipt.json", True), ("config.json", False)]
)
def test_interrupted_deletion_is_finished(deleted, has_source, step, out, hub):
    series(step.parent, out, push=REPO)
    (out / "step300" / deleted).unlink()
    if not has_source:
        shutil.rmtree(step)
    result = series(
        step.parent, out, push=REPO, delete_after_push=True, watch=True, idle_timeout=0.1
    )
    assert statuses(result) == {"step300": "skipped"} and not (out / "step300").exists()


def test_branch_of_another_step_needs_overwrite(run, out, hub, tmp_path):
    listing = run / "list.csv"
    listing.write_text("Stage,Step,Path\n1,5,step300\n2,5,step1000\n")
    options = {"push": REPO, "branch": "step{step}", "delete_after_push": True}
    series(listing, out, stages=["1"], **options)
    first = weights_on(hub, "step5")
    for folder in (out, tmp_path / "other"):
        (result,) = series(listing, folder, stages=["2"], **options).steps
        assert result.code == "branch_has_other_model"
        assert "--overwrite" in result.message and weights_on(hub, "step5") == first
        assert (folder / "stage2-step5" / "model.safetensors").exists()
    series(listing, out, stages=["2"], overwrite=True, **options)
    assert weights_on(hub, "step5") != first
    series(listing, out, stages=["1"], overwrite=True, **options)
    assert weights_on(hub, "step5") == first


def test_branch_with_a_model_but_no_receipt_needs_overwrite(step, export, out, hub):
    push(export, REPO, revision="step300", verify=False)
    summary = refused("series", step.parent, out, "--push", REPO)
    assert summary["steps"][0]["code"] == "branch_has_other_model"


def test_same_step_replaces_its_own_branch(step, out, hub, tmp_path):
    series(step.parent, tmp_path / "other", push=REPO)
    seen = {weights_on(hub, "step300")}
    assert series(step.parent, out, push=REPO, dtype="float32").passed
    seen.add(weights_on(hub, "step300"))
    for repo in (None, REPO):
        train_on(step)
        assert series(step.parent, out, push=repo).passed
    assert len(seen | {weights_on(hub, "step300")}) == 3


def test_main_moves_only_forward_across_stages(run, hub, tmp_path):
    listing = run / "list.csv"
    listing.write_text("Stage,Path\npre,step1000\nmid,step300\n")

    def put_on_main(stage, folder, **options):
        return series(listing, tmp_path / folder, stages=[stage], push=REPO, main=True, **options)

    put_on_main("pre", "a")
    put_on_main("mid", "b")
    result = put_on_main("pre", "a")
    assert weights_on(hub, "main") == weights_on(hub, "mid-step300")
    assert result.passed and "main keeps mid-step300" in result.warnings[-1]
    put_on_main("pre", "a", overwrite=True)
    assert weights_on(hub, "main") == weights_on(hub, "pre-step1000")


def test_main_is_known_by_the_hub_alone(run, hub, tmp_path):
    def put_on_main(stage, name):
        (run / "list.csv").write_text(f"Stage,Path\n{stage},{name}\n")
        return series(run / "list.csv", tmp_path / name, push=REPO, main=True)

    put_on_main(1, "step1000")
    put_on_main(2, "step300")
    assert put_on_main(1, "step2000").passed
    assert weights_on(hub, "main") == weights_on(hub, "stage2-step300")


def test_unknown_model_on_main_needs_overwrite(step, out, hub):
    hub.put(REPO, {"config.json": b"{}", "model.safetensors": b"theirs"})
    (result,) = refused("series", step.parent, out, "--push", REPO, "--main")["steps"]
    assert result["code"] == "main_has_other_model" and "--overwrite" in result["message"]
    assert weights_on(hub, "main") == b"theirs" and verify(REPO, revision="step300").passed


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize(
    ("other", "last"),
    [
        ("step300.bak", "step300"),
        ("step300-before-restart", "step300"),
        ("step400_old2", "step300"),
        ("step400.1", "step300"),
        ("step400-Copy", "step300"),
        ("step400-merged", "step400-merged"),
    ],
)
def test_backup_is_never_the_last_step(other, last, as_list, step):
    shutil.copytree(step, step.with_name(other))
    run = step.parent
    if as_list:
        run = run / "list"
        run.write_text(f"step300\n{other}\n")
    (found,) = select_steps(run, find_steps(run), ["last"])
    assert os.fspath(found.source) == str(step.with_name(last))


def test_list_over_its_limit_is_refused_before_its_rows_are_read(tmp_path, out):
    (tmp_path / "list").write_text("no number\n" * (MAX_STEPS + 1))
    with raises_refusal("wrong_step_count") as raised:
        series(tmp_path / "list", out)
    assert "100,000" in raised.value.cause


def test_damaged_state_is_named_and_stops_no_other_step(run, out):
    series(run, out, steps=[300])
    with editing(out / ".series" / "step300.json") as state:
        state["commits"] = ["not", "a", "mapping"]
    damaged, other = series(run, out, steps=[300, 1000]).steps
    assert damaged.code == "damaged_record" and "step300.json" in damaged.message
    assert other.status == "done"


def test_rejected_license_is_refused_before_any_work(step, out, hub):
    words = ("series", step.parent, out, "--push", "run", "--license")
    error = refused(*words, "apache2")
    assert error["code"] == "card_rejected" and "license" in error["cause"]
    assert not out.exists() and not hub.repos
    cli(*words, "mit")
    assert list(hub.repos) == ["tester/run"]


def test_summary_never_replaces_an_input(step, out):
    out.mkdir()
    listing = out / "series.json"
    listing.write_text(f"{step}\n")
    error = refused("series", listing, out)
    assert error["code"] == "output_exists" and "series.json" in error["cause"]
    assert listing.read_text() == f"{step}\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_series_runs_in_a_forked_child(step, out, tmp_path):
    series(step.parent, tmp_path / "parent")
    child = multiprocessing.get_context("fork").Process(target=series, args=(step.parent, out))
    child.start()
    child.join(120)
    child.kill()
    assert read_json(out / "series.json")["passed"]


def test_cluster_finishes_when_a_worker_is_killed(run, out, hub):
    distributed = pytest.importorskip("distributed")
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        victim = next(iter(cluster.workers.values())).pid

        def kill_once_both_are_busy():
            while len(list(out.glob("step*"))) < 2:
                time.sleep(0.01)
            os.kill(victim, signal.SIGKILL)

        threading.Thread(target=kill_once_both_are_busy, daemon=True).start()
        cli("series", run, out, "--scheduler", cluster.scheduler_address, "--push", REPO)
        assert victim not in [worker.pid for worker in cluster.workers.values()]
    for name in ("step300", "step1000", "step2000"):
        assert (
            hub.files(REPO, name)["model.safetensors"] == contents(out / name)["model.safetensors"]
        )
