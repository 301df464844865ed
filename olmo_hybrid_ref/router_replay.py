"""See, and perhaps change, the experts that any router chooses. It still weights them itself."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

RoutingOverride = Callable[[Tensor, Tensor], Tensor]
"""Takes every expert's score and the chosen experts, a row for each token. Gives those to use."""


class _Steering(TorchFunctionMode):
    def __init__(self, steer: RoutingOverride) -> None:
        super().__init__()
        self._steer, self.was_used = steer, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # A router that takes one expert may use `max`.
        if func not in (torch.topk, Tensor.topk, Tensor.max) or not isinstance(result, tuple):
            return result
        if min(args[0].ndim, result[1].ndim) < 2:
            return result
        scores, chosen, self.was_used = args[0], result[1], True
        chosen = self._steer(scores.flatten(0, -2), chosen.flatten(0, -2)).view(chosen.shape)
        return type(result)((scores.gather(-1, chosen), chosen))


def override_routing(router: nn.Module, steer: RoutingOverride, *, required: bool = True) -> Any:
    def steered(forward: Any, *args: Any, **kwargs: Any) -> Any:
        with (mode := _Steering(steer)):
            output = forward(*args, **kwargs)
        if required and not mode.was_used:
            raise AssertionError(f"{type(router).__name__} no longer chooses with topk")
        return output

    return patch.object(router, "forward", partial(steered, router.forward))
