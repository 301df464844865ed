"""Run the loaded export's real forward pass in float32, widening one layer at a time."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from olmo_hybrid.checkpoint.tensors import Shape, StoredTensor
from olmo_hybrid.convert.hf_model import fused_groups
from olmo_hybrid_ref.hooks import recording
from olmo_hybrid_ref.scratch import Scratch

from .failures import blaming_export
from .mapped_pages import MappedPages

# Scores this close, relatively, are a tie that rounding noise may break either way.
_ROUTING_TIE = 1e-4
_CANNOT_RUN = "transformers cannot run it"
# transformers swaps these for GPU-only versions wherever such are installed.
_KERNELS = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)


class _NotTheExports(BaseException):
    """Carries an error of the comparison through the export's forward pass."""


@dataclass
class LayerCall:
    """A layer, with the arguments that the model's forward pass gave it."""

    index: int
    layer: Any
    forward: Callable[..., Tensor]
    hidden: Tensor
    kwargs: dict[str, Any]
    weights: dict[str, Tensor]
    """Views of its float32 weights, by their names in the files."""
    routes: Tensor | None = None
    """The experts that the original chose for each token."""
    scores: Tensor | None = None
    """The original's score for every expert."""

    @property
    def is_linear(self) -> bool:
        return hasattr(self.layer, "linear_attn")

    @property
    def mixer(self) -> Any:
        return self.layer.linear_attn if self.is_linear else self.layer.self_attn

    def run(self, hidden: Tensor, *, follow: bool = False) -> dict[str, Tensor]:
        """The outputs of the `mixer`, the `mlp` and the `layer`.

        With `follow`, tokens go to the original's experts whatever the export would choose.
        """
        with ExitStack() as stack:
            outputs = stack.enter_context(recording({"mixer": self.mixer, "mlp": self.layer.mlp}))
            if self.routes is not None and hasattr(self.layer.mlp, "gate"):
                stack.enter_context(
                    self.layer.mlp.gate.register_forward_hook(partial(self._route, follow))
                )
            with blaming_export(_CANNOT_RUN, self.index):
                outputs["layer"] = self.forward(hidden, **self.kwargs)
        return {
            name: value[0] if isinstance(value, tuple) else value for name, value in outputs.items()
        }

    def _route(self, follow: bool, router: Any, inputs: Any, output: tuple[Tensor, ...]) -> Any:
        """Take the original's choice where the scores of both sides call it a tie."""
        logits, _, chosen = output
        assert self.routes is not None
        routes = self.routes.flatten(0, -2).to(chosen.device)
        if routes.shape != chosen.shape or routes.max() >= logits.shape[-1]:
            return output
        scores = logits.softmax(-1)
        if not follow:
            if self.scores is None or self.scores.shape[-1] != scores.shape[-1]:
                return output
            sides = (scores, self.scores.flatten(0, -2).to(chosen.device))
            tied = torch.stack([_tied(side, chosen, routes) for side in sides]).all(0)
            routes = torch.where(tied, routes, chosen)
        # The export's own weighting, of the experts that are now chosen.
        weights = scores.gather(-1, routes)
        return (
            logits,
            weights / weights.sum(-1, keepdim=True) if router.norm_topk_prob else weights,
            routes,
        )


def _tied(scores: Tensor, first: Tensor, second: Tensor) -> Tensor:
    ours, theirs = (scores.gather(-1, experts).sort().values for experts in (first, second))
    return torch.isclose(ours, theirs, rtol=_ROUTING_TIE, atol=0).all(-1, keepdim=True)


