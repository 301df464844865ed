"""Every change that parity makes to transformers, or to a model that transformers has loaded.

Each patch of an existing name fails loudly if a release of transformers no longer has that name.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from olmo_hybrid.convert.families.modules import ModuleSpec
from olmo_hybrid_ref import masks

Patch = AbstractContextManager[Any]
"""A change that lasts for the length of a `with` block."""

FusedExperts = dict[str, list[list[str]]]
"""For each fused parameter, and each expert in it, the names of the stored tensors."""
ReadWeights = Callable[[list[str]], Tensor]
"""Takes the names of stored tensors, and returns their values, concatenated."""


class LayerCall(NamedTuple):
    """The arguments that the model's own forward pass gives a layer."""

    hidden: Tensor
    kwargs: dict[str, Any]


def replace_attribute(module: nn.Module, path: str, value: Any) -> Patch:
    """Replace an attribute of a module. `path` may lead through submodules."""
    owner, _, name = path.rpartition(".")
    return patch.object(module.get_submodule(owner), name, value)


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> Patch:
    """Replace the forward pass of one module."""
    return patch.object(module, "forward", forward)


def replace_submodule(module: nn.Module, name: str, function: Callable[..., Any]) -> Patch:
    """Make a module call a function in place of a submodule, which may also be None."""
    return patch.dict(vars(module), {name: function})


def replace_arguments(call: LayerCall, **kwargs: Any) -> Patch:
    """Replace keyword arguments that a layer is called with."""
    return patch.dict(call.kwargs, kwargs)


# Loading


def before_loading_weights(model_class: Any, callback: Callable[[Any], None]) -> Patch:
    """Call `callback` with each new model, once it has modules but before it has weights.

    With several of these patches, the one that was applied last is called first.
    """
    original_post_init = model_class.post_init

    def post_init(model: Any) -> None:
        callback(model)
        original_post_init(model)

    return patch.object(model_class, "post_init", post_init)


def leave_out_experts(
    model_class: Any, specs: Iterable[ModuleSpec], shapes: dict[str, Any]
) -> Patch:
    """Build models without their experts' weights, which loading would copy into memory.

    Args:
        model_class: The transformers class.
        specs: The modules of its family.
        shapes: Receives the name and shape of each parameter that is left out.
    """
    expert_paths = [f".{spec.path}.{spec.experts}." for spec in specs if spec.experts]

    def remove_parameters(model: Any) -> None:
        for name, parameter in list(model.named_parameters()):
            if any(path in name for path in expert_paths):
                shapes[name] = tuple(parameter.shape)
                owner_path, _, attribute = name.rpartition(".")
                owner = model.get_submodule(owner_path)
                delattr(owner, attribute)
                setattr(owner, attribute, torch.empty(0, device="cpu"))

    return before_loading_weights(model_class, remove_parameters)


def restore_exact_buffers(model: nn.Module, buffers: Mapping[str, str]) -> None:
    """Undo the rounding of buffers to the model's dtype. This change is permanent.

    Args:
        model: The loaded model.
        buffers: For each buffer's path, the path of the attribute that has its exact value.
    """
    for buffer_path, exact_path in buffers.items():
        owner, _, name = buffer_path.rpartition(".")
        setattr(model.get_submodule(owner), name, torch.tensor(attrgetter(exact_path)(model)))


# Running one layer at a time


@contextmanager
def skip_layers(base_model: Any) -> Iterator[list[LayerCall]]:
    """Skip the layers and the final norm, and yield a list that collects each layer's arguments.

    The base model still makes its masks, its position embeddings and its cache.
    """
    calls: list[LayerCall] = []

    def skip(hidden: Tensor, **kwargs: Any) -> Tensor:
        calls.append(LayerCall(hidden, kwargs))
        # The first layer's input must stay as it is, even if the model changes an output in place.
        return hidden.clone() if len(calls) == 1 else hidden

    with ExitStack() as stack:
        for layer in base_model.layers:
            stack.enter_context(replace_forward(layer, skip))
        stack.enter_context(replace_forward(base_model.norm, lambda hidden: hidden))
        yield calls


@contextmanager
def replace_embeddings(embedding: nn.Module, rows: Tensor) -> Iterator[None]:
    """Make an embedding module look ids up in other rows, and compute in their dtype."""
    with (
        patch.dict(embedding._parameters, weight=rows),
        patch.object(embedding, "padding_idx", None),
    ):
        yield


