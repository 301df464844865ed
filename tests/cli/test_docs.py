"""The `docs` command, and the messages that point to it."""

import ast
import re
import tomllib

import pytest

from olmo_hybrid.cli.docs_command import manual_pages
from tests.support import ROOT, cli, cli_json, refused

pytestmark = pytest.mark.quick

PAGES = sorted(path.stem for path in ROOT.glob("docs/*.md"))


def strings_in_the_package():
    """Yield every string literal, except docstrings, in the Python files of the wheel."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for folder in project["tool"]["setuptools"]["package-dir"].values():
        for path in (ROOT / folder).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            for node in nodes:
                is_string = isinstance(node, ast.Constant) and isinstance(node.value, str)
                if is_string and node not in docstrings:
                    yield node.value


def test_every_page_is_listed():
    listed = [line.split()[0] for line in cli("docs").splitlines()]
    assert "support" in PAGES and set(PAGES) <= set(listed)


@pytest.mark.parametrize("name", ["support", "support.md", "docs/support.md#families"])
def test_page_is_printed_unchanged(name):
    assert cli("docs", name, columns="40") == (ROOT / "docs" / "support.md").read_text()


def test_json_result_can_be_replaced(tmp_path):
    assert cli_json("docs", "support")["text"] == manual_pages()["support"]
    cli("docs", "--json", tmp_path / "result.json")
    cli("docs", "support", "--json", tmp_path / "result.json")


@pytest.mark.parametrize("name", ["absent", "../README", ""])
def test_unknown_page_is_refused_with_the_list(name):
    error = refused("docs", name)
    assert error["code"] == "not_found" and ", ".join(PAGES) in error["next_step"]


def test_messages_name_only_pages_that_exist():
    text = "\n".join(strings_in_the_package())
    named = set(re.findall(r"olmo-hybrid docs ([a-z][\w-]*)", text))
    assert "support" in named and named <= set(PAGES)
    # Someone who installed the wheel has no docs folder.
    assert re.findall(r"(?<![\w/])docs/\w+\.md", text) == []
