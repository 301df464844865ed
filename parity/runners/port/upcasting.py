"""Make a 16-bit port compute in float32, without holding all of it in float32."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from olmo_hybrid.parity.runners.port.modules import Modules
from olmo_hybrid.parity.runners.transformers import patches
from olmo_hybrid.parity.runners.transformers.weights import MappedPages

LayerWrapper = Callable[..., Any]
"""Called in place of each layer, with the layer's index, its `forward`, and its arguments."""


class Upcaster:
    """Upcasts a model's parameters while they are needed, and then restores them."""

    def __init__(self, model: nn.Module, modules: Modules) -> None:
        self.model = model
        self.modules = modules
        self._pages = MappedPages(model.parameters())

    @contextmanager
    def in_float32(self, wrap_layer: LayerWrapper) -> Iterator[None]:
        """Make the model compute in float32, with `wrap_layer` called in place of each layer.

        To save memory, a layer or an untied embedding matrix is upcast only while it runs.
        """

        def run_upcast(module: nn.Module, forward: Callable, *args: Any, **kwargs: Any) -> Any:
            with self.upcast(module.parameters()):
                return forward(*args, **kwargs)

        forwards: dict[nn.Module, Callable] = {}
        for index, (_, layer) in enumerate(self.modules.layers):
            forwards[layer] = partial(wrap_layer, index, layer.forward)
        embeddings = self.modules.embeddings
        if embeddings and self._is_untied(embeddings):
            forwards[embeddings] = embeddings.forward

        other_parameters = set(self.model.parameters())
        for module in forwards:
            other_parameters -= set(module.parameters())
        with self.upcast(other_parameters), ExitStack() as stack:
            for module, forward in forwards.items():
                wrapped = partial(run_upcast, module, forward)
                stack.enter_context(patches.replace_forward(module, wrapped))
            yield

    def _is_untied(self, embeddings: nn.Module) -> bool:
        """Return whether the model has a head of its own, and nothing shares these weights."""
        if not isinstance(getattr(self.model, "lm_head", None), nn.Module):
            return False
        uses = [id(weight) for _, weight in self.model.named_parameters(remove_duplicate=False)]
        return all(uses.count(id(weight)) == 1 for weight in embeddings.parameters())

    @contextmanager
    def upcast(self, parameters: Iterable[nn.Parameter]) -> Iterator[None]:
        """Hold 16-bit parameters in float32 for the length of a `with` block."""
        stored_data = {
            parameter: parameter.data
            for parameter in parameters
            if parameter.dtype in (torch.bfloat16, torch.float16)
        }
        try:
            for parameter, data in stored_data.items():
                parameter.data = data.float()
            yield
        finally:
            for parameter, data in stored_data.items():
                parameter.data = data
            self._pages.release()
