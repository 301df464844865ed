"""Run one stage of a model backwards, without keeping the gradients of its weights."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdKeyDictionary

LogitsGradients = Iterable[tuple[range, Tensor]]
"""Consecutive ranges of token ids, each with the gradient of their logits."""
GradientSink = Callable[[str, Tensor, int], None]
"""Receives a weight's name, the gradient of some of its rows, and the index of the first row."""
Split = Callable[[str, Tensor], Mapping[str, Tensor]]
"""Takes a parameter's name and gradient, and returns the gradient of each weight that it fuses."""


class _StreamedView(NamedTuple):
    """What autograd keeps in place of a streamed weight, or of a view of one."""

    read: Callable[[], Tensor]
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class _StreamedWeight(torch.autograd.Function):
    """Puts a weight in the graph. Unlike a parameter, the graph does not hold on to its values."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, read: Callable[[], Tensor], report: Callable[[Tensor], None]
    ) -> Tensor:
        ctx.report = report
        return read()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.report(gradient)
        return None, None, None


class BackwardPass:
    """Computes gradients, and hands that of each weight to a sink as soon as it is known.

    It never writes a parameter's `grad`, so a model in the caller's memory stays as it was.
    """

    def __init__(self, sink: GradientSink) -> None:
        self.sink = sink
        self.frozen: set[str] = set()
        """The weights that the model itself keeps from training."""
        # Autograd only visits what leads to a tensor that it is asked about.
        self._anchor = torch.zeros((), requires_grad=True)
        self._readers = WeakIdKeyDictionary()

    def run(
        self,
        forward: Callable[[Tensor], Tensor],
        hidden: Tensor,
        output_gradient: Tensor,
        parameters: Iterable[tuple[str, Tensor]] = (),
        *,
        split: Split = lambda name, gradient: {name: gradient},
        unfreeze: bool = True,
    ) -> Tensor | None:
        """Run `forward(hidden)` and then its backward pass. Return the gradient of `hidden`.

        Args:
            forward: The stage. Its weights must stay loaded until this returns.
            hidden: The stage's input.
            output_gradient: The gradient of the stage's output.
            parameters: The weights that are in memory. A tied one is listed under each name.
            split: Names the weights within a parameter.
            unfreeze: Whether parameters that do not require a gradient get one all the same.
        """
        hidden = hidden.detach().requires_grad_()
        names_by_parameter: dict[Tensor, list[str]] = {}
        for name, parameter in parameters:
            if parameter.is_meta:
                # It stands for experts that are streamed.
                continue
            if parameter.is_floating_point() and (parameter.requires_grad or unfreeze):
                names_by_parameter.setdefault(parameter, []).append(name)
            else:
                self.frozen.update(split(name, parameter.detach()))

        with ExitStack() as stack:
            for parameter, names in names_by_parameter.items():
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_()
                stack.enter_context(parameter.register_hook(partial(self._report, names, split)))
            with torch.enable_grad():
                output = forward(hidden)
            if not output.requires_grad:
                return None
            gradients = torch.autograd.grad(
                output,
                [hidden, self._anchor, *names_by_parameter],
                output_gradient.to(output.device).reshape(output.shape),
                allow_unused=True,
            )
        return gradients[0]

    def streaming(self) -> saved_tensors_hooks:
        """Return the context in which a stage that has `streamed` weights must run.

        It turns off autograd's own check for tensors that were changed in place.
        """
        return saved_tensors_hooks(self._pack, self._unpack)

    def streamed(self, read: Callable[[], Tensor], report: Callable[[Tensor], None]) -> Tensor:
        """Return an expert's weight. It is freed after use, and read again in the backward pass.

        Args:
            read: Returns a new copy of the weight.
            report: Receives the weight's gradient.
        """
        weight = _StreamedWeight.apply(self._anchor, read, report)
        self._readers[weight] = read
        return weight

    def report_lookup(
        self, names: Iterable[str], input_ids: Tensor, gradient: Tensor | None
    ) -> None:
        """Report the embedding matrix's gradient, given that of the rows that were looked up."""
        if gradient is None:
            return
        for name in names:
            for token, row in zip(
                input_ids.flatten().tolist(), gradient.flatten(0, -2), strict=True
            ):
                self.sink(name, row[None], token)

    def _report(self, names: list[str], split: Split, gradient: Tensor) -> Tensor:
        dense = gradient.to_dense().contiguous()
        for name in names:
            for weight_name, part in split(name, dense).items():
                self.sink(weight_name, part, 0)
        if gradient.is_sparse:
            return gradient
        # Autograd keeps what a hook returns until the pass ends, and this takes no memory.
        return gradient.new_zeros(()).expand_as(gradient)

    def _pack(self, tensor: Tensor) -> Tensor | _StreamedView:
        read = self._readers.get(tensor if tensor._base is None else tensor._base)
        if read is None:
            return tensor.detach()
        return _StreamedView(read, tensor.size(), tensor.stride(), int(tensor.storage_offset()))

    def _unpack(self, saved: Tensor | _StreamedView) -> Tensor:
        if isinstance(saved, _StreamedView):
            return saved.read().as_strided(saved.size, saved.stride, saved.offset)
        return saved


def parameters_of(model: nn.Module, path: str | None) -> list[tuple[str, Tensor]]:
    """Return the parameters of the submodule at `path` by their full names, if there is one."""
    if path is None:
        return []
    return list(model.get_submodule(path).named_parameters(path, remove_duplicate=False))