class ExportModel:
    def __init__(
        self, model: Any, stored: dict[str, StoredTensor], shapes: dict[str, Shape], device: str
    ) -> None:
        """`shapes` are those of the released layout, by which fused parameters are viewed."""
        self.model, self.stored, self.device = model, stored, device
        self._shapes, self._fused = shapes, fused_groups(shapes)
        self._pages = MappedPages(model.parameters())
        self._scratch = Scratch()

    def forward(
        self, input_ids: Tensor, visit: Callable[[LayerCall], Tensor], **kwargs: Any
    ) -> Any:
        """Run the base model. `visit` is handed each layer to run, and returns its output."""
        base = self.model.model
        with ExitStack() as stack:
            stack.enter_context(self._plain_kernels())
            stack.enter_context(
                base.embed_tokens.register_forward_hook(
                    lambda _, ids, rows: self._exact_embeddings(ids[0], rows)
                )
            )
            for index, layer in enumerate(base.layers):
                stack.enter_context(
                    patch.object(layer, "forward", partial(self._call, visit, index, layer.forward))
                )
            stack.enter_context(patch.object(base.norm, "forward", self.final_norm))
            try:
                with blaming_export(_CANNOT_RUN):
                    return base(input_ids=input_ids, **kwargs)
            except _NotTheExports as passed:
                raise passed.args[0] from None

    def final_norm(self, hidden: Tensor) -> Tensor:
        norm = self.model.model.norm
        with self.widened("model.norm"):
            return type(norm).forward(norm, hidden)

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        """Part of the embeddings or the head as float32, valid until more is widened."""
        weight = self.model.get_parameter(name)
        stop = min(stop, len(weight))
        if self._was_narrowed(name, weight) and start < stop:
            return self.read_stored(name, start, stop)
        band = weight[start:stop]
        return self._widen(band, *self._scratch.arrays([band.shape]))

    def logits(self, normed: Tensor, rows: Tensor) -> Tensor:
        return functional_call(self.model.lm_head, {"weight": rows}, (normed,))

    def read_stored(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        tensor = self.stored[name]
        values = tensor.read(start, tensor.shape[0] if stop is None else stop)
        return torch.from_numpy(values.astype(np.float32)).to(self.device)

    @contextmanager
    def widened(self, path: str) -> Iterator[dict[str, Tensor]]:
        """Swap a module's weights for float32 copies, which are free to be changed."""
        parameters: dict[str, nn.Parameter] = dict(
            self.model.get_submodule(path).named_parameters(path)
        )
        loaded = {name: parameter.data for name, parameter in parameters.items()}
        copies = self._scratch.arrays([weight.shape for weight in loaded.values()])
        views: dict[str, Tensor] = {}
        try:
            for (name, weight), copy in zip(loaded.items(), copies, strict=True):
                parameters[name].data = wide = self._widen(weight, copy)
                for part, view in self._unfused(name, wide).items():
                    if self._was_narrowed(part, view):
                        view.copy_(self.read_stored(part))
                    views[part] = view
            yield views
        finally:
            for name, weight in loaded.items():
                parameters[name].data = weight

    def _widen(self, weight: Tensor, into: np.ndarray) -> Tensor:
        wide = torch.from_numpy(into).copy_(weight)
        self._pages.release()
        return wide.to(self.device)

    def _call(
        self,
        visit: Callable[[LayerCall], Tensor],
        index: int,
        forward: Any,
        hidden: Tensor,
        **kwargs: Any,
    ) -> Tensor:
        with self.widened(f"model.layers.{index}") as weights:
            layer = self.model.model.layers[index]
            try:
                return visit(LayerCall(index, layer, forward, hidden, kwargs, weights))
            except Exception as error:
                raise _NotTheExports(error) from None

    def _exact_embeddings(self, ids: Tensor, rows: Tensor) -> Tensor:
        name = "model.embed_tokens.weight"
        if self._was_narrowed(name, self.model.get_parameter(name)):
            rows = torch.cat(
                [self.read_stored(name, i, i + 1) for i in ids.flatten().tolist()]
            ).view(rows.shape)
        return rows.to(self.device, torch.float32)

    def _was_narrowed(self, name: str, loaded: Tensor) -> bool:
        """Loading casts a mixed export to one dtype, which loading as float32 would not do."""
        stored = self.stored.get(name)
        dtype = self.model.config.dtype
        return (
            stored is not None
            and stored.shape == loaded.shape
            and getattr(torch, stored.dtype.name) != dtype
        )

    def _unfused(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        parts = self._fused.get(name, [])
        sizes = [math.prod(self._shapes[part]) for part in parts]
        if sum(sizes) != weight.numel():
            return {name: weight}
        pieces = weight.view(-1).split(sizes)
        return {
            part: piece.view(self._shapes[part]) for part, piece in zip(parts, pieces, strict=True)
        }

    @contextmanager
    def _plain_kernels(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in {sys.modules[type(part).__module__] for part in self.model.modules()}:
                for name in _KERNELS:
                    if hasattr(module, name):
                        stack.enter_context(
                            patch.object(module, name, inspect.unwrap(getattr(module, name)))
                        )
            yield
