"""In a layer that fails, tell the wrong sublayers from those that only get a wrong input."""

from contextlib import ExitStack
from functools import partial

from torch import Tensor

from olmo_hybrid.parity.checks.base import LayerPair
from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.difference import Difference
from olmo_hybrid.parity.results import Measure
from olmo_hybrid.parity.runners.hooks import on_input, replace_input, replace_output
from olmo_hybrid.parity.runners.routing import replay_ties


def isolate_sublayers(pair: LayerPair, tolerances: Tolerances) -> None:
    """Give each sublayer that is right on the original's input that run's figure as `isolated`.

    The whole layer keeps its figure, which covers the norms and residual connections too.
    """
    if pair.agrees or not pair.candidate.sublayers:
        return
    # Passing on the original's outputs needs nothing that a trace lacks.
    with ExitStack() as stack:
        for sublayer in pair.expected.sublayers:
            if sublayer.role in pair.candidate.sublayers:
                module = pair.candidate.sublayers[sublayer.role]
                stack.enter_context(replace_output(module, sublayer.hidden))
        right = _right_sublayers(pair, tolerances)

    # A wrong norm or residual connection still spoils an input, so replace the inputs themselves.
    if pair.original.sublayers and pair.candidate.sublayers.keys() - right.keys():
        with ExitStack() as stack:
            for role, hidden in _original_inputs(pair).items():
                if role in pair.candidate.sublayers:
                    stack.enter_context(replace_input(pair.candidate.sublayers[role], hidden))
            right |= _right_sublayers(pair, tolerances)

    # This only moves the blame. If nothing else would fail, the first figures stand.
    if any(not output.own.passed for role, output in pair.outputs.items() if role not in right):
        for role, measure in right.items():
            pair.outputs[role].isolated = measure


def _right_sublayers(pair: LayerPair, tolerances: Tolerances) -> dict[str, Measure]:
    """Run the candidate's layer, and return the error of each sublayer that agrees, by role."""
    expected = pair.expected.by_role()
    right = {}
    for sublayer in pair.candidate.run(pair.hidden, replay_ties(pair.expected.routing)).sublayers:
        output = pair.outputs.get(sublayer.role)
        if output is not None and output.isolated is not None:
            difference = Difference.of(expected[sublayer.role], sublayer.hidden)
            measure = tolerances.measure(output.name, difference, isolated=True)
            if measure.passed:
                right[sublayer.role] = measure
    return right


def _original_inputs(pair: LayerPair) -> dict[str, Tensor]:
    """Run the original's layer, and return the input of each sublayer, by role."""
    inputs = {}

    def keep(role: str, hidden: Tensor) -> None:
        inputs[role] = hidden.clone()

    with ExitStack() as stack:
        for role, module in pair.original.sublayers.items():
            stack.enter_context(on_input(module, partial(keep, role)))
        pair.original.run(pair.hidden)
    return inputs
