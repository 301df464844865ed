"""Set torch to exact float32 arithmetic during a run, and restore its settings afterwards."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from huggingface_hub.utils import are_progress_bars_disabled
from torch import Tensor
from torch.nn import functional as F
from transformers.utils import logging

from olmo_hybrid.checkpoint.errors import Refusal, shorten

# transformers changes global state while it loads a model, so runs on threads take turns.
_ONE_RUN = threading.RLock()
_LARGE_WEIGHT = 1 << 18
# Either variable lets oneDNN multiply in fewer bits.
_LOW_PRECISION_VARIABLES = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")


def _renew_lock() -> None:
    """Give a forked child a new lock, because the thread that held it does not exist there."""
    global _ONE_RUN
    _ONE_RUN = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@contextmanager
def exact_arithmetic(device: str) -> Iterator[None]:
    """Compute in IEEE float32 without gradients, and silence transformers' logging."""
    _check_device(device)
    backends: Any = torch.backends
    with _ONE_RUN, ExitStack() as stack:
        for backend in (
            backends.cuda.matmul,
            backends.cudnn.conv,
            backends.mkldnn.matmul,
            backends.mkldnn.conv,
        ):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        if logging.is_progress_bar_enabled() and not are_progress_bars_disabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        stack.enter_context(_fast_linear())
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(torch.device(device).type, enabled=False))
        # Loading draws random values for missing tensors; the caller's sequence stays as it was.
        stack.enter_context(torch.random.fork_rng(devices=[]))
        yield


def _fast_linear() -> AbstractContextManager[object]:
    """Run this thread's large float32 `F.linear` calls in oneDNN: up to 3 times as fast on x86."""
    original_linear = F.linear
    thread = threading.get_ident()

    def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if (
            threading.get_ident() == thread
            # oneDNN's call has no backward pass.
            and not torch.is_grad_enabled()
            and weight.numel() >= _LARGE_WEIGHT
            and input.numel()
            and input.ndim > 1
            and weight.ndim == 2
            and weight.is_contiguous()
            and all(
                tensor.dtype == torch.float32 and tensor.is_cpu
                for tensor in (input, weight, bias)
                if tensor is not None
            )
            and not torch.is_autocast_enabled("cpu")
        ):
            return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
        return original_linear(input, weight, bias)

    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    may_round = any(os.environ.get(name) for name in _LOW_PRECISION_VARIABLES)
    if may_round or not (is_x86 and torch.backends.mkldnn.is_available()):
        return nullcontext()
    return patch.object(F, "linear", linear)


def device_name(device: str) -> str:
    """Return the device as a report shows it, with the model name of a GPU."""
    return device if device == "cpu" else f"{device} ({torch.cuda.get_device_name(device)})"


def _check_device(device: str) -> None:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    is_default_gpu = device == "cuda" and len(gpus) > 0
    if device != "cpu" and device not in gpus and not is_default_gpu:
        raise Refusal(
            "device_unavailable",
            f"The device '{shorten(device)}' is not available to this torch.",
            f"Use {' or '.join(['cpu', *gpus])}.",
        )
