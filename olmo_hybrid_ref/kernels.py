"""Choose OLMo-core's kernels for the length of a `with` block, and put everything back."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from olmo_core.nn import convolution
from olmo_core.nn.attention import recurrent
from olmo_core.nn.moe import parallel_mlp

from olmo_hybrid.checkpoint.errors import Refusal

from . import delta_net, routing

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
    with (
        _PATCHING,
        patch.dict(os.environ, TRITON_F32_DEFAULT="ieee"),
        patch.object(chunk_fwd, "SOLVE_TRIL_DOT_PRECISION", tl.constexpr("ieee"), create=True),
        patch.object(parallel_mlp, "ops", routing),
    ):
        yield


KERNELS = {"torch": torch_kernels, "fla": fla_kernels}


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
