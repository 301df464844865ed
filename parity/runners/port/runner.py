"""Run a model whose code we do not know: once by its own forward pass, then layer by layer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from olmo_hybrid.parity.failures import errors_blame_model
from olmo_hybrid.parity.runners.backward import BackwardPass, LogitsGradients
from olmo_hybrid.parity.runners.base import (
    FIRST_INPUT,
    NO_OUTPUT,
    NORMED,
    Batch,
    Embedded,
    Head,
    LayerOutput,
    LayerRunner,
    ModelRunner,
    Weights,
    output_names,
)
from olmo_hybrid.parity.runners.between_layers import watch_between_layers
from olmo_hybrid.parity.runners.packing import on_device
from olmo_hybrid.parity.runners.port import backward as port_backward
from olmo_hybrid.parity.runners.port.calls import (
    CANNOT_RUN,
    ExpertReplay,
    accepts,
    call_with_optional,
    generated_logits,
)
from olmo_hybrid.parity.runners.port.layer_call import LayerCall
from olmo_hybrid.parity.runners.port.modules import Modules
from olmo_hybrid.parity.runners.port.upcasting import Upcaster
from olmo_hybrid.parity.runners.recording import Recording
from olmo_hybrid.parity.runners.routing import Routing
from olmo_hybrid.parity.runners.transformers import patches
from olmo_hybrid_ref.hooks import RoutingOverride, recording
from olmo_hybrid_ref.patches import override_routing


class _PortLayer(LayerRunner):
    """One layer of a port. It gives no outputs if the model never called it."""

    def __init__(self, port: "PortRunner", index: int) -> None:
        self.weights = port.weights
        self._port = port
        self._index = index
        if index in port.calls:
            _, self.module = port.modules.layers[index]
            self.sublayers = port.modules.sublayers[index]

    def run(self, hidden: Tensor, routing_override: RoutingOverride | None = None) -> LayerOutput:
        outputs = self._rerun(dict(self.sublayers), "layer", hidden, routing_override)
        return LayerOutput.from_roles(outputs)

    def parts(
        self, hidden: Tensor, routing_override: RoutingOverride | None = None
    ) -> dict[str, Tensor]:
        path, layer = self._port.modules.layers[self._index]
        submodules = dict(layer.named_modules(prefix=path))
        num_tokens = hidden.shape[1]
        outputs = {}
        for name, output in self._rerun(submodules, path, hidden, routing_override).items():
            # Keep only what could hold a row for each token.
            if output.numel() > 0 and output.numel() % num_tokens == 0:
                outputs[name] = output
        return outputs

    def backward(
        self,
        hidden: Tensor,
        output_gradient: Tensor,
        backward: BackwardPass,
        routing_override: RoutingOverride | None,
    ) -> Tensor | None:
        port = self._port
        with port.override_routing(self._index, routing_override):
            return port_backward.layer_backward(
                port, self._index, hidden, output_gradient, backward
            )

    def _rerun(
        self,
        modules: dict[str, nn.Module],
        layer_name: str,
        hidden: Tensor,
        routing_override: RoutingOverride | None,
    ) -> dict[str, Tensor]:
        """Return the outputs of `modules` by name, and the layer's own under `layer_name`."""
        call = self._port.calls.get(self._index)
        if call is None:
            return {}
        _, layer = self._port.modules.layers[self._index]
        with (
            self._port.override_routing(self._index, routing_override),
            recording(modules, self._port.copy_output) as outputs,
            errors_blame_model(CANNOT_RUN, self._index),
        ):
            result = call.snapshot(self._port.model).repeat(layer, hidden)
        return outputs | {layer_name: self._port.copy_output(result)}


