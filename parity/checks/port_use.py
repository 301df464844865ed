"""Run a port in the ways that its users will, and compare with the original on each row alone.

A port may lack a use: it has no such method or argument, or raises `NotImplementedError`. That is
recorded, and is no fault. Wrong logits are a fault, and so is any other error.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.convert.metadata.generation_settings import trained_length
from olmo_hybrid.convert.settings.values import LENGTH
from olmo_hybrid.convert.source import HfSource, NativeSource
from olmo_hybrid.parity.checks.base import Comparison
from olmo_hybrid.parity.checks.noise import check_accumulated_error
from olmo_hybrid.parity.difference import Difference
from olmo_hybrid.parity.failures import ModelRunError, NotSupportedError
from olmo_hybrid.parity.models import ModelAndInput
from olmo_hybrid.parity.options import DEFAULT_LENGTH
from olmo_hybrid.parity.results import (
    GENERATE,
    Diagnosis,
    Finding,
    GenerationResult,
    NoiseResult,
    OutputComparison,
    Use,
    UseResult,
)
from olmo_hybrid.parity.runners.base import Batch, ModelRunner, run_layers
from olmo_hybrid.parity.runners.port.calls import (
    ExpertReplay,
    cached_logits,
    forward_logits,
    generated_logits,
)
from olmo_hybrid.parity.runners.port.runner import PortRunner
from olmo_hybrid.parity.runners.routing import TIE, Routing

MAX_CONTEXT = 2048
_RIGHT_PADDING = "right padding"
_LEFT_PADDING = "left padding"
_MIN_ROW_LENGTH = 16
# If a router that cannot be replayed breaks a tie the other way, other tokens are tried.
_MAX_ATTEMPTS = 3
# A relative error above this is a fault, so float32 noise need not be measured.
_BEYOND_NOISE = 0.1

_FIX_BATCH = "Look for a reshape, index or reduction that crosses the batch dimension."
_FIX_PADDING = "Apply attention_mask in every mixer, convolutions included."
_FIX_CACHE = (
    "Keep every layer's state in the cache and continue its positions, or set use_cache to false "
    "in generation_config.json and return no cache."
)
_FIX_CONTEXT = "Check RoPE and its scaling, sliding windows, and tables of a fixed size."


@dataclass(frozen=True, eq=False)
class _Row:
    """What the original computes for one row of tokens. Each tensor has one entry per token."""

    input_ids: Tensor
    normed: Tensor
    experts: list[Tensor | None]
    has_tie: Tensor
    """Whether some router's choice for the token could go either way."""


@dataclass(frozen=True, eq=False)
class _Scenario:
    """One way to call the port."""

    name: str
    call: Callable[[nn.Module, Batch, ExpertReplay], Tensor]
    fix: str
    positions: Tensor
    """For each place in the batch, the index of its token in that row."""
    is_token: Tensor
    """False where the token serves as padding."""
    is_optional: bool = True


class _Rows:
    """Seeded random rows. The original runs once on each, and only when it is asked for."""

    def __init__(self, original: ModelRunner, vocab_size: int) -> None:
        self._original = original
        self._vocab_size = vocab_size
        self._rows: dict[tuple[int, int], _Row] = {}

    def for_scenario(self, scenario: _Scenario, attempt: int) -> list[_Row]:
        num_rows, length = scenario.positions.shape
        rows = []
        for seed in range(attempt * num_rows, (attempt + 1) * num_rows):
            if (seed, length) not in self._rows:
                self._rows[seed, length] = self._run_original(seed, length)
            rows.append(self._rows[seed, length])
        return rows

    def _run_original(self, seed: int, length: int) -> _Row:
        generator = torch.Generator().manual_seed(seed)
        input_ids = torch.randint(self._vocab_size, (length,), generator=generator)
        experts: list[Tensor | None] = []
        has_tie = torch.zeros(length, dtype=torch.bool)
        for _, output in run_layers(self._original, Batch.from_ids(input_ids[None])):
            experts.append(output.routing.chosen if output.routing else None)
            if output.routing:
                has_tie |= _ties(output.routing)
        return _Row(input_ids, self._original.final_norm(output.hidden)[0], experts, has_tie)


