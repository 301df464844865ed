"""Run a native checkpoint with OLMo-core's own modules."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.formats.read_ahead import reading_ahead
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.convert.weights.transforms import Chain
from olmo_hybrid.parity.runners.backward import BackwardPass, LogitsGradients, parameters_of
from olmo_hybrid.parity.runners.base import (
    Batch,
    Embedded,
    Head,
    LayerOutput,
    LayerRunner,
    ModelRunner,
    SublayerOutput,
    Weights,
    sublayer_modules,
)
from olmo_hybrid.parity.runners.routing import RoutingRecorder
from olmo_hybrid.parity.runners.weights import LazyWeights, expected_weight
from olmo_hybrid_ref import Reference
from olmo_hybrid_ref.hooks import RoutingOverride
from olmo_hybrid_ref.model import EMBEDDINGS, LM_HEAD


class _OlmoCoreLayer(LayerRunner):
    weights: Weights

    def __init__(self, reference: Reference, index: int, weights: Weights) -> None:
        self._reference = reference
        self._index = index
        self.settings = reference.settings(index)
        self.weights = weights
        children = dict(reference.model.get_submodule(f"blocks.{index}").named_children())
        modules = sublayer_modules(index, [f"blocks.{index}.{name}" for name in children])
        self.sublayers = {role: children[name] for role, name in modules.items()}

    def run(self, hidden: Tensor, routing_override: RoutingOverride | None = None) -> LayerOutput:
        recorder = RoutingRecorder(routing_override)
        result = self._reference.run_layer(self._index, hidden, recorder)
        path = f"blocks.{self._index}"
        # A user's module may return a tuple or a tensor of another size, which cannot be paired.
        names = {
            name
            for name, output in result.outputs.items()
            if isinstance(output, Tensor) and output.shape == hidden.shape
        }
        modules = sublayer_modules(self._index, names)
        sublayers = [
            SublayerOutput(role, module, result.outputs[f"{path}.{module}"])
            for role, module in modules.items()
        ]
        return LayerOutput(result.outputs[path], sublayers, recorder.routing, result.capacity)

    def parts(
        self, hidden: Tensor, routing_override: RoutingOverride | None = None
    ) -> dict[str, Tensor]:
        recorder = RoutingRecorder(routing_override)
        return self._reference.run_layer(self._index, hidden, recorder, inside=True).outputs

    def backward(
        self,
        hidden: Tensor,
        output_gradient: Tensor,
        backward: BackwardPass,
        routing_override: RoutingOverride | None,
    ) -> Tensor | None:
        path = f"blocks.{self._index}"

        def forward(hidden: Tensor) -> Tensor:
            # The model is in eval mode, so its routers attach no auxiliary loss.
            return self.run(hidden, routing_override).hidden

        def load(name: str, first_row: int, read: Callable[[], Tensor]) -> Tensor:
            return backward.streamed(
                read, lambda gradient: backward.sink(name, gradient, first_row)
            )

        parameters = parameters_of(self._reference.model, path)
        with self._reference.one_expert_at_a_time(path, load), backward.streaming():
            return backward.run(forward, hidden, output_gradient, parameters)


class OlmoCoreRunner(ModelRunner):
    """A native checkpoint.

    It is given the input ids in advance. It then keeps their embeddings while the weights check
    reads the embedding matrix, so that the matrix is read only once.
    """

    def __init__(self, reference: Reference, input_ids: Tensor) -> None:
        self._reference = reference
        self._input_ids = input_ids
        self.num_layers = reference.model.n_layers
        self.hidden_size = reference.model.d_model
        self.vocab_size = reference.model.vocab_size
        # For each row chunk: which input positions have their id in it, and their embeddings.
        self._embedded: dict[range, tuple[Tensor, Tensor]] = {}

    @property
    def sliding_windows(self) -> list[int]:
        """The window of each layer that has one."""
        layers = (self._reference.settings(index) for index in range(self.num_layers))
        return [settings["window"] for settings in layers if settings.get("window")]

    def embeddings(self, tokens: range) -> Tensor:
        rows = self._reference.rows(EMBEDDINGS, tokens.start, tokens.stop)
        ids = self._input_ids.to(rows.device)
        in_chunk = (ids >= tokens.start) & (ids < tokens.stop)
        self._embedded[tokens] = (in_chunk, rows[ids[in_chunk] - tokens.start])
        return rows

    def embed(self, batch: Batch) -> Embedded:
        if not batch.is_plain:
            raise ValueError("OLMo-core's blocks take no attention mask or positions")
        if not torch.equal(batch.input_ids, self._input_ids):
            self._input_ids = batch.input_ids
            self._embedded = {}
        for tokens in self.row_chunks():
            if tokens not in self._embedded:
                self.embeddings(tokens)
        _, some_rows = next(iter(self._embedded.values()))
        embedded = some_rows.new_empty(*batch.input_ids.shape, self.hidden_size)
        for in_chunk, rows in self._embedded.values():
            embedded[in_chunk] = rows
        self._reference.input_ids = batch.input_ids
        return Embedded(embedded, self._reference.first_input(embedded))

    @contextmanager
    def layer(self, index: int) -> Iterator[_OlmoCoreLayer]:
        next_module = f"blocks.{index + 1}" if index + 1 < self.num_layers else "lm_head"
        next_tensors = self._reference.stored(next_module)
        with self._reference.loaded(f"blocks.{index}") as weights, reading_ahead(next_tensors):
            yield _OlmoCoreLayer(self._reference, index, self._presented(weights))

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self._reference.final_norm(hidden)

    def head(self, tokens: range) -> Head:
        rows = self._reference.rows(LM_HEAD, tokens.start, tokens.stop)
        others = self._reference.other_head_weights(tokens.start, tokens.stop)
        return Head(partial(self._reference.logits, rows=rows, others=others), rows, others)

    def embed_backward(self, batch: Batch, output_gradient: Tensor, backward: BackwardPass) -> None:
        rows = self.embed(batch).rows
        gradient = self._outer_backward(
            "embedding_norm", self._reference.first_input, rows, output_gradient, backward
        )
        backward.report_lookup(self._tied_names(EMBEDDINGS), batch.input_ids, gradient)

    def head_backward(
        self, hidden: Tensor, logits_gradients: LogitsGradients, backward: BackwardPass
    ) -> Tensor | None:
        normed = self.final_norm(hidden)
        gradient = torch.zeros_like(normed)
        for tokens, logits_gradient in logits_gradients:
            names = self._tied_names(LM_HEAD)
            gradient += self.head(tokens).backward(names, tokens, normed, logits_gradient, backward)
        return self._outer_backward("lm_head.norm", self.final_norm, hidden, gradient, backward)

    def _outer_backward(
        self,
        norm_path: str,
        forward: Callable[[Tensor], Tensor],
        hidden: Tensor,
        output_gradient: Tensor,
        backward: BackwardPass,
    ) -> Tensor | None:
        """Run a stage backwards whose only weights are those of a norm, which may be absent."""
        with ExitStack() as stack:
            parameters = []
            if self._reference.stored(norm_path):
                stack.enter_context(self._reference.kept_loaded(norm_path))
                parameters = parameters_of(self._reference.model, norm_path)
            return backward.run(forward, hidden, output_gradient, parameters)

    def _tied_names(self, name: str) -> list[str]:
        return [EMBEDDINGS, LM_HEAD] if self._reference.model.tie_word_embeddings else [name]

    def row_chunks(self, num_tokens: int = 1) -> Iterator[range]:
        if self._reference.can_split_head:
            yield from super().row_chunks(num_tokens)
        else:
            yield range(self.vocab_size)

    def outer_weights(self) -> Weights:
        return self._presented(self._reference.outer_weights())

    def _presented(self, weights: Weights) -> Weights:
        """Return the weights in the layout that checks see."""
        return weights


class SecondCheckpointRunner(OlmoCoreRunner):
    """A native checkpoint as the candidate.

    Two checkpoints of one model may store it in different layouts. So this runner presents its
    weights as an export would hold them, and they are checked just as an export's are.
    """

    def __init__(
        self, reference: Reference, input_ids: Tensor, mappings: list[WeightMapping]
    ) -> None:
        super().__init__(reference, input_ids)
        self._mappings: dict[str, list[WeightMapping]] = defaultdict(list)
        for mapping in mappings:
            self._mappings[mapping.target.name].append(mapping)

    def mapping_to_original(self, mapping: WeightMapping) -> WeightMapping:
        # The way to the original leads through the export's layout.
        candidates = self._mappings[mapping.target.name]
        own = next(found for found in candidates if found.target == mapping.target)
        steps = own.transform.steps + mapping.transform.inverse().steps
        return replace(own, target=mapping.source, transform=Chain(steps))

    def _presented(self, weights: Weights) -> Weights:
        names = {
            name for name, mappings in self._mappings.items() if mappings[0].source.name in weights
        }
        return LazyWeights(names, lambda name: expected_weight(self._mappings[name], name, weights))
