"""The process-wide state that a run needs, set for its length and then put back."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from huggingface_hub.utils import are_progress_bars_disabled
from transformers.utils import logging

from olmo_hybrid.checkpoint.errors import Refusal, brief

# transformers changes global state while it loads a model, so runs on threads take turns.
_ONE_RUN = threading.RLock()


@contextmanager
def exact_arithmetic(device: str) -> Iterator[None]:
    """IEEE float32 with no gradients, and no chatter from transformers."""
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
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(torch.device(device).type, enabled=False))
        # Loading draws random values for missing tensors; the caller's sequence stays as it was.
        stack.enter_context(torch.random.fork_rng(devices=[]))
        yield


def device_name(device: str) -> str:
    return device if device == "cpu" else f"{device} ({torch.cuda.get_device_name(device)})"


def _check_device(device: str) -> None:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if device not in ["cpu", *gpus, *(["cuda"] if gpus else [])]:
        raise Refusal(
            f"The device '{brief(device)}' is not available to this torch. "
            f"Use {' or '.join(['cpu', *gpus])}."
        )