def check_port_use(comparison: Comparison, port: PortRunner, source: ModelAndInput) -> UseResult:
    """Check a port on batches, with padding, with its cache and at its context length.

    Args:
        comparison: The finished comparison of the two models on one row.
        port: The port.
        source: The original's files.
    """
    if comparison.has_failed("function"):
        # A model that is already wrong would fail here for the same reason.
        return UseResult("use", ran=False)
    result = UseResult("use")
    row_length = max(min(comparison.batch.num_tokens, DEFAULT_LENGTH), _MIN_ROW_LENGTH)
    scenarios = _short_scenarios(row_length)
    context_length = _context_length(port.model, source)
    if context_length is None:
        result.notes.append(f"No {CONFIG} gives a context length, so that was not checked.")
    else:
        result.context_length = min(context_length, MAX_CONTEXT)
        scenarios.append(_long_scenario(result.context_length))

    rows = _Rows(comparison.original, source.used_vocab_size)
    for done, scenario in enumerate(scenarios, 1):
        result.uses.append(_check_scenario(comparison, port, scenario, rows, result))
        if comparison.progress:
            comparison.progress("Checking ordinary use", done, len(scenarios))

    unsupported = {use.name for use in result.uses if use.status == "not supported"}
    if {_RIGHT_PADDING, _LEFT_PADDING} <= unsupported:
        result.unchecked.append(
            "It cannot take a padded batch, which evaluation and training need. Add an "
            "attention_mask argument to its forward, and apply it in every mixer."
        )
    return result


def _short_scenarios(length: int) -> list[_Scenario]:
    in_order = torch.arange(length).expand(2, -1)
    # The second row loses a third, which is not a multiple of the kernels' 64-token chunks.
    num_padding = length // 3
    row_lengths = torch.tensor([[length], [length - num_padding]])
    shifted = torch.stack([in_order[0], in_order[1].roll(num_padding)])
    unpadded = (in_order, in_order < length)
    one_row = (in_order[:1], in_order[:1] < length)
    right_padded = (in_order, in_order < row_lengths)
    left_padded = (shifted, shifted < row_lengths)
    return [
        _Scenario("a batch of different rows", forward_logits, _FIX_BATCH, *unpadded),
        _Scenario(_RIGHT_PADDING, forward_logits, _FIX_PADDING, *right_padded),
        _Scenario(_LEFT_PADDING, forward_logits, _FIX_PADDING, *left_padded),
        _Scenario("its cache", cached_logits, _FIX_CACHE, *one_row),
        _Scenario(GENERATE, generated_logits, _FIX_CACHE, *one_row),
        _Scenario(f"{GENERATE} on a padded batch", generated_logits, _FIX_PADDING, *left_padded),
    ]


def _long_scenario(length: int) -> _Scenario:
    """The config promises this length, so an error at it is a fault."""
    positions = torch.arange(length)[None]
    name = f"a context of {length} tokens"
    return _Scenario(
        name, forward_logits, _FIX_CONTEXT, positions, positions < length, is_optional=False
    )


def _context_length(model: nn.Module, source: ModelAndInput) -> int | None:
    """Return the context length that the model declares, or else the source's."""
    length = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    if LENGTH.accepts(length):
        return length
    if source.expected:
        return source.expected.settings.length
    if isinstance(source.model, NativeSource):
        return trained_length(source.model.checkpoint.experiment)
    if isinstance(source.model, HfSource):
        return source.model.model.length
    return None


