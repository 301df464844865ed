"""Run the loaded export in float32, widening one layer at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from olmo_hybrid.checkpoint.formats.read_ahead import reading_ahead
from olmo_hybrid.checkpoint.formats.tensors import Shape, StoredTensor
from olmo_hybrid.convert.families.family import EMBEDDINGS, HEAD
from olmo_hybrid.convert.hf.fusion import Fusion
from olmo_hybrid.convert.hf.model import HfModel
from olmo_hybrid.parity.failures import errors_blame_model
from olmo_hybrid.parity.runners.base import Batch, Embedded, Head, ModelRunner, Weights
from olmo_hybrid.parity.runners.transformers import patches
from olmo_hybrid.parity.runners.transformers.layer import CANNOT_RUN, TransformersLayer
from olmo_hybrid.parity.runners.transformers.mapped_pages import MappedPages
from olmo_hybrid_ref.scratch import Scratch


class TransformersRunner(ModelRunner):
    def __init__(
        self,
        model: Any,
        export: HfModel,
        stored: dict[str, StoredTensor],
        fusion: Fusion,
        left_out: dict[str, Shape],
        device: str,
    ) -> None:
        """`stored` is in the released layout. `left_out` has the experts' parameters."""
        self.model, self.family, self.stored, self.fusion = model, export.family, stored, fusion
        self.stand_ins = patches.upstream_on_cpu if export.upstream else nullcontext
        self._device = device
        self._fused = {name: shape for name, shape in left_out.items() if len(shape) == 3}
        self.expert_shapes = {n: shape for n, shape in left_out.items() if n not in self._fused}
        for fused, (_, rows, columns) in self._fused.items():
            for names in self._members(fused):
                self.expert_shapes |= dict.fromkeys(names, (rows // len(names), columns))
        self.num_layers, self.hidden_size = len(model.model.layers), model.config.hidden_size
        self.vocab_size = model.config.vocab_size
        self._pages, self._scratch = MappedPages(model.parameters()), Scratch()
        self._calls: list[patches.Call] = []
        self._cache: Any = None
        self.is_tied = model.get_parameter(HEAD) is model.get_parameter(EMBEDDINGS)
        self.rounding: dict[str, str] = {}
        """The dtype that each float32 tensor is to be rounded to."""

    def embed(self, batch: Batch) -> Embedded:
        if batch.is_plain:
            return self._begin(batch.input_ids, use_cache=False)
        return self._begin(batch.input_ids, use_cache=False, **self._mask_and_positions(batch))

    def embed_next(self, step: Batch) -> Embedded:
        """Start one step of generation. A step whose mask covers no earlier one starts anew."""
        is_first_step = step.attention_mask.shape == step.input_ids.shape
        return self._begin(
            step.input_ids,
            cache=None if is_first_step else self._cache,
            use_cache=True,
            **self._mask_and_positions(step),
        )

    def _mask_and_positions(self, batch: Batch) -> dict[str, Tensor]:
        return {
            "attention_mask": batch.attention_mask.long().to(self._device),
            "position_ids": batch.position_ids.to(self._device),
        }

    @contextmanager
    def layer(self, index: int) -> Iterator[TransformersLayer]:
        following = f"model.layers.{index + 1}." if index + 1 < self.num_layers else HEAD
        coming = (tensor for name, tensor in self.stored.items() if name.startswith(following))
        with self._widened(f"model.layers.{index}") as weights, reading_ahead(coming):
            yield TransformersLayer(self, index, self._calls[index], weights)

    def final_norm(self, hidden: Tensor) -> Tensor:
        with self._widened("model.norm"), errors_blame_model(CANNOT_RUN):
            return self.model.model.norm(hidden)

    def head(self, tokens: range) -> Head:
        rows = self._rows(HEAD, tokens)
        return Head(
            lambda normed: functional_call(self.model.lm_head, {"weight": rows}, normed), rows
        )

    def embeddings(self, tokens: range) -> Tensor:
        return self._rows(EMBEDDINGS, tokens)

    def outer_weights(self) -> Weights:
        outer: dict[str, Tensor] = {}
        for path in ("model.norm", *self._embed_norm):
            with self._widened(path) as weights:
                outer |= {name: weight.clone() for name, weight in weights.items()}
        return outer

    def fused_experts(self, path: str) -> dict[str, list[list[str]]]:
        """The fused parameters of a module of experts, each with every expert's tensors."""
        return {name: self._members(name) for name in self._fused if name.startswith(f"{path}.")}

    def _members(self, fused: str) -> list[list[str]]:
        prefix, patterns = next(
            (fused.removesuffix(name), members)
            for module in self.family.modules.values()
            for name, members in module.fused.items()
            if fused.endswith(f".{module.path}.{name}")
        )
        experts = range(self._fused[fused][0])
        return [[prefix + pattern.replace("#", str(n)) for pattern in patterns] for n in experts]

    @property
    def _embed_norm(self) -> list[str]:
        path = self.family.embed_norm
        return [path] if path and attrgetter(path)(self.model) else []

    def read_stored(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        tensor = self.stored[name]
        values = tensor.read(start, tensor.shape[0] if stop is None else stop)
        return self._rounded(name, torch.from_numpy(values.astype(np.float32)).to(self._device))

    def _rounded(self, name: str, wide: Tensor) -> Tensor:
        """In place."""
        name = EMBEDDINGS if name == HEAD and self.is_tied else name
        dtype, stored = self.rounding.get(name, "float32"), self.stored.get(name)
        if dtype != "float32" and stored and stored.dtype == np.float32:
            wide.copy_(wide.to(getattr(torch, dtype)))
        return wide

    def _begin(self, input_ids: Tensor, **kwargs: Any) -> Embedded:
        """Run the model's own forward pass around its layers, to learn what it would give each."""
        base, table = self.model.model, self.model.get_parameter(EMBEDDINGS)
        ids = input_ids.flatten()
        if self._was_narrowed(EMBEDDINGS, table):
            rows = torch.cat([self.read_stored(EMBEDDINGS, i, i + 1) for i in ids.tolist()])
        else:
            rows = self._rounded(EMBEDDINGS, table[ids].to(self._device, torch.float32))
        places = torch.arange(len(ids), device=self._device).view(input_ids.shape)
        with ExitStack() as stack:
            self._calls = stack.enter_context(patches.layers_skipped(base))
            stack.enter_context(patches.masks_in_rows())
            stack.enter_context(patches.table_replaced(base.embed_tokens, rows))
            for path in self._embed_norm:
                stack.enter_context(self._widened(path))
            with errors_blame_model(CANNOT_RUN):
                result = base(input_ids=places, **kwargs)
                self._cache, hidden = result.cache, result.last_hidden_state
        if any(call.hidden is not hidden for call in self._calls):
            raise AssertionError("the model changes its hidden states between its layers")
        return Embedded(rows.view(*input_ids.shape, -1), hidden)

    def _rows(self, name: str, tokens: range) -> Tensor:
        """Part of the embeddings or the head as float32, valid until more is widened."""
        weight = self.model.get_parameter(name)
        band = weight[tokens.start : tokens.stop]
        if self._was_narrowed(name, weight) and len(band):
            return self.read_stored(name, tokens.start, tokens.start + len(band))
        return self._rounded(name, self._widen(band, *self._scratch.arrays([band.shape])))

    @contextmanager
    def _widened(self, path: str) -> Iterator[dict[str, Tensor]]:
        """Swap a module's weights for float32 copies, which are free to be changed."""
        parameters = dict[str, nn.Parameter](self.model.get_submodule(path).named_parameters(path))
        loaded = {name: parameter.data for name, parameter in parameters.items()}
        copies = self._scratch.arrays([weight.shape for weight in loaded.values()])
        views: dict[str, Tensor] = {}
        try:
            for (name, weight), copy in zip(loaded.items(), copies, strict=True):
                parameters[name].data = wide = self._widen(weight, copy)
                for part, view in self._unfused(name, wide).items():
                    if self._was_narrowed(part, view):
                        view.copy_(self.read_stored(part))
                    views[part] = self._rounded(part, view)
            yield views
        finally:
            for name, weight in loaded.items():
                parameters[name].data = weight

    def _widen(self, weight: Tensor, into: np.ndarray) -> Tensor:
        wide = torch.from_numpy(into).copy_(weight)
        self._pages.release()
        return wide.to(self._device)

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
        parts, sizes = self.fusion.groups.get(name, []), self.fusion.sizes(name)
        if sum(sizes) != weight.numel():
            return {name: weight}
        pieces = weight.view(-1).split(sizes)
        return {
            part: piece.view(self.fusion.shapes[part])
            for part, piece in zip(parts, pieces, strict=True)
        }
