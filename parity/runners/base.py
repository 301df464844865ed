"""The interface of everything that can be compared: a model that runs, or a recording of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.parity.difference import Difference
from olmo_hybrid.parity.runners.backward import BackwardPass, LogitsGradients
from olmo_hybrid.parity.runners.routing import Routing
from olmo_hybrid_ref.hooks import RoutingOverride

Settings = dict[str, Any]
"""A layer's settings, with the keys that `olmo_hybrid_ref.settings.block_settings` gives."""
Weights = Mapping[str, Tensor]
"""Float32 weights, by the runner's own tensor names."""

NO_OUTPUT = Tensor()
"""Stands for an output that a runner cannot give."""
DECODED_TOKENS = 4
"""How many of the input's last tokens a generation check decodes one by one."""

# Reports and traces call outputs by OLMo-core's module names.
FIRST_INPUT = "embeddings.scaled"
NORMED = "lm_head.norm"
USUAL_SUBLAYERS = {"mixer": "attention", "mlp": "feed_forward"}

_ROW_CHUNK_BYTES = 32 << 20


@dataclass(frozen=True, eq=False)
class Batch:
    """The input of a forward pass, as transformers names it. Each tensor is (rows, tokens)."""

    input_ids: Tensor
    attention_mask: Tensor
    """False at padding. In a step of generation it covers the earlier steps too."""
    position_ids: Tensor

    @classmethod
    def from_ids(cls, input_ids: Tensor) -> "Batch":
        """Return a batch in which each row is one whole document, with no padding."""
        positions = torch.arange(input_ids.shape[1]).expand_as(input_ids)
        return cls(input_ids, torch.ones_like(positions, dtype=torch.bool), positions)

    @property
    def num_tokens(self) -> int:
        return self.input_ids.numel()

    @property
    def is_plain(self) -> bool:
        """Whether the batch has no padding, no packing and no earlier generation step."""
        in_order = self.position_ids == torch.arange(self.input_ids.shape[1])
        return bool(self.attention_mask.all() and in_order.all())


class SublayerOutput(NamedTuple):
    """The output of a mixer or an MLP."""

    role: str
    """One of "mixer", "mlp" and "moe" (experts beside an MLP). Sublayers are paired by role."""
    module: str
    """OLMo-core's name for it within the block, such as "feed_forward_moe"."""
    hidden: Tensor


@dataclass(frozen=True, eq=False)
class LayerOutput:
    """The result of running one layer."""

    hidden: Tensor
    sublayers: list[SublayerOutput] = field(default_factory=list)
    """In the order in which they run, and only those that the runner can see."""
    routing: Routing | None = None
    capacity: int | None = None
    """How many tokens an expert could take in training, if that was limited."""

    @classmethod
    def from_roles(
        cls,
        outputs: Mapping[str, Tensor],
        routing: Routing | None = None,
        modules: Mapping[str, str] = USUAL_SUBLAYERS,
    ) -> "LayerOutput":
        """Build one from outputs by role. The role of the whole layer's output is "layer"."""
        sublayers = [
            SublayerOutput(role, module, outputs[role])
            for role, module in modules.items()
            if role in outputs
        ]
        return cls(outputs.get("layer", NO_OUTPUT), sublayers, routing)

    def by_role(self) -> dict[str, Tensor]:
        """Return the output of each sublayer, and then that of the layer."""
        outputs = {sublayer.role: sublayer.hidden for sublayer in self.sublayers}
        return outputs | {"layer": self.hidden}

    def names(self, index: int) -> dict[str, str]:
        """Return the name that reports use for each output of `by_role`."""
        return output_names(index, {sublayer.role: sublayer.module for sublayer in self.sublayers})


class Embedded(NamedTuple):
    """The input after the embedding matrix."""

    rows: Tensor
    hidden: Tensor | None
    """The first layer's input, after any scaling and norm. Some recordings lack it."""


class Head(NamedTuple):
    """The head's rows for some token ids. It is valid until the runner reads more weights."""

    logits: Callable[[Tensor], Tensor]
    weight: Tensor | None = None
    other_weights: Weights | None = None
    """Such as a bias, by name."""

    def backward(
        self,
        names: list[str],
        tokens: range,
        normed: Tensor,
        output_gradient: Tensor,
        backward: BackwardPass,
    ) -> Tensor:
        """Return the gradient of `normed`. `names` are the head's, of which a tied one has two."""
        assert self.weight is not None
        chunk = BackwardPass(lambda name, gradient, _: backward.sink(name, gradient, tokens.start))
        parameters = [(name, self.weight) for name in names]
        parameters += (self.other_weights or {}).items()
        gradient = chunk.run(self.logits, normed, output_gradient, parameters)
        assert gradient is not None
        return gradient