def lazy_masks() -> Patch:
    """Make transformers build the attention mask of a long input a few rows at a time."""
    make_mask = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]

    def make_lazy_mask(q_length: int, kv_length: int, q_offset: Any = 0, **kwargs: Any) -> Any:
        make = partial(
            make_mask, q_length=q_length, kv_length=kv_length, q_offset=q_offset, **kwargs
        )
        if q_length * kv_length <= masks.MAX_FULL_MASK_SIZE:
            return make()
        # A constant mask function costs no memory, and shows whether a mask is needed at all.
        if make(mask_function=lambda batch, *_: batch >= 0, use_vmap=False) is None:
            return None

        def make_rows(start: int, stop: int) -> Tensor:
            offset = q_offset + start
            return make(q_length=stop - start, q_offset=offset, allow_is_causal_skip=False)

        return masks.RowMask(make_rows)

    return patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._local_mapping, sdpa=make_lazy_mask)


def lazy_window_mask(attention: nn.Module, method: str) -> Patch:
    """Do as `lazy_masks` for a module that applies its sliding window in a method of its own."""
    apply_window = getattr(attention, method)

    def apply_lazily(mask: Any, past_length: int, hidden: Tensor) -> Any:
        def make_rows(start: int, stop: int) -> Tensor:
            rows: Tensor | None
            if isinstance(mask, masks.RowMask):
                rows = mask.rows(start, stop)
            else:
                rows = None if mask is None else mask[..., start:stop, :]
            return apply_window(rows, past_length + start, hidden[:, start:stop])

        num_tokens = hidden.shape[1]
        return masks.mask_of(make_rows, num_tokens, past_length + num_tokens)

    return patch.object(attention, method, apply_lazily)


@contextmanager
def use_torch_kernels(module: nn.Module, names: Iterable[str]) -> Iterator[None]:
    """Use the PyTorch version of functions that transformers would replace with GPU kernels."""
    with ExitStack() as stack:
        for name in names:
            modeling = _modeling_file(module)
            torch_version = inspect.unwrap(getattr(modeling, name))
            stack.enter_context(patch.object(modeling, name, torch_version))
        yield


@dataclass
class _LazyFusedParameter:
    """Replaces a parameter that holds all the experts. The model indexes one expert at a time."""

    names: list[list[str]]
    read: ReadWeights
    requires_grad: bool = False

    def __getitem__(self, expert: Any) -> Tensor:
        return self.read(self.names[int(expert)])


@contextmanager
def stream_experts(
    experts: nn.Module, path: str, fused: FusedExperts, read: ReadWeights
) -> Iterator[None]:
    """Give each expert its float32 weights only while it runs.

    Args:
        experts: The module that holds the experts.
        path: Its path in the model.
        fused: Its fused parameters. If it has none, each expert is a submodule.
        read: Reads an expert's weights.
    """

    def run_expert(expert: nn.Module, expert_path: str, hidden: Tensor) -> Tensor:
        with ExitStack() as stack:
            for name, child in expert.named_children():
                if isinstance(child, nn.Linear):
                    weight = read([f"{expert_path}.{name}.weight"])
                    stack.enter_context(patch.dict(vars(child), weight=weight))
            return type(expert).forward(expert, hidden)

    with ExitStack() as stack:
        if fused:
            for name, stored_names in fused.items():
                parameter = _LazyFusedParameter(stored_names, read)
                stack.enter_context(patch.object(experts, name.removeprefix(f"{path}."), parameter))
        else:
            for number, expert in experts.named_children():
                forward = partial(run_expert, expert, f"{path}.{number}")
                stack.enter_context(patch.dict(vars(expert), forward=forward))
        yield


# Diagnosis


def record_function(module: nn.Module, name: str, callback: Callable[[Tensor], None]) -> Patch:
    """Call `callback` with each result of a function in the modeling file, which no hook sees."""
    modeling = _modeling_file(module)
    function = getattr(modeling, name)

    def recorded(*args: Any, **kwargs: Any) -> Tensor:
        output = function(*args, **kwargs)
        callback(output)
        return output

    return patch.object(modeling, name, recorded)


@contextmanager
def move_norm(norm: nn.Module, sublayer: nn.Module, *, after: bool) -> Iterator[None]:
    """Apply a norm after or before a sublayer, and no longer where the layer applies it."""
    normalize = norm.forward

    def normalize_output(_module: Any, _inputs: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return (normalize(output[0]), *output[1:])
        return normalize(output)

    def normalize_input(_module: Any, args: Any, kwargs: Any) -> Any:
        if args:
            return (normalize(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": normalize(kwargs["hidden_states"])}

    if after:
        hook = sublayer.register_forward_hook(normalize_output)
    else:
        hook = sublayer.register_forward_pre_hook(normalize_input, with_kwargs=True)
    with hook, replace_forward(norm, lambda hidden: hidden):
        yield


def _modeling_file(module: nn.Module) -> ModuleType:
    return sys.modules[type(module).__module__]
