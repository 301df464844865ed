"""Record what modules output during one call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn


@contextmanager
def recording(
    modules: Mapping[str, nn.Module], kept: Callable[[Any], Any] = lambda output: output
) -> Iterator[dict[str, Any]]:
    outputs: dict[str, Any] = {}

    def keep(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        outputs[name] = kept(output)

    with ExitStack() as stack:
        for name, module in modules.items():
            # First in line, so that it sees the module's own output and not another hook's.
            stack.enter_context(module.register_forward_hook(partial(keep, name), prepend=True))
        yield outputs