class PortRunner(ModelRunner):
    """A model with the user's own code.

    Call `record` first. The other methods then rerun each stage as the model called it.
    """

    def __init__(self, model: nn.Module, modules: Modules, weights: Weights, device: str) -> None:
        """The model runs where it is, and its outputs are moved to `device`."""
        self.device = device
        self.input_device = next(model.parameters()).device
        self.model = model
        self.modules = modules
        self.padding_idx = getattr(modules.embeddings, "padding_idx", None)
        self.pad_token_id = getattr(getattr(model, "config", None), "pad_token_id", None)
        self.weights = weights
        # These have a row for each token. They are None unless they match the original's.
        self.embedding_matrix: Tensor | None = None
        self.head_matrix: Tensor | None = None
        self.calls: dict[int, LayerCall] = {}
        self.logits = NO_OUTPUT
        self.upcaster = Upcaster(model, modules)
        self._last_head_input: Tensor | None = None
        self._last_logits = NO_OUTPUT
        self._arguments: dict[str, Any] = {}

    def accepts(self, argument: str) -> bool:
        """Return whether the model's `forward` takes a keyword, by name or through `**kwargs`."""
        return accepts(self.model, argument)

    def with_arguments(self, arguments: dict[str, Any]) -> "PortRunner":
        """Return a runner for another pass, in which the model also gets these keywords."""
        other = copy(self)
        other.calls = {}
        other._arguments = arguments
        return other

    def record(self, batch: Batch, routings: Sequence[Routing | None]) -> Recording:
        """Run the model's own forward pass, and return the output of each stage.

        Args:
            batch: The input.
            routings: For each layer, the original's choice of experts, which the model follows.
        """
        self._input_ids = batch.input_ids.to(self.input_device)
        self._experts = [None if routing is None else routing.chosen[None] for routing in routings]
        replay = ExpertReplay(self._experts, end=batch.input_ids.shape[1])
        recorded_modules = {NORMED: self.modules.norm} if self.modules.norm else {}
        for index, (_, layer) in enumerate(self.modules.layers):
            names = output_names(index)
            for role, sublayer in self.modules.sublayers[index].items():
                recorded_modules[names[role]] = sublayer
            recorded_modules[names["layer"]] = layer

        def record_layer(index: int, forward: Callable, *args: Any, **kwargs: Any) -> Any:
            if index == 0:
                outputs[FIRST_INPUT] = self.copy_output(LayerCall(args, kwargs).hidden)
            call = LayerCall(args, kwargs).snapshot(self.model)
            with (
                self.override_routing(index, replay.override(index)),
                errors_blame_model(CANNOT_RUN, index),
            ):
                result = forward(*args, **kwargs)
            self.calls[index] = call._replace(result=result)
            return result

        layers = [layer for _, layer in self.modules.layers]
        with (
            self.upcaster.in_float32(record_layer),
            recording(recorded_modules, self.copy_output) as outputs,
            watch_between_layers(layers, self.modules.norm) as self.changed_inputs,
        ):
            outputs["logits"] = self.copy_output(self.run_forward())
        embedding_matrix = getattr(self.modules.embeddings, "weight", None)
        if isinstance(embedding_matrix, Tensor):
            outputs["embeddings"] = self.copy_output(embedding_matrix[batch.input_ids])

        self.logits = outputs["logits"]
        full_pass = Recording(outputs, [None] * len(routings))
        self.num_layers = full_pass.num_layers
        self.hidden_size = full_pass.hidden_size
        self.vocab_size = full_pass.vocab_size
        self.recorded_pass = full_pass
        return full_pass

    def decode(self) -> Tensor:
        batch = Batch.from_ids(self._input_ids)
        return self.run_whole(generated_logits, batch, self._experts)[0]

    def run_whole(
        self,
        call: Callable[[nn.Module, Batch, ExpertReplay], Tensor],
        batch: Batch,
        experts: Sequence[Tensor | None],
    ) -> Tensor:
        """Run the model in float32 through its own methods, and return the logits.

        Args:
            call: One of the functions in `calls.py`.
            batch: The input.
            experts: For each layer, the original's choice of experts, which the model follows.
        """
        replay = ExpertReplay(experts, end=batch.input_ids.shape[1])

        def follow_routing(index: int, forward: Callable, *args: Any, **kwargs: Any) -> Any:
            with self.override_routing(index, replay.override(index)):
                return forward(*args, **kwargs)

        moved = Batch(
            batch.input_ids.to(self.input_device),
            batch.attention_mask.to(self.input_device),
            batch.position_ids.to(self.input_device),
        )
        with self.upcaster.in_float32(follow_routing):
            return call(self.model, moved, replay).to(self.device)

    def copy_output(self, output: Any) -> Tensor:
        """Return a float32 copy of the first tensor in a module's output."""
        while isinstance(output, tuple | list) and output:
            output = output[0]
        if not isinstance(output, Tensor):
            return NO_OUTPUT
        return output.detach().to(self.device, torch.float32, copy=True)

    def embed(self, batch: Batch) -> Embedded:
        # The embeddings have no input that could be replaced. The recorded pass has their output.
        return Embedded(NO_OUTPUT, None)

    @contextmanager
    def layer(self, index: int) -> Iterator[LayerRunner]:
        parameters: Iterable[nn.Parameter] = ()
        if self.calls:
            _, layer = self.modules.layers[index]
            parameters = layer.parameters()
        with self.upcaster.upcast(parameters):
            yield _PortLayer(self, index)

    def final_norm(self, hidden: Tensor) -> Tensor:
        norm = self.modules.norm
        if norm is None:
            return NO_OUTPUT
        with self.upcaster.upcast(norm.parameters()), errors_blame_model(CANNOT_RUN):
            return self.copy_output(norm(self._copy_for(norm, hidden)))

    def head(self, tokens: range) -> Head:
        def logits(normed: Tensor) -> Tensor:
            return self._run_head(normed)[..., tokens.start : tokens.stop]

        return Head(logits, self._row_chunk(self.head_matrix, tokens))

    def embed_backward(self, batch: Batch, output_gradient: Tensor, backward: BackwardPass) -> None:
        port_backward.embed_backward(self, output_gradient, backward)

    def head_backward(
        self, hidden: Tensor, logits_gradients: LogitsGradients, backward: BackwardPass
    ) -> Tensor | None:
        return port_backward.head_backward(self, hidden, logits_gradients, backward)

    def embeddings(self, tokens: range) -> Tensor | None:
        return self._row_chunk(self.embedding_matrix, tokens)

    def outer_weights(self) -> Weights:
        return self.weights

    def override_routing(
        self, index: int, routing_override: RoutingOverride | None
    ) -> patches.Patch:
        """Return a context in which a layer's router, if it has one, follows the override."""
        mlp = self.modules.sublayers[index].get("mlp")
        if not (mlp and routing_override):
            return nullcontext()

        def across_devices(scores: Tensor, chosen: Tensor) -> Tensor:
            choice = routing_override(scores.to(self.device), chosen.to(self.device))
            return choice.to(chosen.device)

        return override_routing(mlp, across_devices, required=False)

    def _copy_for(self, module: nn.Module, hidden: Tensor) -> Tensor:
        """Return a copy of the hidden states on a module's device. A model may span several."""
        weight = next(module.parameters(), None)
        return hidden.to(self.input_device if weight is None else weight.device, copy=True)

    def _row_chunk(self, matrix: Tensor | None, tokens: range) -> Tensor | None:
        if matrix is None:
            return None
        return matrix[tokens.start : tokens.stop].to(self.device, torch.float32)

    def _run_head(self, normed: Tensor) -> Tensor:
        """Return the logits for a given output of the final norm.

        A model may scale or cap its logits, so this runs its forward pass with the layers skipped.
        """

        def skip_layer(index: int, *_args: Any, **_kwargs: Any) -> Any:
            return self.calls[index].result

        def give_normed(*_args: Any, **_kwargs: Any) -> Tensor:
            assert self.modules.norm is not None
            return self._copy_for(self.modules.norm, normed)

        if self._last_head_input is not normed:
            norm = self.modules.norm
            assert norm is not None
            with self.upcaster.in_float32(skip_layer), patches.replace_forward(norm, give_normed):
                self._last_logits = self.copy_output(self.run_forward())
            self._last_head_input = normed
        return self._last_logits

    def run_forward(self) -> Tensor:
        """Run the model on the recorded input, and return its logits."""
        arguments = on_device(self._arguments, self.input_device)
        logits, _ = call_with_optional(self.model, self._input_ids, arguments, {"use_cache": False})
        return logits
