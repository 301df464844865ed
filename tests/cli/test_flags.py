"""The flags that are generated from the options classes, their help, and what a command imports."""

import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import pytest
import typer
from typer.testing import CliRunner

from olmo_hybrid.checkpoint.options import option
from olmo_hybrid.cli.flags import flags_from
from olmo_hybrid.cli.main import COMMANDS
from tests.support import cli, fixture

pytestmark = pytest.mark.quick


@dataclass(frozen=True, kw_only=True)
class ExampleOptions:
    dry_run: bool = option(False, "A switch.")
    verify: bool = option(True, "A switch that is on.")
    length: int | None = option(None, "An integer.")
    atol: float = option(0.5, "A number.")
    size: str | int = option("5GB", "Text that the function parses.")
    tags: Sequence[str] = option((), "A list.", "--tag")
    dtypes: Sequence[str] = option(("a", "b"), "A list with a default.", "--dtype")
    progress: object = None


def parse(line):
    """Return the options that a command gets from this line, or None if the line is refused."""
    received = []

    @flags_from(ExampleOptions)
    def command(**options):
        received.append(ExampleOptions(**options))

    app = typer.Typer()
    app.command()(command)
    CliRunner().invoke(app, line, catch_exceptions=False)
    return received[0] if received else None


def test_defaults_come_from_the_dataclass():
    assert parse("") == ExampleOptions(dtypes=["a", "b"])


def test_each_type_of_field():
    line = "--dry-run --no-verify --length 3 --atol 1e-2 --size 7 --tag x --tag y --dtype c"
    assert parse(line) == ExampleOptions(
        dry_run=True, verify=False, length=3, atol=0.01, size="7", tags=["x", "y"], dtypes=["c"]
    )


@pytest.mark.parametrize("line", ["--length x", "--no-dry-run", "--tags x", "--progress x"])
def test_wrong_type_and_undeclared_flags_are_refused(line):
    assert parse(line) is None


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_its_options_show_no_python_types(command):
    options, _, examples = cli(command, "--help").partition("Options:")[2].partition("Examples:")
    assert examples.startswith(f"\n    olmo-hybrid {command} ")
    assert not re.search(r"<\w|\{[\[A-Z]|None", options)
    for flag in re.findall(r"--[\w-]+", examples):
        assert f"  {flag}" in options


def modules_imported_by(*words):
    program = (
        "import atexit, sys; from olmo_hybrid.cli.main import main\n"
        "atexit.register(lambda: print(*sys.modules))\n"
        "main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, *words], capture_output=True, text=True, check=True
    )
    return set(done.stdout.splitlines()[-1].split())


def test_help_imports_no_command():
    imported = modules_imported_by("--help")
    assert "typer" in imported
    assert not imported & {"numpy", "olmo_hybrid.convert", "olmo_hybrid.parity", "olmo_hybrid.hub"}


def test_convert_imports_neither_parity_nor_hub(out):
    imported = modules_imported_by("convert", fixture("hybrid-fla"), out)
    assert "olmo_hybrid.convert" in imported
    assert not imported & {"torch", "olmo_hybrid.parity", "olmo_hybrid.hub"}
