"""Check that the activations of a float16 model fit in float16. Parity itself runs in float32."""

import threading
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from olmo_hybrid.parity.checks.base import Check, Comparison, HeadPair, LayerPair
from olmo_hybrid.parity.results import CheckResult, Diagnosis
from olmo_hybrid.parity.runners.base import NORMED
from olmo_hybrid.parity.runners.hooks import hidden_argument, hidden_result
from olmo_hybrid.parity.runners.routing import replay_ties

FLOAT16_MAX = torch.finfo(torch.float16).max
# Computing in float16 moves values a little, which may take those just below its maximum past it.
_FAIL_ABOVE = 0.98 * FLOAT16_MAX
_WARN_ABOVE = 0.5 * FLOAT16_MAX
_FIX = "Convert with --dtype bfloat16, which has the range of float32."


class _Peak(NamedTuple):
    """The largest absolute value at one place in the model."""

    value: float
    name: str
    layer: int | None


class OverflowCheck(Check):
    """Finds the largest value that enters or leaves each module and each linear map."""

    def __init__(self) -> None:
        self._peaks: list[_Peak] = []

    def after_layer(self, comparison: Comparison, pair: LayerPair) -> None:
        # The values of a wrong layer say nothing about the dtype.
        if pair.agrees and pair.candidate.module is not None:
            self._watch_layer(pair, pair.candidate.module)
        self._see(f"blocks.{pair.index}", pair.index, pair.expected.hidden)

    def before_head(self, comparison: Comparison, normed: Tensor) -> None:
        self._see(NORMED, None, normed)

    def see_head(self, pair: HeadPair) -> None:
        self._see("logits", None, pair.expected)

    def finish(self, comparison: Comparison) -> CheckResult:
        result = CheckResult("precision", ran=False)
        too_large = [peak for peak in self._peaks if peak.value > _FAIL_ABOVE]
        if too_large:
            value, name, layer = too_large[0]
            message = f"{name} reaches {value:,.0f}, and float16 ends at {FLOAT16_MAX:,.0f}"
            result.fail(name, message, layer)
            detail = "in float16 the activations become infinite, and the logits NaN"
            result.diagnoses.append(Diagnosis(layer, "float16 overflow", detail, _FIX))
        elif self._peaks:
            value, name, _ = max(self._peaks, key=lambda peak: peak.value)
            result.notes.append(
                f"{name} reaches {value:,.0f} on this input, and float16 ends at "
                f"{FLOAT16_MAX:,.0f}, so another input may overflow. {_FIX}"
            )
        return result

    def _see(self, name: str, layer: int | None, values: Tensor | None) -> None:
        if values is not None and values.is_floating_point() and values.numel() > 0:
            value = float(values.abs().max())
            if value > _WARN_ABOVE:
                self._peaks.append(_Peak(value, name, layer))

    def _watch_layer(self, pair: LayerPair, layer: nn.Module) -> None:
        """Run the candidate's layer once more, and see the values inside it."""
        running: list[str] = []
        original_linear = F.linear
        thread = threading.get_ident()

        def enter(name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
            running.append(name)
            self._see(f"the input of {name}", pair.index, hidden_argument(args, kwargs))

        def leave(_module: nn.Module, _args: Any, result: Any) -> None:
            self._see(running.pop(), pair.index, hidden_result(result))

        # Fused experts have no submodules, so only this sees their inner values.
        def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            output = original_linear(input, weight, bias)
            if threading.get_ident() == thread and running:
                self._see(running[-1], pair.index, input)
                self._see(running[-1], pair.index, output)
            return output

        with ExitStack() as stack:
            stack.enter_context(patch.object(F, "linear", linear))
            for name, module in layer.named_modules(prefix=f"blocks.{pair.index}"):
                hook = partial(enter, name)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(leave))
            pair.candidate.run(pair.hidden, replay_ties(pair.expected.routing))
