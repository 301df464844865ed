"""Compare the gradients of each stage's input and weights.

Both models get the original's input to the stage, and the same seeded gradient for its output.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.convert.weights.transforms import Chain
from olmo_hybrid.parity.checks.base import Check, Comparison, LayerPair
from olmo_hybrid.parity.checks.gradient_causes import explain_gradients
from olmo_hybrid.parity.checks.gradient_sketch import (
    GradientDifference,
    Sketches,
    pair_equal_weights,
)
from olmo_hybrid.parity.checks.noise import NOISE_MULTIPLE
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_model
from olmo_hybrid.parity.results import CheckResult, Diagnosis, GradientComparison, GradientsResult
from olmo_hybrid.parity.runners.backward import BackwardPass
from olmo_hybrid.parity.runners.base import NO_OUTPUT, ModelRunner, Weights
from olmo_hybrid.parity.runners.port.runner import PortRunner
from olmo_hybrid.parity.runners.routing import Routing, RoutingRecorder, replay_routing

_EPSILON = torch.finfo(torch.float32).eps
_NUM_NOISY_RUNS = 2

_Backward = Callable[[Tensor, BackwardPass], Tensor | None]
"""Runs a stage of one model on an input, and returns the gradient of that input."""


@dataclass
class _Gradients:
    """What one backward pass of a stage gave."""

    input: Tensor | None
    sketches: dict[int, Tensor]
    frozen: set[str]


@dataclass
class _Stage:
    """The embeddings, a layer, or the final norm with the head."""

    name: str
    layer: int | None
    hidden: Tensor
    """The original's input. The embeddings have none."""
    mappings: Sequence[WeightMapping]
    original: _Backward
    candidate: _Backward

    @property
    def input_name(self) -> str:
        return f"the input of {self.name}"


class GradientsCheck(Check):
    """Compares gradients stage by stage. Without mappings, it compares only those of the inputs."""

    def __init__(self) -> None:
        if torch.is_inference_mode_enabled():
            raise Refusal(
                "invalid_usage",
                "Gradients cannot be computed in inference mode.",
                "Call parity outside torch.inference_mode().",
            )
        self._last_hidden = NO_OUTPUT

    def after_layer(self, comparison: Comparison, pair: LayerPair) -> CheckResult | None:
        self._last_hidden = pair.expected.hidden
        if "layer" not in pair.outputs:
            raise Refusal(
                "module_not_found",
                f"--gradients needs the model's layers, and layer {pair.index} was not found.",
                "Name them with --module layers=NAME, or drop --gradients.",
            )
        if not pair.agrees:
            # The gradients of a wrong layer would fail for the same reason.
            return None
        output_gradient = _seeded_normal(pair.hidden.shape, pair.index)
        routing = _use_every_expert(pair.expected.routing)
        recorder = RoutingRecorder(replay_routing(routing))

        def candidate(hidden: Tensor, backward: BackwardPass) -> Tensor | None:
            override = recorder if routing else None
            return pair.candidate.backward(hidden, output_gradient, backward, override)

        def original(hidden: Tensor, backward: BackwardPass) -> Tensor | None:
            # A port's router may be out of our reach. Both then keep their own choice of experts.
            followed = recorder.routing
            if routing and followed and torch.equal(followed.chosen.cpu(), routing.chosen.cpu()):
                override = replay_routing(routing)
            else:
                override = replay_routing(pair.expected.routing)
            return pair.original.backward(hidden, output_gradient, backward, override)

        name = f"blocks.{pair.index}"
        stage = _Stage(name, pair.index, pair.hidden, pair.mappings, original, candidate)
        return _compare_stage(comparison, stage, pair.original.weights)

    def finish(self, comparison: Comparison) -> CheckResult | None:
        if comparison.has_failed("function"):
            return None
        weights = comparison.original.outer_weights()
        for stage in (_embeddings_stage(comparison), _head_stage(comparison, self._last_hidden)):
            comparison.add(_compare_stage(comparison, stage, weights))

        result = CheckResult("gradients")
        if not comparison.mappings:
            result.notes.append(
                "Only the gradients of the layers' inputs were compared. Those of the weights were "
                "not, because the two models' weights could not be paired."
            )
        padding_idx = comparison.candidate.padding_idx
        pad_token_id = comparison.candidate.pad_token_id
        if padding_idx is not None and pad_token_id not in (None, padding_idx):
            message = (
                f"the embedding of token {padding_idx} gets no gradient, because it is the "
                f"padding_idx, but the padding token is {pad_token_id}"
            )
            result.fail("embeddings", message)
            fix = "Give the embeddings the config's pad_token_id, or no padding_idx."
            result.diagnoses.append(Diagnosis(None, "missing gradient", message, fix))
        elif padding_idx is not None:
            result.notes.append(
                f"The embedding of token {padding_idx} was left out of the gradients. It is the "
                "padding_idx, which transformers does not train, although OLMo-core does."
            )
        return result


