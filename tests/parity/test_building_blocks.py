"""Runners and checks work by themselves, outside a parity run."""

import pytest
import torch

from olmo_hybrid.checkpoint.native.step import open_checkpoint
from olmo_hybrid.parity import ParityOptions
from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.checks.routing import breaking_ties
from olmo_hybrid.parity.checks.settings import check_settings
from olmo_hybrid.parity.comparison import Comparison
from olmo_hybrid.parity.runners.base import Routing
from olmo_hybrid.parity.runners.olmo_core import OlmoCoreRunner
from olmo_hybrid.parity.runners.trace import Trace
from olmo_hybrid_ref import Reference
from tests.support import FIXTURES, fixture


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
    result = check_settings(3, {"window": 8, "norm_eps": 1e-6}, {"window": None, "norm_eps": 1e-6})
    (finding,) = result.findings
    assert result.ran and result.check == "settings"
    assert finding.layer == 3 and "window is off" in finding.message

    even, clear = torch.tensor([[0.5, 0.5]]), torch.tensor([[0.1, 0.9]])
    first, second = torch.tensor([[0]]), torch.tensor([[1]])
    assert breaking_ties(Routing(second, even))(even, first).item() == 1
    assert breaking_ties(Routing(second, clear))(even, first).item() == 0
