"""See what a model's forward pass does to the hidden states while they are in no layer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from olmo_hybrid.parity.difference import Difference
from olmo_hybrid.parity.runners.hooks import hidden_argument, hidden_result


@contextmanager
def watch_between_layers(
    layers: Sequence[nn.Module], norm: nn.Module | None
) -> Iterator[dict[int, Difference]]:
    """Yield a dict that receives each change between one layer's output and the next one's input.

    Its keys are the indices of the layers whose input was changed. The final norm counts as one
    more layer.
    """
    changes: dict[int, Difference] = {}
    last_output: Tensor | None = None

    def keep_output(_module: nn.Module, _args: Any, result: Any) -> None:
        nonlocal last_output
        output = hidden_result(result)
        # A copy, since the model may change the output in place.
        last_output = None if output is None else output.clone()

    def compare_input(index: int, _module: nn.Module, args: Any, kwargs: Any) -> None:
        hidden = hidden_argument(args, kwargs)
        if last_output is None or hidden is None or hidden.numel() != last_output.numel():
            return
        hidden = hidden.reshape(last_output.shape).to(last_output)
        if not _are_identical(last_output, hidden):
            changes[index] = Difference.of(last_output, hidden)

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(keep_output))
        for index, module in enumerate([*layers, norm]):
            if module is not None:
                hook = partial(compare_input, index)
                stack.enter_context(
                    module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
                )
        yield changes


def _are_identical(first: Tensor, second: Tensor) -> bool:
    if torch.equal(first, second):
        return True
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