def _embeddings_stage(comparison: Comparison) -> _Stage:
    batch = comparison.batch
    shape = (*batch.input_ids.shape, comparison.original.hidden_size)
    output_gradient = _seeded_normal(shape, comparison.original.num_layers)
    for runner in (comparison.original, comparison.candidate):
        if runner.padding_idx is not None:
            output_gradient[batch.input_ids == runner.padding_idx] = 0

    def run(runner: ModelRunner, _hidden: Tensor, backward: BackwardPass) -> None:
        runner.embed_backward(batch, output_gradient, backward)

    original = partial(run, comparison.original)
    candidate = partial(run, comparison.candidate)
    return _Stage("embeddings", None, NO_OUTPUT, comparison.mappings_of(None), original, candidate)


def _head_stage(comparison: Comparison, last_hidden: Tensor) -> _Stage:
    def logits_gradients() -> Iterator[tuple[range, Tensor]]:
        for _, tokens in comparison.row_chunks(comparison.batch.num_tokens):
            if tokens:
                yield tokens, _seeded_normal((*last_hidden.shape[:-1], len(tokens)), tokens.stop)

    def run(runner: ModelRunner, hidden: Tensor, backward: BackwardPass) -> Tensor | None:
        return runner.head_backward(hidden, logits_gradients(), backward)

    original = partial(run, comparison.original)
    candidate = partial(run, comparison.candidate)
    return _Stage("lm_head", None, last_hidden, comparison.mappings_of(None), original, candidate)


def _compare_stage(
    comparison: Comparison, stage: _Stage, source_weights: Weights | None
) -> GradientsResult:
    """Run a stage of both models backwards. Only `finish` says that the whole check has run."""
    result = GradientsResult("gradients", ran=False)
    rtol = comparison.tolerances.rtol
    try:
        actual = _run_candidate(comparison, stage)
    except ModelRunError as error:
        result.fail(stage.name, f"in {stage.name}, {error}", stage.layer)
        return result
    expected = _run_original(stage, stage.hidden)
    if isinstance(comparison.candidate, PortRunner) and source_weights:
        actual.sketches = pair_equal_weights(
            stage.mappings, source_weights, expected.sketches, actual.sketches, rtol
        )
    differences = _differences(stage, expected, actual)
    failing = {}
    for name, found in differences.items():
        # The residual stream passes most of the input's gradient on unchanged, which dilutes a
        # fault. So that gradient has the tighter tolerance, as a layer's output has.
        tolerance = comparison.tolerances.isolated_rtol if name == stage.input_name else rtol
        # Written so that NaN fails.
        if not found.relative < tolerance:
            failing[name] = found

    noise = _only_noise(stage, expected, differences, failing) if failing else []
    noise = [name for name in noise if name not in actual.frozen]
    for name in noise:
        del failing[name]
    if failing:
        result.findings, diagnosis = explain_gradients(stage.layer, failing, actual.frozen, rtol)
        result.diagnoses.append(diagnosis)

    errors = {name: found.relative for name, found in differences.items() if name not in noise}
    input_error = errors.pop(stage.input_name, None)
    result.stages.append(
        GradientComparison(stage.name, stage.layer, not failing, input_error, errors, noise)
    )
    return result


