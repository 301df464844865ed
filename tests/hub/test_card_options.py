"""The card's options, what main gets, and `verify`."""

import re
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard

from olmo_hybrid.hub import push, series, verify
from olmo_hybrid.parity import parity
from tests.support import cli, editing_weights, read_json, refused

REPO = "lab/run"
LABELS = ("--license", "Apache-2.0", "--base-model", "lab/base", "--tag", "a: b", "--tag", "no,x")


def card(hub, branch="main"):
    return ModelCard(hub.files(REPO, branch)["README.md"].decode())


@pytest.fixture
def run(step):
    with editing_weights(shutil.copytree(step, step.with_name("step1000"))) as state:
        state["lm_head.norm.weight"] += 0.125
    return step.parent


def test_metadata_template_and_license_reach_every_branch(run, out, hub, tmp_path):
    series(run, out, push=REPO, delete_after_push=True)
    template = (
        "\ufeff---\r\nlanguage: [en]\r\n---\r\n# {{ name }} {{step}}\r\n{{section}}\r\n{{OLMo}}"
    )
    (tmp_path / "card.md").write_text(template, newline="")
    (tmp_path / "terms.txt").write_text("Terms")
    files = ("--card-template", tmp_path / "card.md", "--license-file", tmp_path / "terms.txt")
    cli("series", run, out, "--push", REPO, *LABELS, *files)
    for branch in ("main", "step300", "step1000"):
        found = card(hub, branch)
        assert (found.data.license, found.data.base_model) == ("apache-2.0", "lab/base")
        assert found.data.tags == ["olmo-core", "a: b", "no", "x"] and found.data.language == ["en"]
        assert (
            found.text.strip().endswith("end -->\r\n{{OLMo}}")
            and hub.files(REPO, branch)["LICENSE"] == b"Terms"
        )
    assert "# run 1000" in card(hub, "step1000").text
    hub.requests.clear()
    assert "2 skipped" in cli("series", run, out, "--push", REPO, *LABELS, *files)
    assert [path for _, path in hub.requests] == ["/api/validate-yaml"]


def test_metadata_joins_the_users_own_card_and_stays(export, hub):
    hub.put(REPO, {"README.md": b"---\ntags: mine\n---\n# Mine\n"})
    cli("push", export, REPO, *LABELS)
    assert card(hub).data.tags[:2] == ["mine", "a: b"] and card(hub).text.strip() == "# Mine"
    assert "Nothing changed" in cli("push", export, REPO) and card(hub).data.license


@pytest.mark.parametrize(
    "words", [("--license", "MIT\nx: y"), ("--base-model", "a/b/c"), ("--license-file", "/absent")]
)
def test_bad_metadata_is_refused_before_any_work(words, hybrid, export, out, hub):
    cli("push", export, REPO, *words, status=2)
    cli("series", hybrid.parent, out, "--push", REPO, *words, status=2)
    assert not hub.requests and not out.exists()


def test_main_lists_the_steps_with_or_without_a_model(run, out, hub):
    (run / "step2000" / "model_and_optim").mkdir(parents=True)
    series(run, out, push=REPO, steps=["last"])
    series(run, out, push=REPO, steps=[300])
    text = card(hub).text
    assert re.findall(r"- \[(\w+)\]", text) == ["step300", "step1000"]
    assert hub.files(REPO).keys() == {".gitattributes", "README.md"}
    assert 'revision="step300"' in text and "needs transformers 5.3 or later" in text

    options = {"push": REPO, "main": True, "delete_after_push": True}
    for last in (1000, 300, 1000):
        series(run, out, steps=[f"1-{last}"], overwrite=last == 300, **options)
        weights = [
            hub.files(REPO, branch)["model.safetensors"] for branch in ("main", f"step{last}")
        ]
        assert weights[0] == weights[1] and f"| Training step | {last} |" in card(hub).text
    assert re.findall(r"- \[(\w+)\]", card(hub).text) == ["step300", "step1000"]
    before = {branch: card(hub, branch).content for branch in ("main", "step300")}
    shutil.copytree(run / "step300", run / "step400")
    series(run, out, push=REPO, steps=[400])
    assert verify(REPO).passed and "| Training step | 1000 |" in card(hub).text
    new_line = f"- [step400](/{REPO}/tree/step400)\n"
    assert new_line in card(hub).content
    assert card(hub).content.replace(new_line, "") == before["main"]
    assert card(hub, "step300").content == before["step300"]


def test_verify_names_each_file_here_and_on_the_hub(export, hub, tmp_path):
    push(export, REPO, revision="good")
    push(export, REPO)
    (export / "notes.txt").write_text("")
    assert "PASS" in cli("verify", export) and "PASS" in cli("verify", REPO)
    changes = {"config.json": b"{}", "modeling_x.py": b"", "extra.safetensors": b""}
    for name, data in changes.items():
        (export / name).write_bytes(data)
    (export / "tokenizer.json").unlink()
    with open(export / "model.safetensors", "ab") as weights:
        weights.write(b" ")
    hub.put(REPO, changes)
    files = hub.repos[REPO].branches["main"].files
    files["model.safetensors"] = type(files["model.safetensors"])("0" * 64, 1)
    del files["tokenizer.json"]
    for model in (export, REPO):
        assert "Lost: tokenizer.json" in cli("verify", model, "--json", tmp_path / "v", status=1)
        found = read_json(tmp_path / "v")
        assert found["changed"] == ["config.json", "model.safetensors"]
        assert found["added"] == ["extra.safetensors", "modeling_x.py"]
    assert verify(REPO, revision="good").passed
    assert not any("resolve" in path and "safetensors" in path for _, path in hub.requests)


def test_verify_needs_the_receipt_of_a_full_run(hybrid, export, hub):
    code = "import sys; from olmo_hybrid.hub import verify; "
    code += "sys.exit(not verify(sys.argv[1]).passed or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, export]).returncode == 0
    parity(hybrid, export, atol=0.1)
    assert "looser" in cli("verify", export, status=1)
    push(export, REPO, verify=False)
    error = refused("verify", REPO)
    assert error["code"] == "unverified_export" and "parity_receipt.json" in error["cause"]
    for words in (["lab/absent"], [REPO, "--revision", "absent"], [hybrid], ["absent"]):
        assert cli("verify", *words, status=2).count("\n") == 1
