"""Every `sh` block of the README and the manual runs as it is printed."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from olmo_hybrid.hub import push
from tests.support import ROOT, cli, editing_weights

PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```sh" in p.read_text()
]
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
        else:
            subprocess.run(line, shell=True, check=True)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^):#]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
