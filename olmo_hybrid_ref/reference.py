"""Run the original model a stage at a time, with one layer's weights in memory."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from olmo_hybrid.checkpoint.formats.dtypes import checked_cast
from olmo_hybrid.checkpoint.formats.tensors import (
    Shape,
    StoredTensor,
    locate_large_chunks,
    reshaped,
    workers_for,
)
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.checkpoint.parallel import Task, run_tasks
from olmo_hybrid_ref.hooks import recording
from olmo_hybrid_ref.kernels import in_groups, watching_fused_mlp
from olmo_hybrid_ref.model import EMBEDDINGS, HEAD, build_model, model_tensors
from olmo_hybrid_ref.router_replay import RoutingOverride, override_routing
from olmo_hybrid_ref.scratch import Scratch
from olmo_hybrid_ref.settings import block_settings, is_fused

_EXPERTS = ("feed_forward_moe.experts.mlp", "routed_experts")
_ROUTERS = ("feed_forward_moe.router", "routed_experts_router")
_EXPERT_GROUP_BYTES = 64 << 20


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


@dataclass(frozen=True)
class StoredRows:
    """A weight that is too large to hold. It is viewed and sliced as a tensor would be."""

    fill: Callable[[StoredTensor, int, np.ndarray], None]
    tensor: StoredTensor
    device: str

    def view(self, shape: Shape) -> "StoredRows":
        return replace(self, tensor=reshaped(self.tensor, shape))

    def __getitem__(self, rows: slice) -> Tensor:
        values = np.empty((rows.stop - rows.start, *self.tensor.shape[1:]), np.float32)
        self.fill(self.tensor, rows.start, values)
        return torch.from_numpy(values).to(self.device)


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
        self._tensors = model_tensors(self.model, checkpoint)
        locate_large_chunks(list(checkpoint.tensors.values()))
        self._rounding, self._device = rounding or {}, device
        self._workers = workers_for(list(checkpoint.tensors.values()))
        self._scratch, self._expert_scratch = Scratch(), Scratch()

    def settings(self, index: int) -> dict[str, Any]:
        return block_settings(self.model.blocks[str(index)])

    def stored(self, path: str) -> list[StoredTensor]:
        return [tensor for name, tensor in self._tensors.items() if name.startswith(f"{path}.")]

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        """Part of the embeddings or the head, valid until more is read. The last checks the CRC."""
        name = EMBEDDINGS if name == HEAD and self.model.tie_word_embeddings else name
        (rows,) = self._read([(self._tensors[name], start, stop)])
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
        weights = self._read([self._whole(name) for name in names])
        return {name: weight.clone() for name, weight in zip(names, weights, strict=True)}

    @contextmanager
    def loaded(self, path: str) -> Iterator[dict[str, Any]]:
        """Give a module its weights. They are valid until the next module is loaded.

        Its experts' are read only as they are used, and come as `StoredRows`.
        """
        module = self.model.get_submodule(path)
        names = [f"{path}.{name}" for name in module.state_dict()]
        experts = {f"{path}.{name}": m for name, m in module.named_modules() if name in _EXPERTS}
        held = [name for name in names if name.rpartition(".")[0] not in experts]
        weights: dict[str, Any] = dict(
            zip(held, self._read([self._whole(name) for name in held]), strict=True)
        )
        with ExitStack() as stack:
            stack.callback(module.to, "meta")
            state = {name.removeprefix(f"{path}."): weight for name, weight in weights.items()}
            module.load_state_dict(state, strict=False, assign=True)
            for prefix, owner in experts.items():
                stack.enter_context(self._streamed(prefix, owner))
            for name in held:
                self._tensors[name].verify()
            yield {
                name: StoredRows(self._fill, self._tensors[name], self._device) for name in names
            } | weights
            for name in set(names) - set(held):
                self._tensors[name].verify()

    def _streamed(self, prefix: str, experts: Any) -> Any:
        tensors = {name: self._tensors[f"{prefix}.{name}"] for name in experts.state_dict()}
        count = experts.num_experts

        def load(group: range) -> dict[str, Tensor]:
            heights = ((t, t.shape[0] // count) for t in tensors.values())
            spans = [(t, group.start * height, group.stop * height) for t, height in heights]
            return dict(zip(tensors, self._read(spans, self._expert_scratch), strict=True))

        each = 4 * sum(math.prod(tensor.shape) for tensor in tensors.values()) // count
        return in_groups(experts, max(1, _EXPERT_GROUP_BYTES // each), load)

    def run_layer(
        self, index: int, hidden: Tensor, steer: RoutingOverride, *, inside: bool = False
    ) -> Pass:
        """The outputs of a loaded block and its children, or with `inside` of every module."""
        path = f"blocks.{index}"
        block = self.model.get_submodule(path)
        modules = dict(block.named_modules())
        watched = {f"{path}.{n}": m for n, m in modules.items() if n and (inside or "." not in n)}
        mlp, extra = f"{path}.feed_forward{'_moe' * ('feed_forward_moe' in modules)}", {}
        with ExitStack() as stack:
            outputs = stack.enter_context(recording(watched))
            if is_fused(block):
                stack.enter_context(watching_fused_mlp(block, partial(outputs.__setitem__, mlp)))
            for router in (modules[name] for name in _ROUTERS if name in modules):
                stack.enter_context(override_routing(router, steer))
                if getattr(router, "requires_segment_ids", False):
                    # One document. Where its pool is every expert, their ends change nothing.
                    extra["segment_ids"] = hidden.new_zeros(hidden.shape[:2], dtype=torch.long)
            outputs[path] = block(hidden, **extra)
        limit = getattr(modules.get("feed_forward_moe.experts"), "expert_capacity", None)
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

    def _whole(self, name: str) -> tuple[StoredTensor, int, int]:
        return self._tensors[name], 0, self._tensors[name].shape[0]

    def _read(
        self, spans: list[tuple[StoredTensor, int, int]], scratch: Scratch | None = None
    ) -> list[Tensor]:
        """Rows of tensors as float32, in memory that the next read takes over."""
        shapes = [(stop - start, *tensor.shape[1:]) for tensor, start, stop in spans]
        arrays = (scratch or self._scratch).arrays(shapes)
        tasks = (
            Task(
                partial(self._fill, tensor, low, array[low - start : high - start]),
                (high - low) * tensor.row_bytes,
            )
            for (tensor, start, stop), array in zip(spans, arrays, strict=True)
            for low, high in tensor.row_chunks(start, stop)
        )
        run_tasks(tasks, self._workers)
        return [torch.from_numpy(array).to(self._device) for array in arrays]

    def _fill(self, tensor: StoredTensor, start: int, out: np.ndarray) -> None:
        values = tensor.read(start, start + len(out))
        dtype, shift = self._rounding.get(tensor.name, Rounding(values.dtype))
        if shift:
            values = values.astype(np.float32) + np.float32(shift)
        out[...] = checked_cast(values, dtype, tensor.name)
        if shift:
            out -= np.float32(shift)
