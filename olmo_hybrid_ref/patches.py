"""Every patch of OLMo-core and of its kernel libraries.

A patch raises an error if the name that it replaces no longer exists.
"""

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
from torch import Tensor, nn

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid_ref import delta_net, masks, routing
from olmo_hybrid_ref.hooks import RouterReplay, RoutingOverride

# Patches affect the whole process, so only one thread at a time may apply them.
_PATCHING = threading.RLock()
_FLA_RELEASES = ("0.5.", "0.6.")
_FLA_SOLVER_SWITCH = "SOLVE_TRIL_DOT_PRECISION"


def _renew_lock() -> None:
    """Replace the lock in a forked child, which lacks the thread that would release it."""
    global _PATCHING
    _PATCHING = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@contextmanager
def torch_kernels() -> Iterator[None]:
    """Within this block, OLMo-core builds and runs GDN, KDA and MoE layers without Triton."""
    with _torch_layer_kernels(), _fused_block_kernels():
        yield


@contextmanager
def using_kernels(kernels: str, *, fused: bool) -> Iterator[None]:
    """Make OLMo-core use the chosen kernels within this block.

    Args:
        kernels: `torch` for our PyTorch versions, or `fla` for flash-linear-attention.
        fused: Also patch the fused blocks (`OLMoDDPTransformerBlock`), which are slow to import.
    """
    layer_kernels = {"torch": _torch_layer_kernels, "fla": _fla_layer_kernels}[kernels]
    with layer_kernels(), _fused_block_kernels() if fused else nullcontext():
        yield


@contextmanager
def fla_fallback_modules() -> Iterator[None]:
    """Provide PyTorch versions of the `fla` modules that OLMo-core imports while it runs."""
    modules: dict[str, dict[str, object]] = {
        "fla.modules": {"FusedRMSNormGated": delta_net.GatedRmsNorm},
        "fla.modules.convolution": {"causal_conv1d": delta_net.causal_convolution},
        "fla.ops.kda": {"chunk_kda": delta_net.kimi_delta_rule},
    }
    with _PATCHING, ExitStack() as stack:
        for name, members in modules.items():
            stack.enter_context(_replaced_module(name, SimpleNamespace(**members)))
        yield


@contextmanager
def olmo3moe_on_cpu() -> Iterator[None]:
    """Run OLMo-core's transformers model `olmo3moe` without GPU kernels or stacked experts."""
    from olmo_core.nn.moe.v2.hf.modeling_olmo3moe import Olmo3MoeExperts

    with (
        fla_fallback_modules(),
        _patched((Olmo3MoeExperts, "_can_use_grouped_mm", lambda *_: False)),
    ):
        yield


