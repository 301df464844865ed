"""Observe a model as it runs: record module outputs, and replay a router's choice of experts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

RoutingOverride = Callable[[Tensor, Tensor], Tensor]
"""A function that takes all experts' scores and the chosen experts, and returns those to use.

Each tensor has one row for each token.
"""


@contextmanager
def recording(
    modules: Mapping[str, nn.Module], kept: Callable[[Any], Any] = lambda output: output
) -> Iterator[dict[str, Any]]:
    """Yield a dict that receives the output of each module that runs in this block.

    Args:
        modules: The modules to record, by the keys that their outputs get.
        kept: Takes a module's output, and returns what to store.
    """
    outputs: dict[str, Any] = {}

    def keep(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        outputs[name] = kept(output)

    with ExitStack() as stack:
        for name, module in modules.items():
            # This hook runs first, so that it sees the output before another hook changes it.
            stack.enter_context(module.register_forward_hook(partial(keep, name), prepend=True))
        yield outputs


class RouterReplay(TorchFunctionMode):
    """Passes the result of a router's `topk` through a `RoutingOverride`.

    This works for any router class. The router still computes the experts' weights itself.
    """

    def __init__(self, override: RoutingOverride) -> None:
        super().__init__()
        self._override = override
        self.was_used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A router that chooses only one expert may use `max`.
        if func not in (torch.topk, Tensor.topk, Tensor.max) or not isinstance(result, tuple):
            return result
        scores = args[0]
        chosen = result[1]
        if scores.ndim < 2 or chosen.ndim < 2:
            return result
        self.was_used = True
        chosen = self._override(scores.flatten(0, -2), chosen.flatten(0, -2)).view(chosen.shape)
        return type(result)((scores.gather(-1, chosen), chosen))
