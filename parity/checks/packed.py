"""Run the candidate on documents packed in one row, and the original on each document alone.

The candidate is called as transformers' `Trainer` calls it: with what the collator gives, with
`use_cache=False` and with no attention mask. Only then do transformers' masks keep documents apart.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.errors import join_names
from olmo_hybrid.parity.checks.base import Check, Comparison, HeadPair, LayerPair
from olmo_hybrid.parity.checks.packed_leaks import LeakFinder, MixerKind
from olmo_hybrid.parity.difference import Difference
from olmo_hybrid.parity.failures import ModelRunError
from olmo_hybrid.parity.results import Finding, OutputComparison, PackedCall, PackedResult, Packing
from olmo_hybrid.parity.runners.base import NO_OUTPUT, LayerRunner, ModelRunner
from olmo_hybrid.parity.runners.packing import collate, document_lengths
from olmo_hybrid.parity.runners.port.runner import PortRunner
from olmo_hybrid.parity.runners.routing import Routing, replay_routing
from olmo_hybrid.parity.runners.transformers.layer import TransformersLayer
from olmo_hybrid.parity.runners.transformers.patches import LayerCall
from olmo_hybrid.parity.runners.transformers.runner import TransformersRunner


class _ExpectedLayer(NamedTuple):
    """One of the original's layers, run on each document alone. The results are joined in a row."""

    number: int
    input: Tensor
    output: Tensor
    routing: Routing | None
    mixer: MixerKind


@dataclass(eq=False)
class _PackedRun:
    """The candidate's forward pass on one form of the packed row."""

    call: PackedCall
    arguments: dict[str, Any]
    """The collator's arguments other than the ids."""
    logits: Difference
    hidden: Tensor = NO_OUTPUT
    """The output of the last stage that has run."""
    diagnosed: set[MixerKind] = field(default_factory=set)


class PackedCheck(Check, ABC):
    """Runs the original and compares. A subclass runs its kind of candidate."""

    def __init__(self, *, is_stock: bool) -> None:
        self._packing = Packing(documents=[], stock_class=is_stock)
        self._result = PackedResult("packed", packing=self._packing)
        self._runs: list[_PackedRun] = []
        # If the original is an export: for each document, the arguments of each layer.
        self._document_calls: list[list[LayerCall]] = []
        self._original_hidden = NO_OUTPUT

    @abstractmethod
    def _start(self, comparison: Comparison, run: _PackedRun) -> None:
        """Prepare one of the candidate's passes."""

    @abstractmethod
    def _see_layer(self, comparison: Comparison, pair: LayerPair, expected: _ExpectedLayer) -> None:
        """Take what the original's layer gave, while the candidate's is loaded."""

    @abstractmethod
    def _run_to_head(self, comparison: Comparison, run: _PackedRun) -> None:
        """Run what is left of a pass before its logits can be read."""

    @abstractmethod
    def _logits(self, run: _PackedRun, pair: HeadPair) -> Tensor:
        """Return a pass's logits for one row chunk of the head."""

    def before_layers(self, comparison: Comparison) -> None:
        input_ids = comparison.batch.input_ids
        lengths = document_lengths(input_ids.shape[1])
        self._packing.documents = lengths
        if isinstance(comparison.original, TransformersRunner):
            for document in input_ids.split(lengths, dim=1):
                self._document_calls.append(comparison.original.layer_calls(document))
        for name, arguments in collate(input_ids, lengths).items():
            call = PackedCall(name, ["input_ids", *arguments])
            run = _PackedRun(call, arguments, Difference(input_ids.numel()))
            self._runs.append(run)
            with self._ending_on_error(run):
                self._start(comparison, run)

    def after_layer(self, comparison: Comparison, pair: LayerPair) -> None:
        if self._has_work(comparison):
            self._see_layer(comparison, pair, self._run_original(pair))

    def before_head(self, comparison: Comparison, normed: Tensor) -> None:
        if not self._has_work(comparison):
            return
        self._original_hidden = comparison.original.final_norm(self._original_hidden)
        for run in list(self._runs):
            with self._ending_on_error(run):
                self._run_to_head(comparison, run)

    def see_head(self, pair: HeadPair) -> None:
        if not self._runs:
            return
        expected = pair.original.logits(self._original_hidden)[..., : len(pair.tokens)]
        for run in self._runs:
            run.logits.add(expected, self._logits(run, pair))

    def finish(self, comparison: Comparison) -> PackedResult | None:
        if comparison.has_failed("function"):
            # A model that is already wrong would fail here for the same reason.
            return None
        result = self._result
        for run in self._runs:
            call = run.call
            call.outputs.append(comparison.tolerances.compare("logits", None, run.logits))
            result.packing.calls.append(call)
            wrong_layers = [out for out in call.outputs if out.isolated and not out.own.passed]
            if wrong_layers:
                result.findings.append(_finding(call, wrong_layers[0]))
                continue
            result.outputs += call.outputs
            for output in call.outputs:
                if not output.passed:
                    result.past_tolerance.append((_finding(call, output), output))
        result.packing.causes = list(dict.fromkeys(found.cause for found in result.diagnoses))
        return result

    def _has_work(self, comparison: Comparison) -> bool:
        if comparison.has_failed("function"):
            self._runs.clear()
        return bool(self._runs)

    def _run_original(self, pair: LayerPair) -> _ExpectedLayer:
        # An embedding does not depend on the other tokens, so the plain row's are the documents'.
        hidden = pair.hidden if pair.index == 0 else self._original_hidden
        outputs = []
        for number, document in enumerate(hidden.split(self._packing.documents, dim=1)):
            layer = pair.original
            if isinstance(layer, TransformersLayer):
                layer = layer.called_as(self._document_calls[number][pair.index])
            outputs.append(layer.run(document))
        self._original_hidden = torch.cat([output.hidden for output in outputs], dim=1)
        choices = [output.routing.chosen for output in outputs if output.routing]
        routing = Routing(torch.cat(choices), scores=None) if choices else None
        mixer = MixerKind.of(pair.original)
        return _ExpectedLayer(pair.index, hidden, self._original_hidden, routing, mixer)

    def _compare_layer(
        self, comparison: Comparison, run: _PackedRun, expected: _ExpectedLayer, layer: LayerRunner
    ) -> None:
        """Compare the layer's output in the full pass, which `run` has, and in an isolated run."""
        if run.hidden.numel() != expected.output.numel():
            # A port's layer was not found. Its logits are still compared.
            return
        # The plain row has checked the router, so this run too follows the original's choices.
        same_experts = replay_routing(expected.routing)
        isolated = layer.run(expected.input, same_experts).hidden
        index = expected.number
        output = comparison.tolerances.compare(
            f"blocks.{index}",
            index,
            Difference.of(expected.output, run.hidden),
            Difference.of(expected.output, isolated),
        )
        run.call.outputs.append(output)

        wrong_token = output.own.first_position
        if wrong_token is None or expected.mixer in run.diagnosed:
            return
        run.diagnosed.add(expected.mixer)
        finder = LeakFinder(index, layer, expected.input, same_experts, comparison.tolerances)
        for diagnosis in finder.diagnose(expected.mixer, self._packing, wrong_token):
            if diagnosis not in self._result.diagnoses:
                self._result.diagnoses.append(diagnosis)

    @contextmanager
    def _ending_on_error(self, run: _PackedRun) -> Iterator[None]:
        """Make an error in the candidate's code fail this pass, and not the plain row's too."""
        try:
            yield
        except ModelRunError as error:
            message = f"on a packed row ({run.call.name}), {error}"
            self._result.fail("the model", message, error.layer)
            self._runs.remove(run)


