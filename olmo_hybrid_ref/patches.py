"""Every change that is made to OLMo-core and its kernels. Each fails if the name is gone."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from olmo_core.nn import convolution
from olmo_core.nn.attention import kda, recurrent
from olmo_core.nn.attention.backend import TorchAttentionBackend
from olmo_core.nn.moe import parallel_mlp
from olmo_core.nn.moe.mlp import DroplessMoEMLP
from torch import Tensor

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid_ref import delta_net, masks, routing

# Patches are process-wide, so two threads must not interleave theirs.
_PATCHING = threading.RLock()
_FLA_RELEASES = ("0.5.", "0.6.")
_FLA_SOLVER_SWITCH = "SOLVE_TRIL_DOT_PRECISION"


def _renew_lock() -> None:
    """A thread that holds the lock at a fork does not exist in the child, to release it."""
    global _PATCHING
    _PATCHING = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@contextmanager
def torch_kernels() -> Iterator[None]:
    """Within this block, OLMo-core builds and runs GDN, KDA and MoE layers without Triton."""
    with _torch_mixers(), _fused_blocks():
        yield


@contextmanager
def using_kernels(kernels: str, *, fused: bool) -> Iterator[None]:
    """`fused` is for a model with fused blocks, whose code takes long to import."""
    with (
        {"torch": _torch_mixers, "fla": _fla_mixers}[kernels](),
        _fused_blocks() if fused else nullcontext(),
    ):
        yield


@contextmanager
def fla_stand_ins() -> Iterator[None]:
    """The names that OLMo-core's code imports from flash-linear-attention as it runs."""
    modules: dict[str, dict[str, object]] = {
        "fla.modules": {"FusedRMSNormGated": delta_net.GatedRmsNorm},
        "fla.modules.convolution": {"causal_conv1d": delta_net.causal_convolution},
        "fla.ops.kda": {"chunk_kda": delta_net.kimi_delta_rule},
    }
    with _PATCHING, ExitStack() as stack:
        for name, members in modules.items():
            stack.enter_context(_module(name, SimpleNamespace(**members)))
        yield


@contextmanager
def _torch_mixers() -> Iterator[None]:
    with (
        fla_stand_ins(),
        _patched(
            (recurrent, "has_fla", lambda: True),
            (recurrent, "dispatch_chunk_gated_delta_rule", delta_net.gated_delta_rule),
            (kda, "has_fla", lambda: True),
            (kda, "dispatch_chunk_kda", delta_net.kimi_delta_rule),
            (convolution, "dispatch_causal_conv1d", delta_net.causal_convolution),
            (parallel_mlp, "ops", routing),
        ),
    ):
        yield


@contextmanager
def _fla_mixers() -> Iterator[None]:
    """The real kernels, in IEEE float32 rather than their default TF32."""
    try:
        import fla  # type: ignore[import-not-found]
        import fla.ops.gated_delta_rule  # type: ignore[import-not-found]
        import fla.ops.kda  # type: ignore[import-not-found]
        import triton  # type: ignore[import-not-found]
    except ImportError:
        raise Refusal(
            "missing_dependency",
            "--kernels fla needs flash-linear-attention. Install it, or drop the option.",
        ) from None
    # Each release keeps these constants in other modules.
    switches = [
        (module, name)
        for path, module in list(sys.modules.items())
        for name, value in (vars(module).items() if path.startswith("fla.ops.") else ())
        if name.endswith("_PRECISION") and isinstance(value, str | triton.language.constexpr)
    ]
    solvers = {m.__name__.split(".")[2] for m, name in switches if name == _FLA_SOLVER_SWITCH}
    if not (fla.__version__.startswith(_FLA_RELEASES) and solvers >= {"gated_delta_rule", "kda"}):
        raise Refusal(
            "unsupported_version",
            f"How to switch flash-linear-attention {fla.__version__} to IEEE float32 is not known. "
            "Install release 0.5 or 0.6, or drop --kernels fla.",
        )
    changes = [(m, name, type(getattr(m, name))("ieee")) for m, name in switches]
    # OLMo-core imports the convolution from where 0.5 had it.
    moved = sys.modules.get("fla.modules.causal_conv1d")
    with (
        _patched(*changes, (parallel_mlp, "ops", routing)),
        patch.dict(os.environ, TRITON_F32_DEFAULT="ieee"),
        _module("fla.modules.convolution", moved) if moved else nullcontext(),
    ):
        yield


