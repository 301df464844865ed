"""Read and replace the hidden states that go into and come out of any module."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


def hidden_argument(args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """Return the hidden states among the arguments of a module, if there are any."""
    for value in (*args[:1], kwargs.get("hidden_states"), *kwargs.values()):
        if isinstance(value, Tensor):
            return value
    return None


def hidden_result(result: Any) -> Tensor | None:
    """Return the first tensor in what a module returned, if there is one."""
    while isinstance(result, tuple | list) and result:
        result = result[0]
    return result if isinstance(result, Tensor) else None


def on_input(module: nn.Module, callback: Callable[[Tensor], None]) -> RemovableHandle:
    """Call `callback` with the module's input, for the length of a `with` block."""

    def hook(_module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        hidden = hidden_argument(args, kwargs)
        if hidden is not None:
            callback(hidden)

    return module.register_forward_pre_hook(hook, with_kwargs=True)


def replace_input(module: nn.Module, hidden: Tensor) -> RemovableHandle:
    """Give a module `hidden` in place of its input, for the length of a `with` block."""

    def hook(_module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        own = hidden_argument(args, kwargs)
        args = tuple(_replaced(value, own, hidden) for value in args)
        return args, {key: _replaced(value, own, hidden) for key, value in kwargs.items()}

    return module.register_forward_pre_hook(hook, with_kwargs=True)


def replace_output(module: nn.Module, hidden: Tensor) -> RemovableHandle:
    """Make a module return `hidden` in place of its output, for the length of a `with` block."""

    def hook(_module: nn.Module, _args: Any, result: Any) -> Any:
        own = hidden_result(result)
        if type(result) in (tuple, list):
            return type(result)(_replaced(value, own, hidden) for value in result)
        return _replaced(result, own, hidden)

    return module.register_forward_hook(hook)


def _replaced(value: Any, old: Tensor | None, new: Tensor) -> Any:
    """Return a copy of `new` if `value` is `old` and has the same size, and otherwise `value`."""
    if old is None or value is not old or old.numel() != new.numel():
        return value
    return new.reshape(old.shape).to(old, copy=True)
