"""The README and the manual are true: examples run, links resolve and error codes exist."""

import ast
import doctest
import os
import re
import runpy
import shlex
import shutil
import subprocess

import pytest

from olmo_hybrid.convert import convert
from olmo_hybrid.hub import push
from tests.support import ROOT, cli, editing_weights, fixture

ALL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in ALL_PAGES if "```sh" in page.read_text()]
MLX = os.environ.get("OLMO_HYBRID_MLX_PYTHON")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands(page, step, verified, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("olmo_hybrid.hub.run.watch.POLL_SECONDS", 0.05)
    with editing_weights(shutil.copytree(step, step.with_name("step2000"))) as state:
        state["lm_head.norm.weight"] += 0.125
    step.rename("run/step1000")
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    shutil.copy(ROOT / "LICENSE", tmp_path)
    push(verified, "HuggingFaceTB/SmolLM2-135M-Instruct")
    script = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace(
        "\\\n", ""
    )
    if "convert run/step1000 export" not in script:
        shutil.copytree(verified, "export")
    for line in script.splitlines():
        line = re.sub(r"--idle-timeout \d+", "--idle-timeout 0.1", line).replace(
            "mlx-env", str(MLX)
        )
        words = shlex.split(line, comments=True)
        # CI runs the installs themselves.
        if (
            not words
            or words[0] == "make"
            or "pip install" in line
            or ("--runtime" in words and not MLX)
        ):
            continue
        if words[0] == "olmo-hybrid":
            cli(*words[1:], status=int("exits 1" in line))
        elif words[0] == "python" and words[1].endswith(".py"):
            # A new process would spend most of its time importing torch.
            monkeypatch.syspath_prepend(os.path.dirname(words[1]))
            monkeypatch.setattr("sys.argv", words[1:])
            runpy.run_path(words[1], run_name="__main__")
        else:
            subprocess.run(line, shell=True, check=True)
    if page.name == "porting.md":
        files = hub.files("my-org/decay-model")
        assert b"F.gelu" not in files["modeling_decay.py"]
        assert b"DecayForCausalLM" in files["README.md"] and "parity_receipt.json" in files


@pytest.mark.parametrize("page", [*ALL_PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^):#]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_python_examples(step, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step.rename("run/step1000")
    page = (ROOT / "docs" / "python.md").read_text()
    session = "".join(re.findall(r"```pycon\n(.*?)```", page, re.DOTALL))
    examples = doctest.DocTestParser().get_doctest(session, {}, "python.md", None, 0)
    results = doctest.DocTestRunner().run(examples)
    assert results.attempted > 0
    assert results.failed == 0
    assert "model.safetensors" in hub.files("my-org/my-model", "main")


@pytest.mark.parametrize("name", ["hybrid-fla", "kda-moe"])
def test_examples_of_using_an_export(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    convert(fixture(name), "export")
    page = (ROOT / "docs" / "using.md").read_text()
    if name == "hybrid-fla":
        # A stock hybrid has no experts, and must not be given packed documents.
        page = page[: page.index("### Packing")]
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert capsys.readouterr().out.startswith("Language models are")
    assert len(names["answer"]) > 0
    assert 0 < names["trainer"].state.log_history[-1]["train_loss"] < 20
    assert (tmp_path / "tuned" / "model.safetensors").is_file()
    assert names["lora_model"].get_nb_trainable_parameters()[0] > 0
    if name == "kda-moe":
        assert names["output"].aux_loss > 0


def strings_in_source():
    strings = set()
    for package in ("checkpoint", "convert", "parity", "hub", "cli", "olmo_hybrid_ref"):
        for file in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Constant):
                    strings.add(node.value)
    return strings


def test_listed_error_codes_exist():
    page = (ROOT / "docs" / "formats.md").read_text()
    table = page.split("| Code |")[1].split("\n\n")[0]
    listed = set()
    for row in table.splitlines()[2:]:
        listed.update(re.findall(r"`(\w+)`", row.split("|")[1]))
    assert "output_exists" in listed
    assert listed - strings_in_source() == set()
