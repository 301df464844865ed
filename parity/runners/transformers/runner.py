"""Run a loaded export in float32, one layer at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from olmo_hybrid.checkpoint.formats.read_ahead import reading_ahead
from olmo_hybrid.convert.families.family import EMBEDDINGS, HEAD
from olmo_hybrid.convert.hf.model import HfModel
from olmo_hybrid.parity.failures import errors_blame_model
from olmo_hybrid.parity.runners.backward import BackwardPass, LogitsGradients, parameters_of
from olmo_hybrid.parity.runners.base import Batch, Embedded, Head, ModelRunner, Weights
from olmo_hybrid.parity.runners.between_layers import watch_between_layers
from olmo_hybrid.parity.runners.packing import on_device
from olmo_hybrid.parity.runners.transformers import patches
from olmo_hybrid.parity.runners.transformers.layer import CANNOT_RUN, TransformersLayer
from olmo_hybrid.parity.runners.transformers.weights import ExportWeights


class TransformersRunner(ModelRunner):
    """An export that transformers has loaded. `load_export` makes one.

    `embed` runs the model's own forward pass with its layers skipped. That gives the masks and the
    position embeddings with which each layer is then run by itself.
    """

    def __init__(self, model: Any, export: HfModel, weights: ExportWeights, device: str) -> None:
        self.model = model
        self.weights = weights
        self.num_layers = len(model.model.layers)
        self.hidden_size = model.config.hidden_size
        self.vocab_size = model.config.vocab_size
        self.is_tied = weights.is_tied
        self.padding_idx = model.model.embed_tokens.padding_idx
        self._export = export
        self._device = device
        self._calls: list[patches.LayerCall] = []
        self._cache: Any = None

    @property
    def rounding(self) -> dict[str, str]:
        """The dtype that a float32 tensor should be rounded to, by its name."""
        return self.weights.rounding

    @rounding.setter
    def rounding(self, dtypes: dict[str, str]) -> None:
        self.weights.rounding = dtypes

    def embed(self, batch: Batch) -> Embedded:
        if batch.is_plain:
            return self._start_pass(batch.input_ids, use_cache=False)
        return self._start_pass(batch.input_ids, use_cache=False, **self._mask_and_positions(batch))

    def embed_next(self, step: Batch) -> Embedded:
        """Start one step of generation. A step whose mask covers no earlier one starts anew."""
        is_first_step = step.attention_mask.shape == step.input_ids.shape
        return self._start_pass(
            step.input_ids,
            cache=None if is_first_step else self._cache,
            use_cache=True,
            **self._mask_and_positions(step),
        )

    def layer_calls(self, input_ids: Tensor, **arguments: Any) -> list[patches.LayerCall]:
        """Return what each layer gets in another forward pass. The current pass is unaffected."""
        other = copy(self)
        other._start_pass(input_ids, use_cache=False, **on_device(arguments, self._device))
        return other._calls

    @contextmanager
    def layer(self, index: int) -> Iterator[TransformersLayer]:
        next_prefix = f"model.layers.{index + 1}." if index + 1 < self.num_layers else HEAD
        stored = self.weights.stored.items()
        needed_next = (tensor for name, tensor in stored if name.startswith(next_prefix))
        with self.weights.upcast(f"model.layers.{index}") as upcast, reading_ahead(needed_next):
            call = self._calls[index]
            yield TransformersLayer(self.model, self._export, self.weights, index, call, upcast)

    def final_norm(self, hidden: Tensor) -> Tensor:
        with self.weights.upcast("model.norm"), errors_blame_model(CANNOT_RUN):
            return self.model.model.norm(hidden)

    def head(self, tokens: range) -> Head:
        rows = self.weights.row_chunk(HEAD, tokens)

        def logits(normed: Tensor) -> Tensor:
            return functional_call(self.model.lm_head, {"weight": rows}, normed)

        return Head(logits, rows)

    def embeddings(self, tokens: range) -> Tensor:
        return self.weights.row_chunk(EMBEDDINGS, tokens)

    def outer_weights(self) -> Weights:
        weights = {}
        for path in ("model.norm", self._embedding_norm_path()):
            if path is not None:
                with self.weights.upcast(path) as upcast:
                    weights.update({name: weight.clone() for name, weight in upcast.items()})
        return weights

    def embed_backward(self, batch: Batch, output_gradient: Tensor, backward: BackwardPass) -> None:
        def forward(rows: Tensor) -> Tensor:
            hidden = self._start_pass(batch.input_ids, rows, use_cache=False).hidden
            assert hidden is not None
            return hidden

        rows = self.weights.embedding_rows(batch.input_ids.flatten())
        norm_path = self._embedding_norm_path()
        # The weights stay in float32 until the backward pass has run too.
        with self.weights.upcast(norm_path) if norm_path else nullcontext():
            parameters = parameters_of(self.model, norm_path)
            gradient = backward.run(forward, rows, output_gradient, parameters)
        backward.report_lookup(self._tied_names(EMBEDDINGS), batch.input_ids, gradient)

    def head_backward(
        self, hidden: Tensor, logits_gradients: LogitsGradients, backward: BackwardPass
    ) -> Tensor | None:
        normed = self.final_norm(hidden)
        gradient = torch.zeros_like(normed)
        for tokens, logits_gradient in logits_gradients:
            names = self._tied_names(HEAD)
            gradient += self.head(tokens).backward(names, tokens, normed, logits_gradient, backward)
        with self.weights.upcast("model.norm"):
            parameters = parameters_of(self.model, "model.norm")
            return backward.run(self.model.model.norm, hidden, gradient, parameters)

    def _tied_names(self, name: str) -> list[str]:
        return [EMBEDDINGS, HEAD] if self.is_tied else [name]

    def _embedding_norm_path(self) -> str | None:
        """Return the path of the norm that follows the embeddings, if the model has one."""
        family = self._export.family
        path = family.weights.embed_norm
        return path if path and attrgetter(path)(self.model) else None

    def _mask_and_positions(self, batch: Batch) -> dict[str, Tensor]:
        return {
            "attention_mask": batch.attention_mask.long().to(self._device),
            "position_ids": batch.position_ids.to(self._device),
        }

    def _start_pass(self, input_ids: Tensor, rows: Tensor | None = None, **kwargs: Any) -> Embedded:
        """Run the model's forward pass without its layers, and keep the arguments of each."""
        base_model = self.model.model
        # Only the input's own embeddings are upcast, so the model looks token i up in row i.
        if rows is None:
            rows = self.weights.embedding_rows(input_ids.flatten())
        row_ids = torch.arange(input_ids.numel(), device=self._device).view(input_ids.shape)
        norm_path = self._embedding_norm_path()
        with ExitStack() as stack:
            self._calls = stack.enter_context(patches.skip_layers(base_model))
            self.changed_inputs = stack.enter_context(
                watch_between_layers(base_model.layers, base_model.norm)
            )
            stack.enter_context(patches.lazy_masks())
            stack.enter_context(patches.replace_embeddings(base_model.embed_tokens, rows))
            if norm_path is not None:
                stack.enter_context(self.weights.upcast(norm_path))
            with errors_blame_model(CANNOT_RUN):
                output = base_model(input_ids=row_ids, **kwargs)
                self._cache = output.cache
        return Embedded(rows.view(*input_ids.shape, -1), self._calls[0].hidden)
