"""The reference runs OLMo-core's own model, and leaves no patch behind."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace

import pytest
import torch
from olmo_core.distributed.checkpoint import load_model_and_optim_state
from olmo_core.nn.attention import flash_linear_attn_api, recurrent

from olmo_hybrid.checkpoint.native.step import open_checkpoint
from olmo_hybrid_ref import load_model, torch_kernels
from olmo_hybrid_ref.model import build_model
from olmo_hybrid_ref.patches import using_kernels
from tests import architectures
from tests.support import ROOT, assert_same_tensors, fixture, raises_refusal, token_ids


@pytest.mark.quick
def test_no_patch_is_left_behind_even_by_an_error(hybrid):
    load_model(hybrid)(token_ids(8))
    with pytest.raises(KeyError), torch_kernels():
        raise KeyError
    assert recurrent.has_fla is flash_linear_attn_api.has_fla
    assert (
        recurrent.dispatch_chunk_gated_delta_rule
        is flash_linear_attn_api.dispatch_chunk_gated_delta_rule
    )
    assert "fla.modules" not in sys.modules


def test_reference_does_not_import_the_converter():
    code = "import sys, olmo_hybrid_ref; sys.exit('olmo_hybrid.convert' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.quick
def test_reads_the_weights_that_olmo_core_reads():
    step = fixture("hybrid-grouped")
    theirs = build_model(open_checkpoint(step).model, "cpu")
    load_model_and_optim_state(step / "model_and_optim", theirs)
    assert_same_tensors(load_model(step).state_dict(), theirs.state_dict())


@pytest.mark.parametrize("kind", ["dropless", "default"])
@pytest.mark.quick
def test_routing_gives_every_token_its_experts(kind, tmp_path):
    block = load_model(
        architectures.save(architectures.model(architectures.experts(kind), name="moe"), tmp_path)
    ).blocks["0"]
    moe = block.feed_forward_moe
    # Alike tokens all want the same experts, far past any capacity.
    x = torch.randn(1, 1, 64) + 0.01 * torch.randn(1, 50, 64)
    shares, chosen, *_ = moe.router(x)
    mlp = moe.experts.mlp
    w1, w3 = (
        w.view(4, 64, 40) if kind == "default" else w.view(4, 40, 64).mT for w in (mlp.w1, mlp.w3)
    )
    every = (torch.nn.functional.silu(x @ w1) * (x @ w3)) @ mlp.w2.view(4, 40, 64)
    expected = (every[chosen[0], torch.arange(50)[:, None]] * shares[0, ..., None]).sum(1)
    with torch_kernels():
        torch.testing.assert_close(moe(x)[0], expected)


def fake_fla(monkeypatch, version, module):
    class Constant(str):
        pass

    triton = SimpleNamespace(language=SimpleNamespace(constexpr=Constant))
    modules = {"triton": triton, "fla": SimpleNamespace(__version__=version)}
    for name in ("ops", "ops.gated_delta_rule", "ops.kda"):
        modules[f"fla.{name}"] = ModuleType(name)
    solvers = [ModuleType(f"fla.ops.{op}.{module}") for op in ("gated_delta_rule", "kda")]
    for solver in solvers:
        solver.SOLVE_TRIL_DOT_PRECISION = Constant("tf32")
    for name, value in (modules | {s.__name__: s for s in solvers if module}).items():
        monkeypatch.setitem(sys.modules, name, value)
    return solvers


@pytest.mark.parametrize(("version", "module"), [("0.5.2", "chunk_fwd"), ("0.6.2", "chunk_intra")])
def test_fla_is_switched_to_ieee_wherever_a_release_keeps_the_switch(version, module, monkeypatch):
    solvers = fake_fla(monkeypatch, version, module)
    with using_kernels("fla", fused=False):
        assert [solver.SOLVE_TRIL_DOT_PRECISION for solver in solvers] == ["ieee"] * 2
    assert [solver.SOLVE_TRIL_DOT_PRECISION for solver in solvers] == ["tf32"] * 2


@pytest.mark.parametrize(("version", "module"), [("0.7.0", "chunk_fwd"), ("0.6.9", None)])
def test_unknown_fla_is_refused(version, module, monkeypatch):
    fake_fla(monkeypatch, version, module)
    with raises_refusal("unsupported_version") as raised, using_kernels("fla", fused=False):
        pass
    assert version in raised.value.cause


@pytest.mark.skipif(not find_spec("fla"), reason="needs flash-linear-attention")
@pytest.mark.parametrize("name", ["hybrid-fla", "kda-moe"])
def test_fla_kernels_multiply_in_ieee(name):
    command = [sys.executable, ROOT / "tests" / "fla_interpreted.py", fixture(name)]
    printed = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"})
    result = json.loads(printed.splitlines()[-1])
    assert result["precisions"] == ["IEEE"] and result["error"] < 2e-4