def _run_candidate(comparison: Comparison, stage: _Stage) -> _Gradients:
    sketches = Sketches(map(comparison.candidate.mapping_to_original, stage.mappings))
    backward = BackwardPass(sketches.add)
    with errors_blame_model("its backward pass cannot run", stage.layer):
        input_gradient = stage.candidate(stage.hidden, backward)
    return _Gradients(input_gradient, sketches.by_position, backward.frozen)


def _run_original(stage: _Stage, hidden: Tensor) -> _Gradients:
    sketches = Sketches(
        replace(mapping, target=mapping.source, transform=Chain()) for mapping in stage.mappings
    )
    backward = BackwardPass(sketches.add)
    return _Gradients(stage.original(hidden, backward), sketches.by_position, backward.frozen)


def _differences(
    stage: _Stage, expected: _Gradients, actual: _Gradients
) -> dict[str, GradientDifference]:
    """Return the difference of each gradient that either pass made, by the candidate's names."""
    differences: dict[str, GradientDifference] = defaultdict(GradientDifference)
    for position in expected.sketches | actual.sketches:
        target = stage.mappings[position].target
        differences[target.name].add(
            expected.sketches.get(position), actual.sketches.get(position), target.size
        )
    if expected.input is not None:
        differences[stage.input_name].add(expected.input, actual.input, expected.input.numel())
    return dict(differences)


def _only_noise(
    stage: _Stage,
    expected: _Gradients,
    differences: dict[str, GradientDifference],
    failing: dict[str, GradientDifference],
) -> list[str]:
    """Return the gradients that are past the tolerance only through float32 rounding.

    Some gradients are zero in exact arithmetic, such as that of a key bias without RoPE, and no
    relative tolerance fits those. So the original runs again with its input changed in the last
    bit, which shows how much of each gradient is rounding error.
    """
    drift: dict[str, float] = defaultdict(float)
    for seed in range(_NUM_NOISY_RUNS):
        # Negative seeds keep the noise independent of the output's gradient.
        noise = _seeded_normal(stage.hidden.shape, -1 - seed).to(stage.hidden.device)
        noisy = _run_original(stage, stage.hidden + stage.hidden * noise * _EPSILON)
        for name, found in _differences(stage, expected, noisy).items():
            drift[name] = max(drift[name], found.error)

    # A gradient that happens to cancel exactly in the original shows no drift. The other model's
    # rounding error is then compared with the last bit of a usual gradient in this stage.
    mean_squares = sorted(
        found.squared_expected / found.num_values for found in differences.values()
    )
    usual_mean_square = mean_squares[len(mean_squares) // 2]
    names = []
    for name, found in failing.items():
        last_bit = _EPSILON * math.sqrt(usual_mean_square * found.num_values)
        if found.error <= NOISE_MULTIPLE * max(drift[name], last_bit):
            names.append(name)
    return names


def _use_every_expert(routing: Routing | None) -> Routing | None:
    """Return the routing with a token moved to each idle expert, so that it has a gradient."""
    if routing is None or routing.scores is None:
        return routing
    chosen = routing.chosen.flatten().tolist()
    counts = torch.bincount(torch.tensor(chosen), minlength=routing.scores.shape[-1]).tolist()
    idle = [expert for expert, count in enumerate(counts) if count == 0]
    for slot, expert in enumerate(chosen):
        if idle and counts[expert] > 1:
            counts[expert] -= 1
            chosen[slot] = idle.pop()
    return Routing(routing.chosen.new_tensor(chosen).view_as(routing.chosen), scores=None)


def _seeded_normal(shape: Sequence[int], seed: int) -> Tensor:
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed))
