"""Record what modules output during one call."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn


@contextmanager
def recording(modules: Mapping[str, nn.Module]) -> Iterator[dict[str, Any]]:
    outputs: dict[str, Any] = {}

    def keep(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        outputs[name] = output

    with ExitStack() as stack:
        for name, module in modules.items():
            # First in line, so that it sees the module's own output and not another hook's.
            stack.enter_context(module.register_forward_hook(partial(keep, name), prepend=True))
        yield outputs


@contextmanager
def watching_router(router: Any, routes: Tensor | None) -> Iterator[list[Tensor]]:
    """Fills a list with the experts that a router chose, and the scores that it chose them by."""
    seen: list[Tensor] = []
    if router is None:
        yield seen
        return
    choose = router.get_top_k

    def watched(scores: Tensor) -> tuple[Tensor, Tensor]:
        weights, chosen = choose(scores) if routes is None else (scores.gather(-1, routes), routes)
        seen[:] = chosen, scores
        return weights, chosen

    with patch.object(router, "get_top_k", watched):
        yield seen
