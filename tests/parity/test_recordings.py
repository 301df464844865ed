"""Both models against activations that the real GPU kernels computed."""

import pytest
from safetensors.torch import load_file

from olmo_hybrid.convert import convert
from olmo_hybrid.parity import parity, record
from olmo_hybrid_ref import load_model
from tests.support import RECORDED, hf_logits

pytestmark = pytest.mark.quick

pytestmark = pytest.mark.parametrize("folder", RECORDED, ids=[folder.name for folder in RECORDED])


def test_float32_export_matches(folder, out):
    recorded = load_file(trace := folder / "activations.safetensors")
    convert(folder / "step300", out, dtype="float32", custom_code=True)
    assert (hf_logits(out, recorded["input_ids"]) - recorded["logits"]).abs().max() < 2e-4
    assert parity(None, out, trace=trace).passed


def test_reference_reproduces_every_activation(folder, out):
    recorded = load_file(folder / "activations.safetensors")
    ids = recorded["input_ids"]
    ours = load_file(record(folder / "step300", out, dtypes=["float32"], input_ids=ids[0].tolist()))
    for name in recorded.keys() - {"input_ids"}:
        error = (ours[name] - recorded[name]).norm(dim=-1) / recorded[name].norm(dim=-1)
        assert error.max() < 1e-4, name
    assert (load_model(folder / "step300")(ids) - recorded["logits"]).abs().max() < 2e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounded_export_passes_parity(folder, dtype, out):
    convert(folder / "step300", out, dtype=dtype, custom_code=True)
    report = parity(folder / "step300", out, generation=True)
    not_passed = {check: state for check, state in report.checks.items() if state != "passed"}
    assert not_passed == dict.fromkeys(["use", "packed", "gradients"], "not run"), report.verdict
