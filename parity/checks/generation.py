"""Run the candidate in the ways that generation does, and compare with the original's full pass."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from olmo_hybrid.parity.checks.base import Check, Comparison, HeadPair, LayerPair
from olmo_hybrid.parity.difference import Difference
from olmo_hybrid.parity.failures import ModelRunError
from olmo_hybrid.parity.results import CheckResult, Finding, GenerationResult
from olmo_hybrid.parity.runners.base import DECODED_TOKENS, NO_OUTPUT, Batch, LayerOutput
from olmo_hybrid.parity.runners.routing import Routing, replay_routing
from olmo_hybrid.parity.runners.transformers.runner import TransformersRunner

CACHED = "cached decoding"
_PADDING = -1


@dataclass
class _Decoding:
    """What one way of generating computed."""

    positions: Tensor
    """The positions in the input that it has outputs for."""
    layers: list[Difference] = field(default_factory=list)
    normed: Tensor = NO_OUTPUT
    """The input of the head."""
    logits: Tensor | None = None
    """In place of `normed`, from a model that ran its own decoding loop."""

    def __post_init__(self) -> None:
        self.logits_difference = Difference(len(self.positions))


class GenerationCheck(Check):
    """Checks cached decoding and, for an export, a prefill in two parts and left padding."""

    def __init__(self) -> None:
        self._expected: list[LayerOutput] = []
        self._decodings: dict[str, _Decoding] = {}

    def after_layer(self, comparison: Comparison, pair: LayerPair) -> None:
        routing = None
        if pair.expected.routing:
            routing = Routing(pair.expected.routing.chosen, scores=None)
        self._expected.append(LayerOutput(pair.expected.hidden, routing=routing))

    def before_head(self, comparison: Comparison, normed: Tensor) -> CheckResult | None:
        if comparison.has_failed("function"):
            # A model that is already wrong would fail here for the same reason.
            return None
        result = CheckResult("generation")
        try:
            self._decodings = self._generate(comparison)
        except ModelRunError as error:
            result.fail("the export", str(error), error.layer)
        return result

    def see_head(self, pair: HeadPair) -> None:
        for decoding in self._decodings.values():
            if decoding.logits is None:
                actual = pair.candidate.logits(decoding.normed)
            else:
                actual = decoding.logits[:, pair.tokens.start : pair.tokens.stop]
            decoding.logits_difference.add(pair.expected[decoding.positions], actual)

    def finish(self, comparison: Comparison) -> GenerationResult:
        # `before_head` has already said whether the check ran.
        result = GenerationResult("generation", ran=False)
        tolerances = comparison.tolerances
        for mode, decoding in self._decodings.items():
            for index, difference in enumerate(decoding.layers):
                name = f"blocks.{index}"
                error = tolerances.measure(name, difference)
                if not error.passed:
                    finding = Finding("generation", index, name, f"with {mode}, {name} is {error}")
                    result.past_tolerance.append((finding, error))
        for mode, decoding in self._decodings.items():
            logits = tolerances.compare("logits", None, decoding.logits_difference)
            logits.name = mode
            result.outputs.append(logits)
            if not logits.passed:
                message = f"with {mode}, the logits are off by {logits.max_abs:.1e}"
                finding = Finding("generation", None, "logits", message)
                result.past_tolerance.append((finding, logits))
        return result

    def _generate(self, comparison: Comparison) -> dict[str, _Decoding]:
        candidate = comparison.candidate
        ids = comparison.batch.input_ids[0]
        if isinstance(candidate, TransformersRunner):
            return {
                mode: _run_steps(candidate, ids, self._expected, steps)
                for mode, steps in _steps_by_mode(len(ids)).items()
            }
        logits = candidate.decode()
        return {CACHED: _Decoding(torch.arange(len(ids) - len(logits), len(ids)), logits=logits)}


def _steps_by_mode(length: int) -> dict[str, tuple[Tensor, ...]]:
    """Return, for each way of generating, the positions that each forward call gets."""
    positions = torch.arange(length)[None]
    # A third of the usual length is not a multiple of the kernels' 64-token chunks.
    split = length // 3
    with_padded_row = torch.cat([positions, (positions - split).clamp(min=_PADDING)])
    return {
        CACHED: positions.split([length - DECODED_TOKENS] + [1] * DECODED_TOKENS, dim=1),
        "prefill in two parts": positions.split([split, length - split], dim=1),
        "left-padded batch": with_padded_row.split([length - 1, 1], dim=1),
    }


def _run_steps(
    export: TransformersRunner, ids: Tensor, expected: list[LayerOutput], steps: tuple[Tensor, ...]
) -> _Decoding:
    """Run an export with its cache, one step at a time. `expected` has the original's layers."""
    layer_outputs: list[list[Tensor]] = [[] for _ in expected]
    normed = []
    for count, step in enumerate(steps, 1):
        is_token = step != _PADDING
        position_ids = step.clamp(min=0)
        attention_mask = torch.cat(steps[:count], dim=1) != _PADDING
        hidden = export.embed_next(Batch(ids[position_ids], attention_mask, position_ids)).hidden
        assert hidden is not None
        for index, output in enumerate(expected):
            routing = None
            if output.routing:
                routing = Routing(output.routing.chosen[position_ids.flatten()], scores=None)
            with export.layer(index) as layer:
                hidden = layer.run(hidden, replay_routing(routing)).hidden
            layer_outputs[index].append(hidden[is_token])
        normed.append(export.final_norm(hidden)[is_token])
    positions = torch.cat([step[step != _PADDING] for step in steps])
    layers = [
        Difference.of(output.hidden[0, positions], torch.cat(pieces))
        for output, pieces in zip(expected, layer_outputs, strict=True)
    ]
    return _Decoding(positions, layers, torch.cat(normed))