@contextmanager
def _torch_layer_kernels() -> Iterator[None]:
    with (
        fla_fallback_modules(),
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
def _fla_layer_kernels() -> Iterator[None]:
    """Use flash-linear-attention's kernels, in IEEE float32 instead of their default TF32."""
    try:
        import fla  # type: ignore[import-not-found]
        import fla.ops.gated_delta_rule  # type: ignore[import-not-found]
        import fla.ops.kda  # type: ignore[import-not-found]
        import triton  # type: ignore[import-not-found]
    except ImportError:
        raise Refusal(
            "missing_dependency",
            "--kernels fla needs flash-linear-attention.",
            "Install it, or leave out the option.",
        ) from None

    # Each release keeps its precision constants in different modules, so search for them.
    changes = []
    switched_solvers = set()
    for path, module in list(sys.modules.items()):
        if not path.startswith("fla.ops."):
            continue
        for name, value in vars(module).items():
            if name.endswith("_PRECISION") and isinstance(value, str | triton.language.constexpr):
                changes.append((module, name, type(value)("ieee")))
                if name == _FLA_SOLVER_SWITCH:
                    switched_solvers.add(module.__name__.split(".")[2])
    is_known_release = fla.__version__.startswith(_FLA_RELEASES)
    if not (is_known_release and switched_solvers >= {"gated_delta_rule", "kda"}):
        raise Refusal(
            "unsupported_version",
            f"olmo-hybrid cannot switch flash-linear-attention {fla.__version__} to IEEE float32.",
            "Install release 0.5 or 0.6, or leave out --kernels fla.",
        )

    # OLMo-core imports the convolution from the module that it had in release 0.5.
    moved = sys.modules.get("fla.modules.causal_conv1d")
    with (
        _patched(*changes, (parallel_mlp, "ops", routing)),
        patch.dict(os.environ, TRITON_F32_DEFAULT="ieee"),
        _replaced_module("fla.modules.convolution", moved) if moved else nullcontext(),
    ):
        yield


def _fused_block_kernels() -> AbstractContextManager[None]:
    """Replace the fused blocks' CUDA streams, token permutation and grouped matrix product."""
    from olmo_core.nn.ddp import block
    from olmo_core.nn.moe.v2 import nemotron, no_ep, routed_experts

    cuda = SimpleNamespace(current_stream=lambda: None, stream=nullcontext, Event=object)
    copy_event = SimpleNamespace(synchronize=lambda: None)
    return _patched(
        (block, "get_or_init_stream", lambda **_: None),
        (no_ep, "torch", SimpleNamespace(cuda=cuda)),
        (no_ep, "wait_stream_no_compile", lambda *_, **__: None),
        (no_ep, "async_copy_to_cpu", lambda counts, event: (counts.cpu(), None, copy_event)),
        (no_ep, "requires_host_side_split_sizes", lambda: True),
        (no_ep, "moe_permute_no_compile", routing.permute),
        (no_ep, "moe_unpermute_no_compile", routing.unpermute),
        (nemotron, "requires_host_side_split_sizes", lambda: True),
        (routed_experts, "requires_host_side_split_sizes", lambda: True),
        (routed_experts, "gmm", routing.grouped_product),
    )


def use_kernels(model: Any, kernels: str, *, fused: bool) -> None:
    """Make each block of a model apply `using_kernels` while it runs."""
    for block in model.blocks.values():
        block.forward = partial(_forward_with_kernels, block, kernels, fused)
    for module in model.modules():
        if isinstance(module, TorchAttentionBackend):
            module._get_sliding_window_mask = partial(_window_mask, module._get_sliding_window_mask)  # type: ignore[method-assign]
        # If grouped_gemm is installed, the experts would compute in bfloat16.
        if isinstance(module, DroplessMoEMLP):
            del module._gmm
            module._gmm = None
        # These save memory in a backward pass, by running a module again outside our patches.
        for name in ("use_recompute_qkv_prep", "use_recompute_fp32_cast", "use_recompute_cache"):
            if getattr(module, name, False):
                setattr(module, name, False)


def _forward_with_kernels(block: Any, kernels: str, fused: bool, *args: Any, **kwargs: Any) -> Any:
    # Unlike a closure, a partial of this function runs the right block in a deep copy.
    with using_kernels(kernels, fused=fused):
        return type(block).forward(block, *args, **kwargs)


def _window_mask(
    original: Any, seq_len_q: int, seq_len_kv: int, device: Any, window_size: Any
) -> Any:
    """Return OLMo-core's own sliding-window mask, or a lazy one if that would be too large."""
    if seq_len_q * seq_len_kv <= masks.MAX_FULL_MASK_SIZE or window_size[0] == -1:
        return original(seq_len_q, seq_len_kv, device, window_size)
    return masks.RowMask(masks.window_rows(window_size[0] + 1, device))


def override_routing(router: nn.Module, override: RoutingOverride, *, required: bool = True) -> Any:
    """Return a context in which `override` sees, and may change, a router's choice of experts.

    Args:
        router: A router of OLMo-core or of any other implementation.
        override: Returns the experts to use.
        required: Raise an error if the router makes no choice that can be overridden.
    """
    forward = router.forward

    def forward_with_override(*args: Any, **kwargs: Any) -> Any:
        replay = RouterReplay(override)
        with replay:
            output = forward(*args, **kwargs)
        if required and not replay.was_used:
            raise AssertionError(f"{type(router).__name__} no longer chooses with topk")
        return output

    return patch.object(router, "forward", forward_with_override)


def record_fused_mlp(block: Any, outputs: dict[str, Tensor], key: str) -> Any:
    """Return a context that stores the MLP output of a fused block as `outputs[key]`.

    A forward hook cannot do this, because no module of the block returns the sum of its experts.
    """
    add_residual = block._res_norm_mlp

    def record_and_add(residual: Tensor, mlp_out: Tensor) -> Tensor:
        outputs[key] = mlp_out
        return add_residual(residual, mlp_out)

    return patch.object(block, "_res_norm_mlp", record_and_add)


def run_experts_in_groups(
    experts: Any, group_size: int, load: Callable[[range], dict[str, Tensor]]
) -> Any:
    """Return a context in which experts run in groups, as they would under expert parallelism.

    Args:
        experts: The module that holds all experts of a layer.
        group_size: The number of experts whose weights are in memory at once.
        load: Takes a range of experts, and returns their part of each weight.
    """
    forward = partial(type(experts).forward, experts)
    num_experts = experts.num_experts
    counts = [name for name in ("num_experts", "num_local_experts") if name in vars(experts)]

    def forward_in_groups(x: Tensor, tokens_per_expert: Tensor | None = None) -> Tensor:
        if tokens_per_expert is None:
            # Each expert has its own row of `x`.
            first_rows = list(range(num_experts + 1))
        else:
            first_rows = [0, *tokens_per_expert.cumsum(0).tolist()]
        outputs = []
        for start in range(0, num_experts, group_size):
            stop = min(start + group_size, num_experts)
            tokens = x[first_rows[start] : first_rows[stop]]
            if len(tokens) == 0:
                continue
            with (
                patch.dict(experts._parameters, load(range(start, stop))),
                patch.dict(vars(experts), dict.fromkeys(counts, stop - start)),
            ):
                if tokens_per_expert is None:
                    outputs.append(forward(tokens))
                else:
                    outputs.append(forward(tokens, tokens_per_expert[start:stop]))
        return torch.cat(outputs)

    return patch.object(experts, "forward", forward_in_groups)


@contextmanager
def _patched(*changes: tuple[Any, str, Any]) -> Iterator[None]:
    with _PATCHING, ExitStack() as stack:
        for owner, name, value in changes:
            stack.enter_context(patch.object(owner, name, value))
        yield


@contextmanager
def _replaced_module(name: str, replacement: Any) -> Iterator[None]:
    # patch.dict would also forget every module that is first imported within the block.
    original = sys.modules.get(name)
    sys.modules[name] = replacement
    try:
        yield
    finally:
        if original is None:
            del sys.modules[name]
        else:
            sys.modules[name] = original
