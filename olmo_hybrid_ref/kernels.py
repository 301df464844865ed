"""Every change that is made to OLMo-core and its kernels. Each fails if the name is gone."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from olmo_core.nn import convolution
from olmo_core.nn.attention import recurrent
from olmo_core.nn.moe import parallel_mlp
from olmo_core.nn.moe.mlp import DroplessMoEMLP
from olmo_core.nn.moe.router import MoERouter
from torch import Tensor, nn

from olmo_hybrid.checkpoint.errors import Refusal

from . import delta_net, routing

Steer = Callable[[Tensor, Tensor], Tensor]
"""Takes every expert's score and the chosen experts, a row for each token. Gives those to use."""

# Patches are process-wide, so two threads must not interleave theirs.
_PATCHING = threading.RLock()


@contextmanager
def torch_kernels() -> Iterator[None]:
    """Within this block, OLMo-core builds and runs GatedDeltaNet and MoE layers without Triton."""
    norm = SimpleNamespace(FusedRMSNormGated=delta_net.GatedRmsNorm)
    with _PATCHING, ExitStack() as stack:
        for owner, name, value in (
            (recurrent, "has_fla", lambda: True),
            (recurrent, "dispatch_chunk_gated_delta_rule", delta_net.gated_delta_rule),
            (convolution, "dispatch_causal_conv1d", delta_net.causal_convolution),
            (parallel_mlp, "ops", routing),
        ):
            stack.enter_context(patch.object(owner, name, value))
        # GatedDeltaNet imports its output norm as it is built.
        stack.enter_context(_module("fla.modules", norm))
        yield


@contextmanager
def fla_kernels() -> Iterator[None]:
    """The real GatedDeltaNet kernels, in IEEE float32 rather than their default TF32."""
    try:
        import triton.language as tl  # type: ignore[import-not-found]
        from fla.ops.gated_delta_rule import chunk_fwd  # type: ignore[import-not-found]
    except ImportError:
        raise Refusal(
            "--kernels fla needs flash-linear-attention. Install it, or drop the option."
        ) from None
    if not hasattr(chunk_fwd, "SOLVE_TRIL_DOT_PRECISION"):
        raise Refusal(
            "This flash-linear-attention has moved the switch for IEEE float32. "
            "Install release 0.5, or drop --kernels fla."
        )
    with (
        _PATCHING,
        patch.dict(os.environ, TRITON_F32_DEFAULT="ieee"),
        patch.object(chunk_fwd, "SOLVE_TRIL_DOT_PRECISION", tl.constexpr("ieee")),
        patch.object(parallel_mlp, "ops", routing),
    ):
        yield


KERNELS = {"torch": torch_kernels, "fla": fla_kernels}


def use_kernels(model: Any, kernels: str) -> None:
    """Have each block of a model bring its kernels as it runs."""
    for block in model.blocks.values():
        block.forward = KERNELS[kernels]()(block.forward)
    for module in model.modules():
        # Where grouped_gemm is installed, experts would compute in bfloat16.
        if isinstance(module, DroplessMoEMLP):
            del module._gmm
            module._gmm = None


@contextmanager
def steering(block: nn.Module, steer: Steer) -> Iterator[None]:
    """Have `steer` see, and perhaps change, the choices of a block's router."""

    def steered(choose: Any, scores: Tensor) -> tuple[Tensor, Tensor]:
        chosen = choose(scores)[1]
        chosen = steer(scores.flatten(0, -2), chosen.flatten(0, -2)).view(chosen.shape)
        return scores.gather(-1, chosen), chosen

    with ExitStack() as stack:
        for router in block.modules():
            if isinstance(router, MoERouter):
                stack.enter_context(
                    patch.object(router, "get_top_k", partial(steered, router.get_top_k))
                )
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
