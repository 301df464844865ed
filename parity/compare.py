"""Run two models side by side, from the embeddings to the logits, and compare every output.

The candidate runs each stage twice. The *isolated* run gives it the original's input, and shows
which stage is wrong. The *full* run gives it its own input, and shows what a user would get.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.parity.checks.base import Check, Comparison, HeadPair, LayerPair
from olmo_hybrid.parity.checks.between_layers import check_input
from olmo_hybrid.parity.checks.noise import check_accumulated_error
from olmo_hybrid.parity.checks.outputs import Tolerances, output_finding
from olmo_hybrid.parity.checks.sublayers import isolate_sublayers
from olmo_hybrid.parity.difference import Difference
from olmo_hybrid.parity.failures import ModelRunError
from olmo_hybrid.parity.results import Finding, OutputComparison, OutputsResult
from olmo_hybrid.parity.runners.base import (
    FIRST_INPUT,
    NO_OUTPUT,
    NORMED,
    Batch,
    LayerOutput,
    LayerRunner,
    ModelRunner,
)
from olmo_hybrid.parity.runners.routing import (
    Routing,
    replay_routing,
    replay_ties,
    stack_overrides,
)

_MAX_TOKENS_TO_STACK = 512


class _Hidden(NamedTuple):
    """Each model's own hidden states between two stages."""

    original: Tensor
    candidate: Tensor


def compare(
    original: ModelRunner,
    candidate: ModelRunner,
    batch: Batch,
    checks: Sequence[Check],
    *,
    tolerances: Tolerances,
    mappings: Sequence[WeightMapping] | None = None,
    load_findings: Sequence[Finding] = (),
    progress: Progress | None = None,
) -> Comparison:
    """Compare two models' outputs on a batch, and run further checks along the way.

    If the candidate cannot run, the returned comparison has the `error` and the `results` so far.

    Args:
        original: The model that is taken to be right.
        candidate: The model to check.
        batch: The input of both.
        checks: What to verify besides the outputs. They are called in this order.
        tolerances: How far the outputs may differ.
        mappings: From the original's weights to the candidate's. Without them, checks that need
            them report that they did not run.
        load_findings: What went wrong when the candidate was loaded, for checks to consider.
        progress: Called after each layer.
    """
    comparison = Comparison(
        original, candidate, batch, tolerances, mappings, progress, load_findings
    )
    num_steps = original.num_layers + 1
    try:
        for check in checks:
            comparison.add(check.before_layers(comparison))
        hidden = _compare_embeddings(comparison)

        for index in range(original.num_layers):
            comparison.add(check_input(comparison, index))
            hidden = _compare_layer(comparison, index, hidden, checks)
            if progress:
                progress("Comparing", index + 1, num_steps)

        comparison.add(check_input(comparison, original.num_layers))
        _compare_head(comparison, hidden, checks)
        if progress:
            progress("Comparing", num_steps, num_steps)

        for check in checks:
            comparison.add(check.finish(comparison))
        comparison.add(check_accumulated_error(comparison))
        # The outputs count as checked only now that all of them are.
        comparison.add(OutputsResult("function", unpaired=comparison.unpaired))
    except ModelRunError as error:
        comparison.error = error
    return comparison


def _compare_embeddings(comparison: Comparison) -> _Hidden:
    """Compare the embeddings, and return each model's input to its first layer."""
    expected = comparison.original.embed(comparison.batch)
    actual = comparison.full_pass.embed(comparison.batch)
    outputs = [_compare_output(comparison, "embeddings", None, expected.rows, actual.rows)]
    if expected.hidden is not None and actual.hidden is not None:
        hidden = _Hidden(expected.hidden, actual.hidden)
        is_scaled = not (
            torch.equal(expected.hidden, expected.rows) and torch.equal(actual.hidden, actual.rows)
        )
        if is_scaled:
            outputs.append(_compare_output(comparison, FIRST_INPUT, None, *hidden))
    else:
        # A recording may lack that input. Both models then start from the one that is known.
        known = expected.hidden if expected.hidden is not None else actual.hidden
        first_input = expected.rows if known is None else known
        hidden = _Hidden(first_input, first_input)
    comparison.add(_stage_result(outputs))
    return hidden


def _compare_layer(
    comparison: Comparison, index: int, hidden: _Hidden, checks: Sequence[Check]
) -> _Hidden:
    """Load one layer of each model, compare their outputs, and return those outputs."""
    recorded_pass = comparison.candidate.recorded_pass
    with ExitStack() as stack:
        original = stack.enter_context(comparison.original.layer(index))
        candidate = stack.enter_context(comparison.candidate.layer(index))
        expected = original.run(hidden.original)
        if recorded_pass:
            isolated = candidate.run(hidden.original, replay_ties(expected.routing))
            full = stack.enter_context(recorded_pass.layer(index)).run(hidden.candidate)
        else:
            may_stack = _can_isolate(comparison) and (
                comparison.batch.num_tokens <= _MAX_TOKENS_TO_STACK
            )
            isolated, full = _run_twice(candidate, hidden, expected.routing, may_stack=may_stack)

        names = expected.names(index)
        comparison.output_names.append(names)
        outputs = {}
        for role, value in expected.by_role().items():
            full_value = full.by_role().get(role, NO_OUTPUT)
            isolated_value = isolated.by_role().get(role, NO_OUTPUT)
            output = _compare_output(
                comparison, names[role], index, value, full_value, isolated_value
            )
            if output is not None:
                outputs[role] = output

        mappings = comparison.mappings_of(index)
        pair = LayerPair(index, original, candidate, hidden.original, expected, outputs, mappings)
        isolate_sublayers(pair, comparison.tolerances)
        comparison.add(_stage_result(list(outputs.values())))
        for check in checks:
            comparison.add(check.after_layer(comparison, pair))
    return _Hidden(expected.hidden, full.hidden)


