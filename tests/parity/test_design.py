"""The seams at which new parts, transforms and sides plug in."""

import ast
import inspect
import random
import re
import sys
import tomllib
from dataclasses import dataclass, replace
from importlib.metadata import packages_distributions

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from olmo_hybrid.checkpoint.formats.safetensors_files import SafetensorsWriter, read_model_files
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.checkpoint.native.step import open_checkpoint
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.convert import convert, import_model
from olmo_hybrid.convert.architecture.reader import read_native
from olmo_hybrid.convert.families import FAMILIES
from olmo_hybrid.convert.weights.mapping import TensorSlice, WeightMapping
from olmo_hybrid.convert.weights.stream import stream
from olmo_hybrid.convert.weights.transforms import Chain, Permute, Shift, Transform, Transpose
from olmo_hybrid.hub import push, series
from olmo_hybrid.parity import ParityOptions, parity, record
from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.checks.routing import breaking_ties
from olmo_hybrid.parity.checks.settings import check_settings
from olmo_hybrid.parity.comparison import Comparison
from olmo_hybrid.parity.findings import Ran
from olmo_hybrid.parity.runners.base import Routing
from olmo_hybrid.parity.runners.olmo_core import OlmoCoreRunner
from olmo_hybrid.parity.runners.trace import Trace
from olmo_hybrid_ref import Reference
from tests import architectures as a
from tests.support import FIXTURES, ROOT, fixture


@pytest.mark.parametrize("name", a.PLAIN)
def test_just_one_stock_family_has_no_objection(name):
    arch, _ = read_native(current_model_config(a.PLAIN[name].as_config_dict()))
    willing = [f.model_type for f in FAMILIES if not (f.bundle or f.mismatches(arch))]
    family = next(f for f in FAMILIES if f.model_type == name.split("/")[0])
    assert willing == ([] if family.bundle else [family.model_type])


@dataclass(frozen=True)
class Negate(Transform):
    def apply(self, rows):
        return -rows

    def inverse(self):
        return self


@pytest.mark.parametrize("seed", range(20))
def test_any_chain_of_transforms_streams_as_it_applies(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(Folder, "piece_bytes", 300)
    steps = [Permute((2, 0, 1)), Permute((1, 0)), Shift(-1), Transpose(), Negate()]
    chain = Chain(tuple(random.Random(seed).choices(steps, k=3)))
    values = np.arange(36 * 12, dtype=np.float32).reshape(36, 12)
    save_file({"x": values}, tmp_path / "model.safetensors")
    wanted = chain.apply(values)
    mapping = WeightMapping(
        TensorSlice.whole("x", 36, 12), TensorSlice.whole("y", *wanted.shape), chain, None
    )
    (tmp_path / "out").mkdir()
    sink = SafetensorsWriter({"y": wanted.shape}, {"y": values.dtype}, 1 << 30)
    sink.create(tmp_path / "out")
    stream([mapping], read_model_files(LocalFolder(tmp_path)), sink, None)
    assert np.array_equal(load_file(tmp_path / "out" / "model.safetensors")["y"], wanted)
    assert np.array_equal(chain.inverse().apply(wanted), values)


@pytest.mark.parametrize(("start", "rows"), [(0, 511), (1, 511), (1, 512)])
def test_plan_with_a_gap_or_an_overrun_cannot_be_made(start, rows, hybrid, out):
    plan = convert(hybrid, out, dry_run=True)
    first, *rest = plan.mappings
    moved = replace(first, source=first.source.part(0, rows), target=first.target.part(start, rows))
    with pytest.raises(AssertionError, match="gaps"):
        replace(plan, mappings=[moved, *rest])


@pytest.mark.parametrize("kinds", ["native native", "native trace", "trace native"])
@pytest.mark.parametrize(("other", "agrees"), [("hybrid-fla", True), ("hybrid-postnorm", False)])
@torch.no_grad()
def test_any_two_sides_can_be_compared(kinds, other, agrees):
    ids = Trace(FIXTURES / "hybrid-fla" / "activations.safetensors", "float32", "cpu").input_ids

    def side(kind, name):
        if kind == "trace":
            return Trace(FIXTURES / name / "activations.safetensors", "float32", "cpu")
        return OlmoCoreRunner(Reference(open_checkpoint(fixture(name))), ids)

    sides = map(side, kinds.split(), ("hybrid-fla", other))
    comparison = Comparison(*sides, ids, Tolerances(ParityOptions()))
    verdicts = [point.passed for point in comparison.embeddings()]
    verdicts += [pair.agrees for pair in comparison.layers()]
    verdicts += [comparison.final_norm()[0].passed, comparison.logits({}, isolate=False)[0].passed]
    assert verdicts == [agrees] * 7


def test_checks_run_alone():
    ran, finding = check_settings(
        3, {"window": 8, "norm_eps": 1e-6}, {"window": None, "norm_eps": 1e-6}
    )
    assert (ran, finding.layer) == (Ran("settings"), 3) and "window is off" in finding.message

    even, clear = torch.tensor([[0.5, 0.5]]), torch.tensor([[0.1, 0.9]])
    first, second = torch.tensor([[0]]), torch.tensor([[1]])
    assert breaking_ties(Routing(second, even))(even, first).item() == 1
    assert breaking_ties(Routing(second, clear))(even, first).item() == 0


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
    for name in imported - sys.stdlib_module_names - {"olmo_hybrid", "olmo_hybrid_ref"}:
        assert declared & set(map(normal, owners[name])), name
