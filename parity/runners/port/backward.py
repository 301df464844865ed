"""Run the stages of a port backwards. Unlike an export's, its frozen parameters stay frozen."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from olmo_hybrid.parity.runners.backward import BackwardPass, LogitsGradients
from olmo_hybrid.parity.runners.base import NO_OUTPUT
from olmo_hybrid.parity.runners.port.layer_call import LayerCall
from olmo_hybrid.parity.runners.port.modules import Modules
from olmo_hybrid.parity.runners.port.upcasting import Upcaster
from olmo_hybrid.parity.runners.transformers import patches


class _Port(Protocol):
    """What this file needs of a `PortRunner` that has recorded its forward pass."""

    model: nn.Module
    modules: Modules
    num_layers: int
    calls: dict[int, LayerCall]
    upcaster: Upcaster

    def run_forward(self) -> Tensor: ...


class _LastLayerReached(BaseException):
    """Ends a forward pass early. A model's own `except Exception` does not catch it."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def layer_backward(
    port: _Port, index: int, hidden: Tensor, output_gradient: Tensor, backward: BackwardPass
) -> Tensor | None:
    """Run a layer as the model called it, and return the gradient of `hidden`."""
    _, layer = port.modules.layers[index]

    def forward(hidden: Tensor) -> Tensor:
        result = port.calls[index].snapshot(port.model).repeat(layer, hidden)
        while isinstance(result, tuple | list):
            result = result[0]
        return result

    return _run(port.model, layer.parameters(), forward, hidden, output_gradient, backward)


def embed_backward(port: _Port, output_gradient: Tensor, backward: BackwardPass) -> None:
    """Run the model up to its last layer, with every layer passing its input on.

    So this also finds a gradient that the model stops or scales between two layers.
    """

    def pass_on(index: int, *args: Any, **kwargs: Any) -> Any:
        call = port.calls[index]._replace(args=args, kwargs=kwargs)
        if index == port.num_layers - 1:
            raise _LastLayerReached(call.hidden)
        return _with_hidden(call.result, call.hidden)

    def forward(_hidden: Tensor) -> Tensor:
        try:
            port.run_forward()
        except _LastLayerReached as reached:
            return reached.hidden
        return NO_OUTPUT

    # The head does not run, and is too large to upcast for nothing.
    head = getattr(port.model, "lm_head", None)
    parameters = _parameters_outside(port, head if isinstance(head, nn.Module) else None)
    with port.upcaster.upcast(parameters), ExitStack() as stack:
        for index, (_, layer) in enumerate(port.modules.layers):
            stack.enter_context(patches.replace_forward(layer, partial(pass_on, index)))
        _run(port.model, parameters, forward, NO_OUTPUT, output_gradient, backward)


def head_backward(
    port: _Port, hidden: Tensor, logits_gradients: LogitsGradients, backward: BackwardPass
) -> Tensor | None:
    """Run the model with `hidden` as its last layer's output, and return the gradient of that."""
    last_output = hidden
    output_gradient = torch.cat([gradient for _, gradient in logits_gradients], dim=-1)

    def skip_layer(index: int, *_args: Any, **_kwargs: Any) -> Any:
        call = port.calls[index]
        # The model gets a copy, since it may change it in place.
        output = last_output.to(call.hidden.device, copy=True).reshape(call.hidden.shape)
        is_last = index == port.num_layers - 1
        return _with_hidden(call.result, output if is_last else output.detach())

    def forward(hidden: Tensor) -> Tensor:
        nonlocal last_output
        last_output = hidden
        # The port may have more padding in its vocabulary than the original.
        return port.run_forward()[..., : output_gradient.shape[-1]]

    parameters = _parameters_outside(port, None)
    with port.upcaster.in_float32(skip_layer):
        return _run(port.model, parameters, forward, hidden, output_gradient, backward)


def _run(
    model: nn.Module,
    parameters: Iterable[nn.Parameter],
    forward: Callable[[Tensor], Tensor],
    hidden: Tensor,
    output_gradient: Tensor,
    backward: BackwardPass,
) -> Tensor | None:
    wanted = set(parameters)
    every = list(model.named_parameters(remove_duplicate=False))
    named = [(name, parameter) for name, parameter in every if parameter in wanted]
    # Freezing a whole model is a common way to prepare it for inference, and is no fault.
    is_for_inference = not any(parameter.requires_grad for _, parameter in every)
    return backward.run(forward, hidden, output_gradient, named, unfreeze=is_for_inference)


def _parameters_outside(port: _Port, skipped: nn.Module | None) -> list[nn.Parameter]:
    """Return the parameters of all modules but the layers and `skipped`."""
    left_out = set(skipped.modules()) if skipped else set()
    for _, layer in port.modules.layers:
        left_out.update(layer.modules())
    modules = [module for module in port.model.modules() if module not in left_out]
    return [parameter for module in modules for parameter in module.parameters(recurse=False)]


def _with_hidden(result: Any, hidden: Tensor) -> Any:
    """Return what a layer returned, with other hidden states in it."""
    if not isinstance(result, tuple | list):
        return hidden
    values = [_with_hidden(result[0], hidden), *result[1:]]
    return result._make(values) if hasattr(result, "_make") else type(result)(values)