def _run_twice(
    layer: LayerRunner, hidden: _Hidden, routing: Routing | None, *, may_stack: bool
) -> tuple[LayerOutput, LayerOutput]:
    """Return the outputs of the isolated run and of the full run of the candidate's layer.

    The isolated run checks the router. The full run then reuses the original's choice of experts,
    so that accumulated rounding error cannot change it.
    """
    isolated_override = replay_ties(routing)
    full_override = replay_routing(routing)
    if torch.equal(hidden.original, hidden.candidate):
        output = layer.run(hidden.original, isolated_override)
        return output, output
    if not may_stack:
        isolated = layer.run(hidden.original, isolated_override)
        return isolated, layer.run(hidden.candidate, full_override)
    # Stacked in one batch, the two runs need only one pass over the weights.
    stacked = layer.run(torch.cat(hidden), stack_overrides(isolated_override, full_override))
    isolated_values = {}
    full_values = {}
    for role, value in stacked.by_role().items():
        isolated_values[role], full_values[role] = value.chunk(2)
    return LayerOutput.from_roles(isolated_values), LayerOutput.from_roles(full_values)


def _compare_head(comparison: Comparison, hidden: _Hidden, checks: Sequence[Check]) -> None:
    """Compare the final norm's outputs, and then the logits."""
    normed = _Hidden(
        comparison.original.final_norm(hidden.original),
        comparison.full_pass.final_norm(hidden.candidate),
    )
    isolated = comparison.candidate.final_norm(hidden.original)
    output = _compare_output(comparison, NORMED, None, normed.original, normed.candidate, isolated)
    comparison.add(_stage_result([output]))
    for check in checks:
        comparison.add(check.before_head(comparison, normed.original))

    # The head is large, so its isolated run is made only to locate a failure.
    can_isolate = _can_isolate(comparison) and isolated is not NO_OUTPUT
    isolate = can_isolate and comparison.has_failed("function")
    logits = _compare_logits(comparison, normed, checks, isolate=isolate)
    if can_isolate and not isolate and not logits.passed:
        logits = _compare_logits(comparison, normed, checks=[], isolate=True)
    comparison.add(_stage_result([logits]))


def _compare_logits(
    comparison: Comparison, normed: _Hidden, checks: Sequence[Check], *, isolate: bool
) -> OutputComparison:
    """Compare the logits, one row chunk of the heads at a time."""
    num_tokens = comparison.batch.num_tokens
    recorded_pass = comparison.candidate.recorded_pass
    full = Difference(num_tokens)
    isolated = Difference(num_tokens) if isolate else None
    for tokens, shared_tokens in comparison.row_chunks(num_tokens):
        # The padding is read too, because reading the last rows verifies the tensor's checksum.
        original = comparison.original.head(tokens)
        if not shared_tokens:
            continue
        expected = original.logits(normed.original).flatten(0, 1)[:, : len(shared_tokens)]
        candidate = comparison.candidate.head(shared_tokens)
        full_head = recorded_pass.head(shared_tokens) if recorded_pass else candidate
        actual = full_head.logits(normed.candidate)
        full.add(expected, actual)
        if isolated is not None:
            isolated.add(expected, candidate.logits(normed.original))
        for check in checks:
            check.see_head(HeadPair(shared_tokens, original, candidate, expected, actual))
    return comparison.tolerances.compare("logits", None, full, isolated)


def _compare_output(
    comparison: Comparison,
    name: str,
    layer: int | None,
    expected: Tensor,
    full: Tensor,
    isolated: Tensor = NO_OUTPUT,
) -> OutputComparison | None:
    """Compare one output. If the candidate has none of that size, note that and return None."""
    if full.numel() != expected.numel():
        comparison.unpaired.append(name)
        return None
    isolated_difference = None
    if _can_isolate(comparison) and isolated.numel() == expected.numel():
        isolated_difference = Difference.of(expected, isolated)
    full_difference = Difference.of(expected, full)
    return comparison.tolerances.compare(name, layer, full_difference, isolated_difference)


def _can_isolate(comparison: Comparison) -> bool:
    """Return whether the candidate can be given the original's input. A trace cannot."""
    candidate = comparison.candidate
    return candidate.recorded_pass is not None or candidate.live is not None


def _stage_result(outputs: Sequence[OutputComparison | None]) -> OutputsResult:
    """Return one stage's outputs, with a finding for the first that is wrong by itself."""
    compared = [output for output in outputs if output is not None]
    result = OutputsResult("function", ran=False, outputs=compared)
    for output in compared:
        if not output.own.passed:
            result.findings.append(output_finding(output, output.own))
            break
    return result
