"""Run the original model a stage at a time, with one layer's weights in memory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from olmo_hybrid.checkpoint.formats.dtypes import checked_cast
from olmo_hybrid.checkpoint.formats.tensors import locate_large_chunks, workers_for
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.checkpoint.parallel import Task, run_tasks

from .hooks import recording
from .kernels import Steer, steering
from .model import EMBEDDINGS, HEAD, build_model, check_tensors
from .scratch import Scratch
from .settings import block_settings


class Pass(NamedTuple):
    """One run of a block."""

    outputs: dict[str, Tensor]
    """By OLMo-core's module names."""
    mlp: str
    """The name of the MLP's."""
    capacity: int | None
    """How many tokens each expert would have taken in training, where that is limited."""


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

    def settings(self, index: int) -> dict[str, Any]:
        return block_settings(self.model.blocks[str(index)])

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        """Part of the embeddings or the head, valid until more is read. The last checks the CRC."""
        name = EMBEDDINGS if name == HEAD and self.model.tie_word_embeddings else name
        (rows,) = self._read([(name, start, stop)])
        if stop == self._tensors[name].shape[0]:
            self._tensors[name].verify()
        return rows

    def first_input(self, embedded: Tensor) -> Tensor:
        hidden = embedded if self.model.embed_scale is None else embedded * self.model.embed_scale
        if self.model.embedding_norm is not None:
            with self.loaded("embedding_norm"):
                hidden = self.model.embedding_norm(hidden)
        return hidden

    def outer_weights(self) -> dict[str, Tensor]:
        """Those outside the blocks, but for the embeddings and the head."""
        names = [
            n for n in self._tensors if not n.startswith("blocks.") and n not in (EMBEDDINGS, HEAD)
        ]
        weights = self._read([(name, 0, self._tensors[name].shape[0]) for name in names])
        return {name: weight.clone() for name, weight in zip(names, weights, strict=True)}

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

    def run_layer(self, index: int, hidden: Tensor, steer: Steer, *, inside: bool = False) -> Pass:
        """The outputs of a loaded block and its children, or with `inside` of every module."""
        path = f"blocks.{index}"
        block = self.model.get_submodule(path)
        modules = block.named_modules() if inside else block.named_children()
        watched = {f"{path}.{name}": module for name, module in modules if name}
        with recording(watched) as outputs, steering(block, steer):
            outputs[path] = block(hidden)
        if (mlp := f"{path}.feed_forward_moe") not in outputs:
            return Pass(outputs, f"{path}.feed_forward", None)
        limit = getattr(block.feed_forward_moe.experts, "expert_capacity", None)
        return Pass(outputs, mlp, limit and limit(hidden.shape[:-1].numel()))

    def final_norm(self, hidden: Tensor) -> Tensor:
        with self.loaded("lm_head.norm"):
            return self.model.lm_head.norm(hidden)

    def logits(self, normed: Tensor, rows: Tensor, start: int) -> Tensor:
        """Of the tokens from `start`, whose rows of the head are given."""
        bias = self._tensors.get("lm_head.w_out.bias")
        if bias is None:
            return F.linear(normed, rows)
        values = bias.read_all()[start : start + len(rows)].astype(np.float32)
        return F.linear(normed, rows, torch.from_numpy(values).to(self._device))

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
