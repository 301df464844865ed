"""Run the original model one layer at a time, with only that layer's weights in memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from olmo_core.nn.transformer import Transformer
from olmo_core.ops.moe import segment_ids_from_eos
from torch import Tensor
from torch.func import functional_call

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.dtypes import checked_cast
from olmo_hybrid.checkpoint.formats.streaming import RowJob, run_row_jobs
from olmo_hybrid.checkpoint.formats.tensors import (
    Shape,
    StoredTensor,
    locate_large_chunks,
    reshaped,
    workers_for,
)
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid_ref.config_classes import is_from_olmo_core
from olmo_hybrid_ref.hooks import RoutingOverride, recording
from olmo_hybrid_ref.model import (
    EMBEDDINGS,
    LM_HEAD,
    build_model,
    model_tensors,
    set_buffers,
    unsaved_buffers,
)
from olmo_hybrid_ref.objects import copy_without_weights, object_tensors
from olmo_hybrid_ref.patches import override_routing, record_fused_mlp, run_experts_in_groups
from olmo_hybrid_ref.scratch import Scratch
from olmo_hybrid_ref.settings import block_settings, is_fused

_EXPERTS = ("feed_forward_moe.experts.mlp", "routed_experts")
_ROUTERS = ("feed_forward_moe.router", "routed_experts_router", "attention.routed_experts_router")
_EXPERT_GROUP_BYTES = 64 << 20


class BlockOutputs(NamedTuple):
    """The result of running one block."""

    outputs: dict[str, Tensor]
    """The output of each module, by its name in OLMo-core."""
    capacity: int | None
    """The number of tokens that each expert would accept in training, if there is a limit."""


class Rounding(NamedTuple):
    """How an export stores a weight: it adds `shift`, and then casts to `dtype`."""

    dtype: np.dtype
    shift: float = 0.0


@dataclass(frozen=True)
class StoredRows:
    """A weight that is too large to keep in memory. Slicing it reads those rows from the disk."""

    fill: Callable[[StoredTensor, int, np.ndarray], None]
    tensor: StoredTensor
    device: str

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    def view(self, shape: Shape) -> "StoredRows":
        return replace(self, tensor=reshaped(self.tensor, shape))

    def __getitem__(self, rows: slice) -> Tensor:
        values = np.empty((rows.stop - rows.start, *self.tensor.shape[1:]), np.float32)
        self.fill(self.tensor, rows.start, values)
        return torch.from_numpy(values).to(self.device)


class Reference:
    """OLMo-core's model on the meta device. It reads each module's weights when they are needed.

    Args:
        original: A checkpoint, or a model object, which is not changed.
        rounding: How to round each weight, by name, so that it equals the export's.
        device: The device to compute on.
        kernels: `torch` for our PyTorch kernels, or `fla` for flash-linear-attention.
        import_modules: The modules or .py files that define the user's own config classes.
    """

    def __init__(
        self,
        original: Checkpoint | Transformer,
        rounding: Mapping[str, Rounding] | None = None,
        *,
        device: str = "cpu",
        kernels: str = "torch",
        import_modules: Sequence[Location] = (),
    ) -> None:
        self.model: Any
        if isinstance(original, Checkpoint):
            self.model = build_model(original.model, "meta", kernels, import_modules)
            self._tensors = model_tensors(self.model, original)
        else:
            self._tensors = object_tensors(original)
            self.model = copy_without_weights(original, kernels)
        if not is_from_olmo_core(type(self.model).forward):
            raise Refusal(
                "unsupported_model",
                f"{type(self.model).__name__} has its own forward, so it cannot be run one layer "
                "at a time.",
                "Move what it adds into its blocks or its LM head, or run it with load_model.",
            )
        self._unsaved_buffers = unsaved_buffers(self.model)
        locate_large_chunks(list(self._tensors.values()))
        self.input_ids: Tensor | None = None
        """The ids that the hidden states come from. Without them, each row is one document."""
        self._rounding = rounding or {}
        self._device = device
        self._workers = workers_for(list(self._tensors.values()))
        self._scratch = Scratch()
        self._expert_scratch = Scratch()
        self._kept: dict[str, dict[str, Any]] = {}

    def settings(self, index: int) -> dict[str, Any]:
        """Return the settings that the block with this index computes with."""
        return block_settings(self.model.blocks[str(index)])

    def stored(self, path: str) -> list[StoredTensor]:
        """Return the stored tensors of the module with this name."""
        return [tensor for name, tensor in self._tensors.items() if name.startswith(f"{path}.")]

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        """Return rows of the embedding matrix or the LM head. The next read overwrites them.

        Reading the last row also checks the tensor's CRC.
        """
        if name == LM_HEAD and self.model.tie_word_embeddings:
            name = EMBEDDINGS
        (rows,) = self._read([(self._tensors[name], start, stop)])
        if stop == self._tensors[name].shape[0]:
            self._tensors[name].verify()
        return rows

    def first_input(self, embedded: Tensor) -> Tensor:
        """Return the first block's input: the embeddings, scaled and normed as the model says."""
        hidden = embedded if self.model.embed_scale is None else embedded * self.model.embed_scale
        if self.model.embedding_norm is not None:
            with self.loaded("embedding_norm"):
                hidden = self.model.embedding_norm(hidden)
        return hidden

    def outer_weights(self) -> dict[str, Tensor]:
        """Return the weights outside the blocks, except the embedding matrix and the LM head."""
        names = [
            name
            for name in self._tensors
            if not name.startswith("blocks.") and name not in (EMBEDDINGS, LM_HEAD)
        ]
        weights = self._read([self._all_rows(name) for name in names])
        return {name: weight.clone() for name, weight in zip(names, weights, strict=True)}

    @contextmanager
    def loaded(self, path: str) -> Iterator[dict[str, Any]]:
        """Load the weights of the module named `path` for this block, and yield them by name.

        Loading another module overwrites them. The weights of experts are read only when they
        are used, and are yielded as `StoredRows`.
        """
        if path in self._kept:
            yield self._kept[path]
            return
        module = self.model.get_submodule(path)
        names = [f"{path}.{name}" for name in module.state_dict()]
        experts = {
            f"{path}.{name}": child
            for name, child in module.named_modules()
            if name in _EXPERTS and is_from_olmo_core(type(module))
        }
        streamed = [name for name in names if name.rpartition(".")[0] in experts]
        in_memory = [name for name in names if name not in streamed]
        values = self._read([self._all_rows(name) for name in in_memory])
        weights = dict(zip(in_memory, values, strict=True))
        lazy_weights = {
            name: StoredRows(self._fill, self._tensors[name], self._device) for name in names
        }
        with ExitStack() as stack:
            stack.callback(module.to, "meta")
            state = {name.removeprefix(f"{path}."): weight for name, weight in weights.items()}
            module.load_state_dict(state, strict=False, assign=True)
            buffers = {
                name: buffer
                for name, buffer in self._unsaved_buffers.items()
                if name.startswith(f"{path}.")
            }
            set_buffers(self.model, buffers, self._device)
            for experts_path, experts_module in experts.items():
                stack.enter_context(self._stream_experts(experts_path, experts_module))
            for name in in_memory:
                self._tensors[name].verify()
            yield {**lazy_weights, **weights}
            for name in streamed:
                self._tensors[name].verify()

    @contextmanager
    def kept_loaded(self, path: str) -> Iterator[None]:
        """Keep a module's weights past the end of its forward pass, for a backward pass."""
        with self.loaded(path) as self._kept[path]:
            try:
                yield
            finally:
                del self._kept[path]

    @contextmanager
    def one_expert_at_a_time(
        self, path: str, load: Callable[[str, int, Callable[[], Tensor]], Tensor]
    ) -> Iterator[None]:
        """Let the caller supply the weights of each expert in the block named `path`.

        `load` gets a weight's name, the expert's first row in it, and a function that reads the
        expert's rows into new memory.
        """

        def load_expert(
            experts_path: str, names: list[str], num_experts: int, group: range
        ) -> dict[str, Tensor]:
            weights = {}
            for name in names:
                tensor = self._tensors[f"{experts_path}.{name}"]
                expert_rows = tensor.shape[0] // num_experts
                rows = slice(group.start * expert_rows, group.stop * expert_rows)
                read = partial(StoredRows(self._fill, tensor, self._device).__getitem__, rows)
                weights[name] = load(f"{experts_path}.{name}", rows.start, read)
            return weights

        with ExitStack() as stack:
            for name, experts in self.model.get_submodule(path).named_modules():
                if name in _EXPERTS and is_from_olmo_core(type(self.model.get_submodule(path))):
                    names = list(experts.state_dict())
                    loader = partial(load_expert, f"{path}.{name}", names, experts.num_experts)
                    stack.enter_context(run_experts_in_groups(experts, 1, loader))
            yield

    def _stream_experts(self, path: str, experts: Any) -> Any:
        """Return a context in which the experts' weights are read one group at a time."""
        tensors = {name: self._tensors[f"{path}.{name}"] for name in experts.state_dict()}
        num_experts = experts.num_experts

        def load(group: range) -> dict[str, Tensor]:
            row_ranges = []
            for tensor in tensors.values():
                expert_rows = tensor.shape[0] // num_experts
                row_ranges.append((tensor, group.start * expert_rows, group.stop * expert_rows))
            return dict(zip(tensors, self._read(row_ranges, self._expert_scratch), strict=True))

        float32_bytes = 4 * sum(math.prod(tensor.shape) for tensor in tensors.values())
        group_size = max(1, _EXPERT_GROUP_BYTES // (float32_bytes // num_experts))
        return run_experts_in_groups(experts, group_size, load)

    def run_layer(
        self, index: int, hidden: Tensor, override: RoutingOverride, *, inside: bool = False
    ) -> BlockOutputs:
        """Run a block that is `loaded`, and return its output and those of its children.

        Args:
            index: The layer's index.
            hidden: The block's input.
            override: Sees, and may change, the experts that the router chooses.
            inside: Record every module in the block, not only its direct children.
        """
        path = f"blocks.{index}"
        block = self.model.get_submodule(path)
        modules = dict(block.named_modules())
        recorded = {
            f"{path}.{name}": module
            for name, module in modules.items()
            if name and (inside or "." not in name)
        }
        routers = [modules[name] for name in _ROUTERS if name in modules]
        kwargs = {}
        with ExitStack() as stack:
            outputs = stack.enter_context(recording(recorded))
            if is_fused(block):
                stack.enter_context(record_fused_mlp(block, outputs, f"{path}.feed_forward"))
            for router in routers:
                is_stock = is_from_olmo_core(type(router))
                stack.enter_context(override_routing(router, override, required=is_stock))
                if getattr(router, "requires_segment_ids", False):
                    kwargs["segment_ids"] = self._segment_ids(hidden, router.eos_token_id)
            outputs[path] = block(hidden, **kwargs)

        capacity = None
        experts: Any = modules.get("feed_forward_moe.experts")
        if hasattr(experts, "expert_capacity"):
            capacity = experts.expert_capacity(hidden.shape[:-1].numel())
        return BlockOutputs(outputs, capacity)

    def _segment_ids(self, hidden: Tensor, eos_token_id: int) -> Tensor:
        """Return each token's document, from which an EMo router chooses its pool of experts."""
        if self.input_ids is None or self.input_ids.shape[1] != hidden.shape[1]:
            return hidden.new_zeros(hidden.shape[:2], dtype=torch.long)
        segment_ids = segment_ids_from_eos(self.input_ids.to(hidden.device), eos_token_id)
        # Several runs on the same ids may be stacked in one batch.
        return segment_ids.repeat(len(hidden) // len(segment_ids), 1)

    @property
    def can_split_head(self) -> bool:
        """Whether the head can run on part of the vocabulary. A user's own head may not."""
        return is_from_olmo_core(type(self.model.lm_head))

    def final_norm(self, hidden: Tensor) -> Tensor:
        """Apply the norm that comes before the LM head, if there is one."""
        if getattr(self.model.lm_head, "norm", None) is None:
            return hidden
        with self.loaded("lm_head.norm"):
            return self.model.lm_head.norm(hidden)

    def other_head_weights(self, start: int, stop: int) -> dict[str, Tensor]:
        """Return what the LM head needs for these token ids, besides its matrix and its norm."""
        weights = {}
        for name, tensor in self._tensors.items():
            if not name.startswith("lm_head.") or name.startswith(("lm_head.norm.", LM_HEAD)):
                continue
            # In OLMo-core's heads these are a bias or a scale, with one value for each token id.
            weight = StoredRows(self._fill, tensor, self._device)[0 : tensor.shape[0]]
            tensor.verify()
            weights[name] = weight[start:stop] if self.can_split_head else weight
        return weights

    def logits(self, normed: Tensor, rows: Tensor, others: Mapping[str, Tensor]) -> Tensor:
        """Return the logits for some of the LM head's `rows`, and their `other_head_weights`."""
        head = self.model.lm_head
        weights = {name.removeprefix("lm_head."): weight for name, weight in others.items()}
        weights["w_out.weight"] = rows
        for name, buffer in self._unsaved_buffers.items():
            if name.startswith("lm_head."):
                weights[name.removeprefix("lm_head.")] = buffer.to(self._device)

        def already_normed(hidden: Tensor) -> Tensor:
            if hidden is not normed:
                raise Refusal(
                    "unsupported_model",
                    f"{type(head).__name__} changes its input before its norm, so the two cannot "
                    "be run apart.",
                    "Give that norm another name than `norm`, or run the model with load_model.",
                )
            return hidden

        norm = getattr(head, "norm", None)
        with nullcontext() if norm is None else patch.object(norm, "forward", already_normed):
            return functional_call(head, weights, (normed,), tie_weights=False)

    def _all_rows(self, name: str) -> tuple[StoredTensor, int, int]:
        return self._tensors[name], 0, self._tensors[name].shape[0]

    def _read(
        self, row_ranges: list[tuple[StoredTensor, int, int]], scratch: Scratch | None = None
    ) -> list[Tensor]:
        """Read ranges of rows as float32, into memory that the next read overwrites."""
        shapes = [(stop - start, *tensor.shape[1:]) for tensor, start, stop in row_ranges]
        arrays = (scratch or self._scratch).arrays(shapes)

        def fill(
            tensor: StoredTensor, array: np.ndarray, first: int, start: int, stop: int
        ) -> None:
            self._fill(tensor, start, array[start - first : stop - first])

        jobs = [
            RowJob(partial(fill, tensor, array, start), tensor, start, stop, tensor.row_bytes)
            for (tensor, start, stop), array in zip(row_ranges, arrays, strict=True)
        ]
        run_row_jobs(jobs, self._workers)
        return [torch.from_numpy(array).to(self._device) for array in arrays]

    def _fill(self, tensor: StoredTensor, start: int, out: np.ndarray) -> None:
        """Read rows from `start` into `out`, rounded as the export rounds them."""
        values = tensor.read(start, start + len(out))
        dtype, shift = self._rounding.get(tensor.name, Rounding(values.dtype))
        if shift:
            values = values.astype(np.float32) + np.float32(shift)
        out[...] = checked_cast(values, dtype, tensor.name)
        if shift:
            out -= np.float32(shift)
