import os
import re
import shutil
import signal
import threading
import time

import pytest

from olmo_hybrid.checkpoint import Refusal
from olmo_hybrid.convert import convert
from olmo_hybrid.hub import series
from olmo_hybrid.hub.run.steps import find_steps
from tests.support import cli, contents, editing, editing_weights, read_json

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
    assert "--overwrite" in cli("series", run, out, "--steps", 300, status=2)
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
    ("text", "options", "words"),
    [
        ("", {}, "0 steps"),
        ("/a/step1\n/b/step1", {}, "both be step1"),
        ("/a/step1\n/a/latest", {}, "Line 2"),
        ("Step,Path\n1.5,/a", {}, "'1.5'"),
        ("Step,Path\n#REF!,/a/step1\n2,/a/step2", {}, "'#REF!'"),
        ("/a/step1\n#N/A", {}, "Line 2"),
        ("Step,Path\n1,", {}, "names no checkpoint"),
        ("/a/step1", {"steps": [2]}, "no step 2"),
        ("/a/step1\n/a/step2", {"push": REPO, "branch": "same"}, "share the branch"),
        ("/a/step1", {"push": REPO, "branch": "{step.__class__}"}, "unknown field"),
        ("/a/step1", {"delete_after_push": True}, "need --push"),
    ],
)
def test_bad_list_or_option_is_refused_before_any_work(text, options, words, tmp_path, out):
    (tmp_path / "list").write_text(text)
    with pytest.raises(Refusal, match=words):
        series(tmp_path / "list", out, **options)
    assert not out.exists()


def test_stage_cannot_lead_out_of_the_output_folder(tmp_path):
    (tmp_path / "list").write_text("Stage,Path\n../../üp here,/a/step1")
    assert find_steps(tmp_path / "list")[0].name == "up-here-step1"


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
