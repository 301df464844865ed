"""What holds for the package as a whole: typed options and declared dependencies."""

import ast
import inspect
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from olmo_hybrid.convert import convert, import_model
from olmo_hybrid.hub import push, series
from olmo_hybrid.parity import parity, record
from tests.support import ROOT


def test_every_option_is_a_typed_keyword(hybrid, out):
    for function in (convert, import_model, parity, record, push, series):
        for parameter in inspect.signature(function).parameters.values():
            assert (
                parameter.kind != parameter.VAR_KEYWORD and parameter.annotation != parameter.empty
            )
    with pytest.raises(TypeError, match="generation"):
        record(hybrid, out, generation=True)
    assert convert(hybrid, out, parity=True).report.passed
    assert convert(hybrid, out, overwrite=True).report is None


def test_every_imported_package_is_declared():
    def normal(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = config["project"]["optional-dependencies"]
    declared = set(map(normal, config["project"]["dependencies"] + extras["dask"] + extras["fla"]))
    folders = config["tool"]["setuptools"]["package-dir"].values()
    imported = {
        name.partition(".")[0]
        for folder in folders
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        for name in (
            [alias.name for alias in node.names]
            if isinstance(node, ast.Import)
            else [node.module]
            if isinstance(node, ast.ImportFrom) and not node.level
            else []
        )
    }
    owners = packages_distributions() | {"fla": ["flash-linear-attention"], "triton": ["triton"]}
    # The runtimes' scripts run in environments of their own.
    imported -= {"mlx", "mlx_lm", "vllm"}
    # The manual's example imports its own files.
    imported -= {path.stem for path in (ROOT / "docs" / "example_port").glob("*.py")}
    for name in imported - sys.stdlib_module_names - {"olmo_hybrid", "olmo_hybrid_ref"}:
        assert declared & set(map(normal, owners[name])), name
