"""Every change that is made to transformers while it runs. Each fails if the name is gone."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from olmo_hybrid.convert.families.modules import Module
from olmo_hybrid_ref.kernels import Steer


class Call(NamedTuple):
    """What the model's own forward pass hands a layer."""

    hidden: Tensor
    kwargs: dict[str, Any]


@contextmanager
def layers_skipped(base: Any) -> Iterator[list[Call]]:
    """The base model makes its masks, positions and cache, and the list gets each layer's share."""
    calls: list[Call] = []

    def skip(hidden: Tensor, **kwargs: Any) -> Tensor:
        calls.append(Call(hidden, kwargs))
        return hidden

    with ExitStack() as stack:
        for layer in base.layers:
            stack.enter_context(patch.object(layer, "forward", skip))
        stack.enter_context(patch.object(base.norm, "forward", lambda hidden: hidden))
        yield calls


@contextmanager
def table_replaced(embedding: nn.Module, rows: Tensor) -> Iterator[None]:
    """Have an embedding module look ids up in other rows, and compute in their dtype."""
    with (
        patch.dict(embedding._parameters, weight=rows),
        patch.object(embedding, "padding_idx", None),
    ):
        yield


@contextmanager
def plain_kernels(part: nn.Module, module: Module) -> Iterator[None]:
    with ExitStack() as stack:
        for name in module.kernels:
            code = _defining(part)
            stack.enter_context(patch.object(code, name, inspect.unwrap(getattr(code, name))))
        yield


@contextmanager
def watching_function(part: nn.Module, name: str, see: Callable[[Tensor], None]) -> Iterator[None]:
    """For what a module applies by a function, which no hook sees."""
    function = getattr(_defining(part), name)

    def watched(*args: Any, **kwargs: Any) -> Tensor:
        see(output := function(*args, **kwargs))
        return output

    with patch.object(_defining(part), name, watched):
        yield


class _Steering(TorchFunctionMode):
    def __init__(self, steer: Steer) -> None:
        super().__init__()
        self._steer, self.was_used = steer, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk):
            return result
        scores, chosen, self.was_used = args[0], result.indices, True
        chosen = self._steer(scores.flatten(0, -2), chosen.flatten(0, -2)).view(chosen.shape)
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))


def steering(router: nn.Module, steer: Steer) -> Any:
    """Have `steer` see, and perhaps change, a router's choices. It still weights them itself."""

    def steered(forward: Any, *args: Any, **kwargs: Any) -> Any:
        with (mode := _Steering(steer)):
            output = forward(*args, **kwargs)
        if not mode.was_used:
            raise AssertionError(f"{type(router).__name__} no longer chooses with topk")
        return output

    return patch.object(router, "forward", partial(steered, router.forward))


@contextmanager
def norm_moved(norm: nn.Module, module: nn.Module, *, after: bool) -> Iterator[None]:
    """Apply a norm to a module's output or input, and no longer where the layer applies it."""
    normalise = norm.forward

    def on_output(_: Any, inputs: Any, output: Any) -> Any:
        return (
            (normalise(output[0]), *output[1:]) if isinstance(output, tuple) else normalise(output)
        )

    def on_input(_: Any, args: Any, kwargs: Any) -> Any:
        if args:
            return (normalise(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": normalise(kwargs["hidden_states"])}

    hook = (
        module.register_forward_hook(on_output)
        if after
        else module.register_forward_pre_hook(on_input, with_kwargs=True)
    )
    with hook, patch.object(norm, "forward", lambda x: x):
        yield


def _defining(part: nn.Module) -> Any:
    return sys.modules[type(part).__module__]