class PackedExportCheck(PackedCheck):
    """Runs each layer of an export on the packed row while its weights are in memory anyway."""

    def __init__(self, export: TransformersRunner) -> None:
        super().__init__(is_stock=type(export.model).__module__.startswith("transformers.models."))
        self._export = export
        self._layer_calls: dict[str, list[LayerCall]] = {}

    def _start(self, comparison: Comparison, run: _PackedRun) -> None:
        calls = self._export.layer_calls(comparison.batch.input_ids, **run.arguments)
        self._layer_calls[run.call.name] = calls
        run.hidden = calls[0].hidden

    def _see_layer(self, comparison: Comparison, pair: LayerPair, expected: _ExpectedLayer) -> None:
        assert isinstance(pair.candidate, TransformersLayer)
        for run in list(self._runs):
            layer = pair.candidate.called_as(self._layer_calls[run.call.name][pair.index])
            with self._ending_on_error(run):
                run.hidden = layer.run(run.hidden, replay_routing(expected.routing)).hidden
                self._compare_layer(comparison, run, expected, layer)

    def _run_to_head(self, comparison: Comparison, run: _PackedRun) -> None:
        run.hidden = self._export.final_norm(run.hidden)

    def _logits(self, run: _PackedRun, pair: HeadPair) -> Tensor:
        return pair.candidate.logits(run.hidden)


class PackedPortCheck(PackedCheck):
    """Runs a port's own forward pass on the packed row, once the original's routing is known."""

    def __init__(self, port: PortRunner) -> None:
        super().__init__(is_stock=False)
        self._port = port
        self._expected: list[_ExpectedLayer] = []
        self._full_passes: dict[str, ModelRunner] = {}

    def _start(self, comparison: Comparison, run: _PackedRun) -> None:
        if not self._port.accepts("position_ids"):
            raise ModelRunError("its forward takes no position_ids, which mark the documents")
        missing = [name for name in run.arguments if not self._port.accepts(name)]
        if missing:
            # Such a call raises a TypeError, so it cannot go wrong unnoticed.
            self._runs.remove(run)
            self._result.notes.append(
                f"Its forward takes no {join_names(missing)}, so the packed row was not run "
                f"{run.call.name}."
            )

    def _see_layer(self, comparison: Comparison, pair: LayerPair, expected: _ExpectedLayer) -> None:
        self._expected.append(expected)

    def _run_to_head(self, comparison: Comparison, run: _PackedRun) -> None:
        port = self._port.with_arguments(run.arguments)
        full_pass = port.record(comparison.batch, [layer.routing for layer in self._expected])
        self._full_passes[run.call.name] = full_pass
        for expected in self._expected:
            with full_pass.layer(expected.number) as recorded, port.layer(expected.number) as layer:
                run.hidden = recorded.run(run.hidden).hidden
                self._compare_layer(comparison, run, expected, layer)

    def _logits(self, run: _PackedRun, pair: HeadPair) -> Tensor:
        return self._full_passes[run.call.name].head(pair.tokens).logits(NO_OUTPUT)


def packed_check(candidate: ModelRunner) -> PackedCheck:
    """Return the check for an export, a port or a model object."""
    if isinstance(candidate, TransformersRunner):
        return PackedExportCheck(candidate)
    assert isinstance(candidate, PortRunner), "--packed is refused for every other candidate"
    return PackedPortCheck(candidate)


def _finding(call: PackedCall, output: OutputComparison) -> Finding:
    error = output if output.own.passed else output.own
    message = (
        f"on a packed row ({call.name}), {output.name} is {error} from token {error.first_position}"
    )
    return Finding("packed", output.layer, output.name, message)
