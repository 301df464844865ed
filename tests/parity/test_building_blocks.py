"""Runners and checks work by themselves, outside a parity run."""

from dataclasses import replace

import pytest
import torch

from olmo_hybrid.checkpoint.native.step import open_checkpoint
from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.checks.settings import check_settings
from olmo_hybrid.parity.checks.weights import WeightsCheck
from olmo_hybrid.parity.compare import compare
from olmo_hybrid.parity.options import TOLERANCES
from olmo_hybrid.parity.results import OutputsResult
from olmo_hybrid.parity.runners.base import Batch
from olmo_hybrid.parity.runners.olmo_core import OlmoCoreRunner
from olmo_hybrid.parity.runners.routing import Routing, replay_ties
from olmo_hybrid.parity.runners.trace import Trace
from olmo_hybrid_ref import Reference
from tests.support import FIXTURES, fixture

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("kinds", ["native native", "native trace", "trace native"])
@pytest.mark.parametrize(("other", "agrees"), [("hybrid-fla", True), ("hybrid-postnorm", False)])
@torch.no_grad()
def test_any_two_runners_can_be_compared(kinds, other, agrees):
    ids = Trace(FIXTURES / "hybrid-fla" / "activations.safetensors", "float32", "cpu").input_ids

    def runner(kind, name):
        if kind == "trace":
            return Trace(FIXTURES / name / "activations.safetensors", "float32", "cpu")
        return OlmoCoreRunner(Reference(open_checkpoint(fixture(name))), ids)

    original, candidate = map(runner, kinds.split(), ("hybrid-fla", other))
    comparison = compare(
        original,
        candidate,
        Batch.from_ids(ids),
        [WeightsCheck()],
        tolerances=Tolerances(**TOLERANCES),
    )
    assert comparison.error is None
    stages = [r.outputs for r in comparison.results if isinstance(r, OutputsResult) and r.outputs]
    embeddings, *layers, final_norm, logits = stages
    verdicts = [output.passed for output in embeddings + final_norm + logits]
    verdicts += [all(output.own.passed for output in layer) for layer in layers]
    assert verdicts == [agrees] * 7

    # Without the converter's mappings, the weights check says that it did not run.
    assert [result.ran for result in comparison.results if result.check == "weights"] == [False]


def test_only_whole_unpadded_rows_are_a_plain_batch():
    batch = Batch.from_ids(torch.tensor([[5, 6, 7, 8]]))
    assert batch.is_plain
    padded = replace(batch, attention_mask=torch.tensor([[False, True, True, True]]))
    packed = replace(batch, position_ids=torch.tensor([[0, 1, 0, 1]]))
    original = OlmoCoreRunner(Reference(open_checkpoint(fixture("hybrid-fla"))), batch.input_ids)
    for other in (padded, packed):
        assert not other.is_plain
        with pytest.raises(ValueError, match="mask"):
            original.embed(other)


def test_checks_run_alone():
    result = check_settings(3, {"window": 8, "norm_eps": 1e-6}, {"window": None, "norm_eps": 1e-6})
    (finding,) = result.findings
    assert result.ran and result.check == "settings"
    assert finding.layer == 3 and "window is off" in finding.message

    even, clear = torch.tensor([[0.5, 0.5]]), torch.tensor([[0.1, 0.9]])
    first, second = torch.tensor([[0]]), torch.tensor([[1]])
    assert replay_ties(Routing(second, even))(even, first).item() == 1
    assert replay_ties(Routing(second, clear))(even, first).item() == 0