def _check_scenario(
    comparison: Comparison,
    port: PortRunner,
    scenario: _Scenario,
    all_rows: _Rows,
    result: UseResult,
) -> Use:
    """Run the port in one way. Findings go into `result`."""
    for attempt in range(_MAX_ATTEMPTS):
        rows = all_rows.for_scenario(scenario, attempt)
        try:
            logits = _run_port(port, scenario, rows)
        except ModelRunError as error:
            if scenario.is_optional and isinstance(error, NotSupportedError):
                result.notes.append(f"It does not support {scenario.name}: {error}.")
                return Use(scenario.name, "not supported")
            result.fail(scenario.name, f"with {scenario.name}, {error}")
            return Use(scenario.name, "failed")
        output, fails_at_tie = _compare_logits(comparison, scenario, rows, logits)
        if not fails_at_tie:
            break

    result.outputs.append(output)
    finding = Finding("use", None, scenario.name, f"with {scenario.name}, the logits are {output}")
    if not output.passed and _is_float32_noise(comparison, rows[0], finding, output):
        output.passed = True
        result.notes.append(f"With {scenario.name}, float32 noise leaves the logits {output}.")
    if output.passed:
        return Use(scenario.name, "passed", output.max_abs)
    # Later scenarios build on earlier ones, so only the first failure points to a cause.
    if not result.findings:
        detail = f"the port is right on the plain input, but wrong with {scenario.name}"
        result.diagnoses.append(Diagnosis(None, "ordinary use", detail, scenario.fix))
    result.findings.append(finding)
    return Use(scenario.name, "failed", output.max_abs)


def _run_port(port: PortRunner, scenario: _Scenario, rows: list[_Row]) -> Tensor:
    input_ids = _arrange(scenario, [row.input_ids for row in rows])
    batch = Batch(input_ids, scenario.is_token, scenario.positions * scenario.is_token)
    experts = []
    for choices in zip(*(row.experts for row in rows), strict=True):
        experts.append(None if choices[0] is None else _arrange(scenario, list(choices)))
    return port.run_whole(scenario.call, batch, experts)


def _compare_logits(
    comparison: Comparison, scenario: _Scenario, rows: list[_Row], logits: Tensor
) -> tuple[OutputComparison, bool]:
    """Compare the logits of the batch's last columns. Also return if they first fail at a tie."""
    is_compared = scenario.is_token.clone()
    is_compared[:, : -logits.shape[1]] = False
    has_logits = is_compared[:, -logits.shape[1] :]
    normed = _arrange(scenario, [row.normed for row in rows])[is_compared]

    difference = Difference(len(normed))
    for tokens, shared_tokens in comparison.row_chunks(len(normed)):
        if shared_tokens:
            expected = comparison.original.head(tokens).logits(normed[None])
            actual = logits[..., shared_tokens.start : shared_tokens.stop][has_logits]
            difference.add(expected[0, :, : len(shared_tokens)], actual)
    output = comparison.tolerances.compare("logits", None, difference)
    output.name = scenario.name
    if output.first_position is None:
        return output, False
    has_tie = _arrange(scenario, [row.has_tie for row in rows])[is_compared]
    return output, bool(has_tie[output.first_position])


def _arrange(scenario: _Scenario, rows: list[Tensor]) -> Tensor:
    """Lay out a value of each row's tokens as the batch has them."""
    placed = [row[positions] for row, positions in zip(rows, scenario.positions, strict=True)]
    return torch.stack(placed)


def _ties(routing: Routing) -> Tensor:
    """Return, for each token, whether an expert that was not chosen is as good as a chosen one."""
    if routing.scores is None:
        return torch.zeros(len(routing.chosen), dtype=torch.bool)
    worst_chosen = routing.scores.gather(-1, routing.chosen).amin(-1)
    best_other = routing.scores.scatter(-1, routing.chosen, -torch.inf).amax(-1)
    return torch.isclose(worst_chosen, best_other, rtol=TIE, atol=0).cpu()


def _is_float32_noise(
    comparison: Comparison, row: _Row, finding: Finding, error: OutputComparison
) -> bool:
    """Return whether the original drifts as far from itself on this row, as a deep model may."""
    if not error.relative < _BEYOND_NOISE:
        return False
    suspect = (replace(finding, name="logits"), error)
    on_this_row = replace(
        comparison,
        batch=Batch.from_ids(row.input_ids[None]),
        results=[GenerationResult("use", past_tolerance=[suspect])],
    )
    return isinstance(check_accumulated_error(on_this_row), NoiseResult)