class LayerRunner(ABC):
    """One layer, with its weights in memory."""

    settings: Settings | None = None
    weights: Weights | None = None
    module: nn.Module | None = None
    """The layer itself, if it is a torch module that checks can hook into."""
    sublayers: Mapping[str, nn.Module] = {}
    """The modules of its mixer and its MLP, by role, as far as it has them."""

    @abstractmethod
    def run(self, hidden: Tensor, routing_override: RoutingOverride | None = None) -> LayerOutput:
        """Run the layer on `hidden`, with the mask and positions of the batch last embedded."""

    def parts(
        self, hidden: Tensor, routing_override: RoutingOverride | None = None
    ) -> dict[str, Tensor]:
        """Run the layer, and return the output of every module in it by the runner's own names."""
        return {}

    def backward(
        self,
        hidden: Tensor,
        output_gradient: Tensor,
        backward: BackwardPass,
        routing_override: RoutingOverride | None,
    ) -> Tensor | None:
        """Run the layer and its backward pass, and return the gradient of `hidden`."""
        raise TypeError(f"{type(self).__name__} has no backward pass")


class ModelRunner(ABC):
    """Runs a model one stage at a time, so that only one layer's weights are in memory.

    Call `embed` first, then `layer` for each layer, then `final_norm` and `head`.
    """

    num_layers: int
    hidden_size: int
    vocab_size: int
    is_tied = False
    padding_idx: int | None = None
    """The token whose embedding gets no gradient from the input."""
    pad_token_id: int | None = None
    changed_inputs: Mapping[int, Difference] = {}
    """What the model's own forward pass did between its layers. See `watch_between_layers`."""
    recorded_pass: "ModelRunner | None" = None
    """The model's own full forward pass, if that ran beforehand, as a port's does.

    The runner itself then gives only each stage's output for the original's input.
    """

    @property
    def live(self) -> "ModelRunner | None":
        """A runner of this model that computes from any input. A recording only repeats itself."""
        return self

    @abstractmethod
    def embed(self, batch: Batch) -> Embedded:
        """Start a forward pass on a batch."""

    @abstractmethod
    def layer(self, index: int) -> AbstractContextManager[LayerRunner]:
        """Load one layer until the `with` block ends."""

    @abstractmethod
    def final_norm(self, hidden: Tensor) -> Tensor:
        """Apply the norm that comes before the head."""

    @abstractmethod
    def head(self, tokens: range) -> Head:
        """Load the part of the head that scores these token ids."""

    def decode(self) -> Tensor:
        """Return the logits of the batch's last tokens, from the model's own cached decoding."""
        raise TypeError(f"{type(self).__name__} has no decoding loop of its own")

    def embed_backward(self, batch: Batch, output_gradient: Tensor, backward: BackwardPass) -> None:
        """Run the backward pass from the first layer's input to the embedding matrix."""
        raise TypeError(f"{type(self).__name__} has no backward pass")

    def head_backward(
        self, hidden: Tensor, logits_gradients: LogitsGradients, backward: BackwardPass
    ) -> Tensor | None:
        """Run the final norm and the head backwards, and return the gradient of `hidden`."""
        raise TypeError(f"{type(self).__name__} has no backward pass")

    def mapping_to_original(self, mapping: WeightMapping) -> WeightMapping:
        """Return the mapping from the weight that this runner computes with to the original's."""
        return mapping.reversed()

    def embeddings(self, tokens: range) -> Tensor | None:
        """Return rows of the embedding matrix, or None if the runner has no weights."""
        return None

    def outer_weights(self) -> Weights | None:
        """Return the weights outside the layers, other than the embeddings and the head."""
        return None

    def row_chunks(self, num_tokens: int = 1) -> Iterator[range]:
        """Split the vocabulary so that a chunk's weights and its logits both stay small."""
        size = max(1, _ROW_CHUNK_BYTES // (4 * max(self.hidden_size, num_tokens)))
        for start in range(0, self.vocab_size, size):
            yield range(start, min(start + size, self.vocab_size))


def output_names(index: int, modules: Mapping[str, str] = USUAL_SUBLAYERS) -> dict[str, str]:
    """Return the name that reports and traces use for each output of a layer, by role."""
    names = {role: f"blocks.{index}.{module}" for role, module in modules.items()}
    return names | {"layer": f"blocks.{index}"}


def sublayer_modules(index: int, names: Container[str]) -> dict[str, str]:
    """Return the module name of each sublayer of a layer, by role, given its outputs' names.

    A Nemotron block has only a mixer. A hybrid MoE block has experts beside its dense MLP.
    """
    modules = {
        role: module
        for role, module in USUAL_SUBLAYERS.items()
        if f"blocks.{index}.{module}" in names
    }
    if f"blocks.{index}.feed_forward_moe" in names:
        role = "moe" if "mlp" in modules else "mlp"
        modules[role] = "feed_forward_moe"
    return modules


def first_input(runner: ModelRunner, batch: Batch) -> Tensor:
    """Start a forward pass of a live runner, and return the first layer's input."""
    hidden = runner.embed(batch).hidden
    assert hidden is not None, "only a recording can lack the first layer's input"
    return hidden


def run_layers(runner: ModelRunner, batch: Batch) -> Iterator[tuple[LayerRunner, LayerOutput]]:
    """Run a live runner's layers in order, and yield each with its output."""
    hidden = first_input(runner, batch)
    for index in range(runner.num_layers):
        with runner.layer(index) as layer:
            output = layer.run(hidden)
            yield layer, output
        hidden = output.hidden
