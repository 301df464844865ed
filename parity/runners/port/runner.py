"""Run a model that we know nothing of: once by its own forward pass, then a layer at a time."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from olmo_hybrid.convert.families.family import EMBEDDINGS, HEAD
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_model
from olmo_hybrid.parity.runners.base import (
    DECODED_TOKENS,
    NO_OUTPUT,
    Batch,
    Embedded,
    Head,
    LayerOutput,
    LayerRunner,
    ModelRunner,
    Weights,
    output_names,
)
from olmo_hybrid.parity.runners.port.modules import Modules
from olmo_hybrid.parity.runners.recording import FIRST_INPUT, NORMED, Recording
from olmo_hybrid.parity.runners.routing import Routing, replay_routing
from olmo_hybrid.parity.runners.transformers.mapped_pages import MappedPages
from olmo_hybrid_ref.hooks import recording
from olmo_hybrid_ref.router_replay import RoutingOverride, override_routing

CANNOT_RUN = "its code cannot run"


class _Call(NamedTuple):
    """How the model called a layer, and what came back."""

    args: tuple
    kwargs: dict[str, Any]
    result: Any = None

    @property
    def hidden(self) -> Tensor:
        return self.args[0] if self.args else self.kwargs[self._key]

    @property
    def _key(self) -> str:
        tensors = (key for key, value in self.kwargs.items() if isinstance(value, Tensor))
        return "hidden_states" if "hidden_states" in self.kwargs else next(tensors)

    def repeat(self, layer: nn.Module, hidden: Tensor) -> Any:
        # A copy, since the layer may work in place.
        own = hidden.to(self.hidden.device, copy=True).reshape(self.hidden.shape)
        if self.args:
            return layer(own, *self.args[1:], **self.kwargs)
        return layer(**self.kwargs | {self._key: own})


class _PortLayer(LayerRunner):
    def __init__(self, side: "PortRunner", index: int) -> None:
        self._side, self._index, self.weights = side, index, side.weights

    def run(self, hidden: Tensor, routing_override: RoutingOverride | None = None) -> LayerOutput:
        parts = self._side.modules.parts[self._index] if self._side.calls else {}
        return LayerOutput.from_roles(self._outputs(parts, "layer", hidden, routing_override))

    def parts(
        self, hidden: Tensor, routing_override: RoutingOverride | None = None
    ) -> dict[str, Tensor]:
        path, layer = self._side.modules.layers[self._index]
        outputs = self._outputs(
            dict(layer.named_modules(prefix=path)), path, hidden, routing_override
        )
        return {n: v for n, v in outputs.items() if v.numel() % hidden.shape[1] == 0 < v.numel()}

    def _outputs(
        self,
        watched: dict[str, nn.Module],
        name: str,
        hidden: Tensor,
        routing_override: RoutingOverride | None,
    ) -> dict[str, Tensor]:
        side, index = self._side, self._index
        if index not in side.calls:
            return {}
        with (
            side.steered(index, routing_override),
            recording(watched, _copied) as outputs,
            errors_blame_model(CANNOT_RUN, index),
        ):
            result = side.calls[index].repeat(side.modules.layers[index][1], hidden)
        return outputs | {name: _copied(result)}


class PortRunner(ModelRunner):
    """`record` comes first. This side then reruns each stage as the model called it."""

    def __init__(self, model: nn.Module, modules: Modules, weights: Weights) -> None:
        """`weights` are those whose names are known."""
        self.model, self.modules, self.weights = model, modules, weights
        self.calls: dict[int, _Call] = {}
        self._pages = MappedPages(model.parameters())
        self._logits: tuple[Tensor, Tensor] | None = None

    def record(self, batch: Batch, routings: Sequence[Routing | None]) -> Recording:
        """The model's own forward pass, with the original's choice of experts."""
        self._ids, modules = batch.input_ids.to(next(self.model.parameters()).device), self.modules
        watched = {NORMED: modules.norm} if modules.norm else {}
        for index, parts in enumerate(modules.parts):
            names = output_names(index)
            watched |= {names[role]: part for role, part in parts.items()}
            watched[names["layer"]] = modules.layers[index][1]

        def called(index: int, forward: Callable, *args: Any, **kwargs: Any) -> Any:
            call = _Call(args, kwargs)
            if index == 0:
                outputs[FIRST_INPUT] = _copied(call.hidden)
            with (
                self.steered(index, replay_routing(routings[index])),
                errors_blame_model(CANNOT_RUN, index),
            ):
                self.calls[index] = call._replace(result=(result := forward(*args, **kwargs)))
            return result

        with self._in_float32(called), recording(watched, _copied) as outputs:
            outputs["logits"] = self._forward()
        if isinstance(table := getattr(modules.embeddings, "weight", None), Tensor):
            outputs["embeddings"] = table[self._ids].float()
        whole = Recording(outputs, [None] * len(routings))
        self.num_layers, self.hidden_size, self.vocab_size = (
            whole.num_layers,
            whole.hidden_size,
            whole.vocab_size,
        )
        self.recorded_pass = whole
        return whole

    def decode(self, routings: Sequence[Routing | None]) -> Tensor:
        """The last logits, as `generate` computes them when it is made to follow the input."""
        ids, rows = self._ids, list[Tensor]()
        prefill = ids.shape[1] - DECODED_TOKENS

        def force(so_far: Tensor, scores: Tensor) -> Tensor:
            rows.append(scores[0].float().clone())
            token = ids[:, min(so_far.shape[1], ids.shape[1] - 1)]
            return torch.full_like(scores, -torch.inf).index_fill(1, token, 0)

        def called(index: int, forward: Callable, *args: Any, **kwargs: Any) -> Any:
            end, count = prefill + len(rows), _Call(args, kwargs).hidden.shape[1]
            routing = routings[index]
            own = routing and Routing(routing.chosen[end - count : end], None)
            with self.steered(index, replay_routing(own)):
                return forward(*args, **kwargs)

        plain = GenerationConfig(max_new_tokens=DECODED_TOKENS + 1, use_cache=True, do_sample=False)
        model: Any = self.model
        with (
            self._in_float32(called),
            errors_blame_model("it cannot generate"),
            # Its own defaults might penalise or stop at some token.
            patch.object(model, "generation_config", plain),
        ):
            mask = torch.ones_like(ids[:, :prefill])
            model.generate(ids[:, :prefill], attention_mask=mask, logits_processor=[force])
        return torch.stack(rows)

    def embed(self, batch: Batch) -> Embedded:
        return Embedded(NO_OUTPUT, None)

    @contextmanager
    def layer(self, index: int) -> Iterator[LayerRunner]:
        with self._widened(self.modules.layers[index][1].parameters() if self.calls else ()):
            yield _PortLayer(self, index)

    def final_norm(self, hidden: Tensor) -> Tensor:
        if (norm := self.modules.norm) is None:
            return NO_OUTPUT
        with self._widened(norm.parameters()), errors_blame_model(CANNOT_RUN):
            return _copied(norm(hidden.to(self._ids.device, copy=True)))

    def head(self, tokens: range) -> Head:
        def logits(normed: Tensor) -> Tensor:
            return self._logits_from(normed)[..., tokens.start : tokens.stop]

        return Head(logits, self._rows(HEAD, tokens))

    def embeddings(self, tokens: range) -> Tensor | None:
        return self._rows(EMBEDDINGS, tokens)

    def outer_weights(self) -> Weights:
        return self.weights

    def steered(self, index: int, routing_override: RoutingOverride | None) -> Any:
        mlp = self.modules.parts[index].get("mlp")
        return (
            override_routing(mlp, routing_override, required=False)
            if mlp and routing_override
            else ExitStack()
        )

    def _rows(self, name: str, tokens: range) -> Tensor | None:
        if name not in self.weights:
            return None
        return self.model.get_parameter(name)[tokens.start : tokens.stop].float()

    def _logits_from(self, normed: Tensor) -> Tensor:
        """By the model's own forward pass, which may scale or cap them, with its layers skipped."""
        if self._logits is None or self._logits[0] is not normed:
            with (
                self._in_float32(lambda index, *_, **__: self.calls[index].result),
                patch.object(self.modules.norm, "forward", lambda *_: normed.to(self._ids.device)),
            ):
                self._logits = normed, self._forward()
        return self._logits[1]

    def _forward(self) -> Tensor:
        takes = inspect.signature(self.model.forward).parameters
        with errors_blame_model(CANNOT_RUN):
            result = self.model(self._ids, **{"use_cache": False} if "use_cache" in takes else {})
            logits = _copied(
                result["logits"] if isinstance(result, dict) else getattr(result, "logits", result)
            )
        if logits.shape[:-1] != self._ids.shape:
            raise ModelRunError(f"it gives {list(logits.shape)}, not logits for each token")
        return logits

    @contextmanager
    def _in_float32(self, called: Callable[..., Any]) -> Iterator[None]:
        """Each layer is widened while it runs, by way of `called`, and so is an untied table."""

        def widened(module: nn.Module, call: Callable, *args: Any, **kwargs: Any) -> Any:
            with self._widened(module.parameters()):
                return call(*args, **kwargs)

        apart = {m: partial(called, n, m.forward) for n, (_, m) in enumerate(self.modules.layers)}
        every = [p for _, p in self.model.named_parameters(remove_duplicate=False)]
        table = self.modules.embeddings
        has_head = isinstance(getattr(self.model, "lm_head", None), nn.Module)
        if table and has_head and all(sum(p is q for q in every) == 1 for p in table.parameters()):
            apart[table] = partial(table.forward)
        inner = {parameter for module in apart for parameter in module.parameters()}
        with self._widened(set(every) - inner), ExitStack() as stack:
            for module, call in apart.items():
                stack.enter_context(patch.object(module, "forward", partial(widened, module, call)))
            yield

    @contextmanager
    def _widened(self, parameters: Iterable[nn.Parameter]) -> Iterator[None]:
        narrow = {p: p.data for p in parameters if p.dtype in (torch.bfloat16, torch.float16)}
        try:
            for parameter, stored in narrow.items():
                parameter.data = stored.float()
            yield
        finally:
            for parameter, stored in narrow.items():
                parameter.data = stored
            self._pages.release()


def _copied(output: Any) -> Tensor:
    """The first tensor of what a module returns, safe from later changes in place."""
    while isinstance(output, tuple | list) and output:
        output = output[0]
    return output.detach().to(torch.float32, copy=True) if isinstance(output, Tensor) else NO_OUTPUT
