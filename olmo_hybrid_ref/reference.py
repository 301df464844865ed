"""Run the original model a stage at a time, with one layer's weights in memory."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from olmo_hybrid.checkpoint.dtypes import checked_cast
from olmo_hybrid.checkpoint.parallel import Task, run_tasks
from olmo_hybrid.checkpoint.source import Checkpoint
from olmo_hybrid.checkpoint.tensors import locate_large_chunks, workers_for

from .hooks import recording, watching_router
from .model import EMBEDDINGS, HEAD, build_model, check_tensors
from .scratch import Scratch
from .settings import block_settings

Watch = Callable[[str, int, Tensor], None]
"""Shown each band of a weight outside the layers as it is read: its name, first row and values."""

_BAND_BYTES = 32 << 20


class Rounding(NamedTuple):
    """An export stores the weight plus `shift`, in `dtype`."""

    dtype: np.dtype
    shift: float = 0.0


class Reference:
    def __init__(
        self,
        checkpoint: Checkpoint,
        rounding: Mapping[str, Rounding] | None = None,
        *,
        device: str = "cpu",
        kernels: str = "torch",
    ) -> None:
        self.model: Any = build_model(checkpoint.model, "meta", kernels)
        check_tensors(self.model, checkpoint)
        locate_large_chunks(list(checkpoint.tensors.values()))
        self._tensors, self._rounding, self._device = checkpoint.tensors, rounding or {}, device
        self._workers = workers_for(list(checkpoint.tensors.values()))
        self._scratch = Scratch()
        self.dropped_slots = self.routed_slots = 0
        """How many (token, expert) pairs a capacity limit would have dropped, and of how many."""

    def settings(self, index: int) -> dict[str, Any]:
        return block_settings(self.model.blocks[str(index)])

    def embed(self, input_ids: Tensor, watch: Watch | None = None) -> tuple[Tensor, Tensor]:
        """The embeddings, and the first layer's input."""
        ids = input_ids.to(self._device)
        embedded = torch.empty(*ids.shape, self.model.d_model, device=self._device)
        for start, rows in self._table(EMBEDDINGS, _BAND_BYTES // (4 * self.model.d_model), watch):
            here = (ids >= start) & (ids < start + len(rows))
            embedded[here] = rows[ids[here] - start]
        hidden = embedded if self.model.embed_scale is None else embedded * self.model.embed_scale
        if self.model.embedding_norm is not None:
            with self.loaded("embedding_norm"):
                hidden = self.model.embedding_norm(hidden)
        return embedded, hidden

    @contextmanager
    def loaded(self, path: str) -> Iterator[dict[str, Tensor]]:
        """Give a module its weights. They are valid until the next module is loaded."""
        module = self.model.get_submodule(path)
        names = list(module.state_dict())
        spans = [(f"{path}.{name}", 0, self._tensors[f"{path}.{name}"].shape[0]) for name in names]
        weights = self._read(spans)
        for name, _, _ in spans:
            self._tensors[name].verify()
        module.load_state_dict(dict(zip(names, weights, strict=True)), assign=True)
        try:
            yield {name: weight for (name, _, _), weight in zip(spans, weights, strict=True)}
        finally:
            module.to("meta")

    def run_layer(
        self, index: int, hidden: Tensor, *, inside: bool = False, routes: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The outputs of a loaded block, its mixer and its MLP, or with `inside` of every part.

        A router gives its choice of experts, which `routes` can dictate, and all their scores.
        """
        path = f"blocks.{index}"
        block = self.model.get_submodule(path)
        wanted = ("attention", "feed_forward", "feed_forward_moe")
        modules = {
            f"{path}.{name}": m
            for name, m in block.named_modules()
            if name and (inside or name in wanted)
        }
        moe, router = getattr(block, "feed_forward_moe", None), f"{path}.feed_forward_moe.router"
        with recording(modules) as outputs, watching_router(moe and moe.router, routes) as routing:
            outputs[path] = block(hidden)
        if moe:
            outputs[router], outputs[f"{router}.scores"] = routing
            if hasattr(moe.experts, "expert_capacity") and not inside:
                loads = torch.bincount(routing[0].flatten())
                capacity = moe.experts.expert_capacity(hidden.shape[:-1].numel())
                self.dropped_slots += int((loads - capacity).clamp(min=0).sum())
                self.routed_slots += int(loads.sum())
        return outputs

    def final_norm(self, hidden: Tensor, watch: Watch | None = None) -> Tensor:
        with self.loaded("lm_head.norm") as weights:
            for name, weight in weights.items():
                if watch:
                    watch(name, 0, weight)
            return self.model.lm_head.norm(hidden)

    def logits(
        self, normed: Tensor, band_rows: int, watch: Watch | None = None
    ) -> Iterator[Tensor]:
        """The logits of `band_rows` tokens of the vocabulary at a time."""
        bias = self._tensors.get("lm_head.w_out.bias")
        biases = (
            None
            if bias is None
            else torch.from_numpy(bias.read_all().astype(np.float32)).to(self._device)
        )
        name = EMBEDDINGS if self.model.tie_word_embeddings else HEAD
        shown = watch and (lambda _, start, rows: watch(HEAD, start, rows))
        for start, rows in self._table(name, band_rows, shown):
            yield F.linear(
                normed, rows, None if biases is None else biases[start : start + len(rows)]
            )

    def _table(
        self, name: str, band_rows: int, watch: Watch | None
    ) -> Iterator[tuple[int, Tensor]]:
        count = self._tensors[name].shape[0]
        for start in range(0, count, band_rows):
            (rows,) = self._read([(name, start, min(start + band_rows, count))])
            if start + band_rows >= count:
                self._tensors[name].verify()
            if watch:
                watch(name, start, rows)
            yield start, rows

    def _read(self, spans: list[tuple[str, int, int]]) -> list[Tensor]:
        """Rows of tensors as float32, in memory that the next read takes over."""
        shapes = [(stop - start, *self._tensors[name].shape[1:]) for name, start, stop in spans]
        arrays = self._scratch.arrays(shapes)
        tasks = (
            Task(
                partial(self._fill, name, low, array[low - start : high - start]),
                (high - low) * self._tensors[name].row_bytes,
            )
            for (name, start, stop), array in zip(spans, arrays, strict=True)
            for low, high in self._tensors[name].bands(start, stop)
        )
        run_tasks(tasks, self._workers)
        return [torch.from_numpy(array).to(self._device) for array in arrays]

    def _fill(self, name: str, start: int, out: np.ndarray) -> None:
        values = self._tensors[name].read(start, start + len(out))
        dtype, shift = self._rounding.get(name, Rounding(values.dtype))
        if shift:
            values = values.astype(np.float32) + np.float32(shift)
        out[...] = checked_cast(values, dtype, name)
        if shift:
            out -= np.float32(shift)
