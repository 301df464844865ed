"""Compare the projections, convolutions, norms and gates inside a failing layer."""

from collections import defaultdict

import torch
from torch import Tensor

from olmo_hybrid.convert.weights.mapping import TensorSlice
from olmo_hybrid.convert.weights.transforms import Chain
from olmo_hybrid.parity.checks.base import Check, Comparison, LayerPair
from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.difference import Difference
from olmo_hybrid.parity.results import DiagnosisResult, OutputComparison
from olmo_hybrid.parity.runners.routing import replay_ties
from olmo_hybrid.parity.runners.weights import transformed

_MAX_LAYERS_COMPARED = 4


class SubmoduleCheck(Check):
    """Shows which submodules go wrong in the first failing layers. It names no causes."""

    def __init__(self) -> None:
        self._num_layers_compared = 0

    def after_layer(self, comparison: Comparison, pair: LayerPair) -> DiagnosisResult:
        result = DiagnosisResult("diagnosis")
        if not pair.agrees and self._num_layers_compared < _MAX_LAYERS_COMPARED:
            self._num_layers_compared += 1
            result.inside = compare_submodules(pair, comparison.tolerances)
        return result


def compare_submodules(pair: LayerPair, tolerances: Tolerances) -> list[OutputComparison]:
    """Compare the output of each submodule, in the order in which the original runs them.

    A module's output channels are its weight's rows, so the mappings of the weights also say which
    outputs belong together.

    Args:
        pair: The layer in both models.
        tolerances: What counts as agreement.
    """
    original_outputs = pair.original.parts(pair.hidden)
    if not original_outputs:
        return []
    candidate_outputs = pair.candidate.parts(pair.hidden, replay_ties(pair.expected.routing))
    num_tokens = pair.hidden.shape[1]

    expected_pieces: dict[str, list[Tensor]] = defaultdict(list)
    actual_pieces: dict[str, list[Tensor]] = defaultdict(list)
    for mapping in pair.mappings:
        name = mapping.source.name.removesuffix(".weight")
        hf_name = mapping.target.name.removesuffix(".weight")
        if not isinstance(original_outputs.get(name), Tensor) or hf_name not in candidate_outputs:
            continue
        # In a port's transposed weight, the rows are not the output channels.
        if mapping.source.columns or mapping.target.columns:
            continue
        # Only a transform that reorders a weight's rows also reorders the module's outputs.
        reordering = Chain(tuple(step for step in mapping.transform.steps if step.row_group > 1))
        expected = _select_channels(original_outputs[name], mapping.source, num_tokens)
        expected = transformed(reordering, expected.T).T
        actual = _select_channels(candidate_outputs[hf_name], mapping.target, num_tokens)
        if expected.shape == actual.shape:
            expected_pieces[name].append(expected)
            actual_pieces[name].append(actual)

    comparisons = []
    for name in original_outputs:
        if name in expected_pieces:
            expected = torch.cat(expected_pieces[name], dim=-1)
            actual = torch.cat(actual_pieces[name], dim=-1)
            comparisons.append(
                tolerances.compare(name, pair.index, Difference.of(expected, actual))
            )
    return comparisons


def _select_channels(output: Tensor, rows: TensorSlice, num_tokens: int) -> Tensor:
    """Return the output channels that these rows of the module's weight produce."""
    output = output.reshape(num_tokens, -1)
    if output.shape[1] != rows.shape[0]:
        # A norm that is applied to each head has more output channels than weights.
        return output
    return output[:, rows.start : rows.stop]
