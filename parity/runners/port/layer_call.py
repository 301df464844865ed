"""Keep the arguments that a port gave a layer, so that the layer can be called again alone."""

from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _ShareTensors(TorchFunctionMode):
    """Makes `deepcopy` copy the objects that hold tensors, but not the tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0]
        return func(*args, **(kwargs or {}))


class LayerCall(NamedTuple):
    """The arguments that the model gave a layer, and what the layer returned."""

    args: tuple
    kwargs: dict[str, Any]
    result: Any = None

    @property
    def hidden(self) -> Tensor:
        return self.args[0] if self.args else self.kwargs[self._hidden_keyword]

    @property
    def _hidden_keyword(self) -> str:
        if "hidden_states" in self.kwargs:
            return "hidden_states"
        return next(key for key, value in self.kwargs.items() if isinstance(value, Tensor))

    def snapshot(self, model: nn.Module) -> "LayerCall":
        """Return a copy of the call that stays as it is when the layer adds to its cache."""
        shared: dict[int, Any] = {
            id(part): part for part in (*model.modules(), *model.parameters())
        }
        # Some objects cannot be copied. A cache can.
        with suppress(TypeError), _ShareTensors():
            args, kwargs = deepcopy((self.args, self.kwargs), shared)
            return LayerCall(args, kwargs, self.result)
        return self

    def repeat(self, layer: nn.Module, hidden: Tensor) -> Any:
        """Call the layer again in the same way, but with other hidden states."""
        # The layer gets a copy, since it may change its input in place.
        hidden = hidden.to(self.hidden.device, copy=True).reshape(self.hidden.shape)
        if self.args:
            return layer(hidden, *self.args[1:], **self.kwargs)
        kwargs = self.kwargs | {self._hidden_keyword: hidden}
        return layer(**kwargs)