def _fused_blocks() -> AbstractContextManager[None]:
    """Stand-ins for their CUDA streams, token permutation and grouped product."""
    from olmo_core.nn.ddp import block
    from olmo_core.nn.moe.v2 import no_ep, routed_experts

    cuda = SimpleNamespace(current_stream=lambda: None, stream=nullcontext, Event=object)
    copied = SimpleNamespace(synchronize=lambda: None)
    return _patched(
        (block, "get_or_init_stream", lambda **_: None),
        (no_ep, "torch", SimpleNamespace(cuda=cuda)),
        (no_ep, "wait_stream_no_compile", lambda *_, **__: None),
        (no_ep, "async_copy_to_cpu", lambda counts, event: (counts.cpu(), None, copied)),
        (no_ep, "requires_host_side_split_sizes", lambda: True),
        (no_ep, "moe_permute_no_compile", routing.permute),
        (no_ep, "moe_unpermute_no_compile", routing.unpermute),
        (routed_experts, "requires_host_side_split_sizes", lambda: True),
        (routed_experts, "gmm", routing.grouped_product),
    )


def use_kernels(model: Any, kernels: str, *, fused: bool) -> None:
    """Have each block of a model bring its kernels as it runs."""
    for block in model.blocks.values():
        block.forward = using_kernels(kernels, fused=fused)(block.forward)
    for module in model.modules():
        if isinstance(module, TorchAttentionBackend):
            module._get_sliding_window_mask = partial(_window_mask, module._get_sliding_window_mask)  # type: ignore[method-assign]
        # Where grouped_gemm is installed, experts would compute in bfloat16.
        if isinstance(module, DroplessMoEMLP):
            del module._gmm
            module._gmm = None


def _window_mask(own: Any, seq_len_q: int, seq_len_kv: int, device: Any, window_size: Any) -> Any:
    if seq_len_q * seq_len_kv <= masks.MOST_ENTRIES or window_size[0] == -1:
        return own(seq_len_q, seq_len_kv, device, window_size)
    return masks.RowMask(masks.window_rows(window_size[0] + 1, device))


def watching_fused_mlp(block: Any, see: Callable[[Tensor], None]) -> Any:
    """A fused block has no module whose output is the sum of its experts."""
    finish = block._res_norm_mlp

    def watched(residual: Tensor, mlp_out: Tensor) -> Tensor:
        see(mlp_out)
        return finish(residual, mlp_out)

    return patch.object(block, "_res_norm_mlp", watched)


def in_groups(experts: Any, size: int, load: Callable[[range], dict[str, Tensor]]) -> Any:
    """Run a module of experts `size` of them at a time, as expert parallelism runs a rank's.

    `load` gives their share of each weight.
    """
    forward, count = experts.forward, experts.num_experts

    def grouped(x: Tensor, loads: Tensor | None = None) -> Tensor:
        # Without `loads`, each expert has its own row of `x`.
        ends = list(range(count + 1)) if loads is None else [0, *loads.cumsum(0).tolist()]
        outputs = []
        for group in (range(first, min(first + size, count)) for first in range(0, count, size)):
            if len(tokens := x[ends[group.start] : ends[group.stop]]):
                own = () if loads is None else (loads[group.start : group.stop],)
                with (
                    patch.dict(experts._parameters, load(group)),
                    patch.object(experts, "num_experts", len(group)),
                ):
                    outputs.append(forward(tokens, *own))
        return torch.cat(outputs)

    return patch.object(experts, "forward", grouped)


@contextmanager
def _patched(*changes: tuple[Any, str, Any]) -> Iterator[None]:
    with _PATCHING, ExitStack() as stack:
        for owner, name, value in changes:
            stack.enter_context(patch.object(owner, name, value))
        yield


@contextmanager
def _module(name: str, stand_in: Any) -> Iterator[None]:
    # patch.dict would also forget every module that is first imported within the block.
    before = sys.modules.get(name)
    sys.modules[name] = stand_in
    try:
        yield
    finally:
        if before is None:
            del sys.modules[name]
        else:
            sys.modules[name] = before
