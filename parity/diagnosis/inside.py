"""Compare the projections, convolutions, norms and gate within one failing layer."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from olmo_hybrid.convert.weights.mapping import TensorSlice, WeightMapping
from olmo_hybrid.convert.weights.transforms import Chain
from olmo_hybrid.parity.checks.outputs import Difference, Tolerances
from olmo_hybrid.parity.checks.routing import breaking_ties
from olmo_hybrid.parity.checks.weights import transformed
from olmo_hybrid.parity.comparison import Pair
from olmo_hybrid.parity.findings import Diagnosis, Measured, Outcome, OutputComparison

_LAYERS_OPENED = 4


class Examiner:
    """Shows where the first failing layers go wrong. It knows no causes."""

    def __init__(self, judge: Tolerances) -> None:
        self._judge, self._layers_opened = judge, 0

    def diagnose(
        self, pair: Pair, mappings: list[WeightMapping], wrong_weights: list[str]
    ) -> Iterator[Outcome]:
        if not pair.agrees and self._layers_opened < _LAYERS_OPENED:
            self._layers_opened += 1
            yield from (Measured("inside", p) for p in compare_inside(pair, mappings, self._judge))

    def other_weights(self) -> Iterator[Diagnosis]:
        return iter(())


def compare_inside(
    pair: Pair, mappings: list[WeightMapping], judge: Tolerances
) -> Iterator[OutputComparison]:
    """A module's output channels are its weight's rows, so the links pair the outputs too."""
    if not (expected := pair.original.parts(pair.hidden)):
        return
    actual = pair.other.parts(pair.hidden, breaking_ties(pair.expected.routing))
    tokens = pair.hidden.shape[1]
    pairs: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for mapping in mappings:
        native, hf = (
            span.name.removesuffix(".weight") for span in (mapping.source, mapping.target)
        )
        if isinstance(expected.get(native), Tensor) and hf in actual:
            # Only what moves a weight's rows moves its outputs.
            moves = Chain(tuple(step for step in mapping.transform.steps if step.row_group > 1))
            ours = transformed(moves, _channels(expected[native], mapping.source, tokens).T).T
            theirs = _channels(actual[hf], mapping.target, tokens)
            if ours.shape == theirs.shape:
                pairs[native].append((ours, theirs))
    # In the order in which the original computes them.
    for name in filter(pairs.__contains__, expected):
        ours, theirs = (torch.cat(side, dim=-1) for side in zip(*pairs[name], strict=True))
        yield judge.point(name, pair.number, Difference.of(ours, theirs))


def _channels(output: Tensor, span: TensorSlice, tokens: int) -> Tensor:
    output = output.reshape(tokens, -1)
    # A norm for each head has more output channels than gains.
    return output[:, span.start : span.stop] if output.shape[1] == span.shape[0] else output
