"""Run the export the ways that generation does, against the original's one full forward pass."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.errors import Refusal

from .export_model import ExportModel, LayerCall
from .findings import Finding
from .measure import Difference, Judge
from .report import Measure

_DECODED_TOKENS = 4
_MIN_LENGTH = 8


@dataclass
class Run:
    """The export's final hidden states for some positions of the input."""

    positions: Tensor
    normed: Tensor


class GenerationCheck:
    def __init__(self, export: ExportModel, input_ids: Tensor, judge: Judge) -> None:
        self._export, self._ids, self._judge = export, input_ids[0], judge
        if len(self._ids) < _MIN_LENGTH:
            raise Refusal(f"--generation needs at least {_MIN_LENGTH} tokens. Give a longer input.")
        self.failing: list[tuple[Finding, Measure]] = []
        self._outputs: list[Tensor] = []
        self._routes: list[Tensor | None] = []

    def remember(self, output: Tensor, routes: Tensor | None) -> None:
        """Keep the original's output of the next layer."""
        self._outputs.append(output[0])
        self._routes.append(None if routes is None else routes[0])

    def run(self) -> dict[str, Run]:
        """Compare every layer in each mode. The caller compares the logits, in its own pass."""
        length = len(self._ids)
        every = torch.arange(length)[None]
        prefill = length - _DECODED_TOKENS
        # A third is off the 64-token chunk edges; -1 marks padding.
        cut = length // 3
        padded = torch.cat([every, (every - cut).clamp(min=-1)])
        modes = {
            "cached decoding": every.split([prefill] + [1] * (length - prefill), dim=1),
            "prefill in two parts": every.split([cut, length - cut], dim=1),
            "left-padded batch": padded.split([length - 1, 1], dim=1),
        }
        return {mode: self._run_steps(mode, steps) for mode, steps in modes.items()}

    def _run_steps(self, mode: str, steps: tuple[Tensor, ...]) -> Run:
        device, cache = self._export.device, None
        outputs: dict[int, list[Tensor]] = defaultdict(list)
        normed = []
        for count, positions in enumerate(steps, 1):
            real, places = positions >= 0, positions.clamp(min=0)

            def visit(call: LayerCall, real: Tensor = real, places: Tensor = places) -> Tensor:
                routes = self._routes[call.index]
                call.routes = None if routes is None else routes[places]
                output = call.run(call.hidden, follow=True)["layer"]
                outputs[call.index].append(output[real])
                return output

            result: Any = self._export.forward(
                self._ids[places],
                visit,
                attention_mask=(torch.cat(steps[:count], dim=1) >= 0).long().to(device),
                position_ids=places.to(device),
                cache=cache,
                use_cache=True,
            )
            cache = result.cache
            normed.append(result.last_hidden_state[real])

        positions = torch.cat([step[step >= 0] for step in steps])
        for index, parts in outputs.items():
            name = f"blocks.{index}"
            measure = self._judge.measure(
                name, Difference.of(self._outputs[index][positions], torch.cat(parts))
            )
            if not measure.passed:
                message = (
                    f"with {mode}, {name} is off by {measure.max_abs:.1e} (relative "
                    f"{measure.relative:.1e})"
                )
                self.failing.append((Finding("generation", index, name, message), measure))
        return Run(positions, torch.cat(normed))
