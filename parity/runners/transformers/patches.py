"""Every change that is made to transformers while it runs. Each fails if the name is gone."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from olmo_hybrid.convert.families.modules import ModuleSpec
from olmo_hybrid_ref import masks
from olmo_hybrid_ref.kernels import fla_stand_ins


class Call(NamedTuple):
    """What the model's own forward pass hands a layer."""

    hidden: Tensor
    kwargs: dict[str, Any]


@contextmanager
def layers_skipped(base: Any) -> Iterator[list[Call]]:
    """The base model makes its masks, positions and cache, and the list gets each layer's share."""
    calls: list[Call] = []

    def skip(hidden: Tensor, **kwargs: Any) -> Tensor:
        calls.append(Call(hidden, kwargs))
        return hidden

    with ExitStack() as stack:
        for layer in base.layers:
            stack.enter_context(patch.object(layer, "forward", skip))
        stack.enter_context(patch.object(base.norm, "forward", lambda hidden: hidden))
        yield calls


def masks_in_rows() -> Any:
    """Have transformers make a long input's masks by its own rules, but only as they are used."""
    make = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]

    def lazily(q_length: int, kv_length: int, q_offset: Any = 0, **kwargs: Any) -> Any:
        own = partial(make, q_length=q_length, kv_length=kv_length, q_offset=q_offset, **kwargs)
        if q_length * kv_length <= masks.MOST_ENTRIES:
            return own()
        # A constant rule costs no memory, and shows whether a mask is needed at all.
        if own(mask_function=lambda batch, *_: batch >= 0, use_vmap=False) is None:
            return None
        return masks.RowMask(
            lambda start, stop: own(
                q_length=stop - start, q_offset=q_offset + start, allow_is_causal_skip=False
            )
        )

    return patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._local_mapping, sdpa=lazily)


def window_in_rows(part: nn.Module, method: str) -> Any:
    """The same for a module that narrows its mask itself."""
    narrow = getattr(part, method)

    def lazily(mask: Any, past: int, hidden: Tensor) -> Any:
        def rows(start: int, stop: int) -> Tensor:
            if isinstance(mask, masks.RowMask):
                return narrow(mask.rows(start, stop), past + start, hidden[:, start:stop])
            given = None if mask is None else mask[..., start:stop, :]
            return narrow(given, past + start, hidden[:, start:stop])

        return masks.mask_of(rows, hidden.shape[1], past + hidden.shape[1])

    return patch.object(part, method, lazily)


@contextmanager
def table_replaced(embedding: nn.Module, rows: Tensor) -> Iterator[None]:
    """Have an embedding module look ids up in other rows, and compute in their dtype."""
    with (
        patch.dict(embedding._parameters, weight=rows),
        patch.object(embedding, "padding_idx", None),
    ):
        yield


@contextmanager
def plain_kernels(part: nn.Module, module: ModuleSpec) -> Iterator[None]:
    with ExitStack() as stack:
        for name in module.kernels:
            code = _defining(part)
            stack.enter_context(patch.object(code, name, inspect.unwrap(getattr(code, name))))
        yield


@contextmanager
def watching_function(part: nn.Module, name: str, see: Callable[[Tensor], None]) -> Iterator[None]:
    """For what a module applies by a function, which no hook sees."""
    function = getattr(_defining(part), name)

    def watched(*args: Any, **kwargs: Any) -> Tensor:
        see(output := function(*args, **kwargs))
        return output

    with patch.object(_defining(part), name, watched):
        yield


def once_built(model_class: Any, see: Callable[[Any], None]) -> Any:
    """Show each model when it has its modules, and no weights yet. The last patch is first."""
    finish = model_class.post_init

    def post_init(model: Any) -> None:
        see(model)
        finish(model)

    return patch.object(model_class, "post_init", post_init)


def experts_left_out(
    model_class: Any, modules: Iterable[ModuleSpec], shapes: dict[str, Any]
) -> Any:
    """Have a model built without its experts' weights, which loading would bring into memory.

    `shapes` gets the name and shape of each such parameter.
    """

    def leave_out(model: Any) -> None:
        owners = {f".{m.path}.{m.experts}." for m in modules if m.experts}
        for name, parameter in list(model.named_parameters()):
            if any(owner in name for owner in owners):
                path, _, attribute = name.rpartition(".")
                shapes[name] = tuple(parameter.shape)
                delattr(holder := model.get_submodule(path), attribute)
                setattr(holder, attribute, torch.empty(0, device="cpu"))

    return once_built(model_class, leave_out)


@dataclass
class _Stack:
    """Stands in for a fused parameter, of which the model takes one expert at a time."""

    take: Callable[[int], Tensor]

    def __getitem__(self, expert: Any) -> Tensor:
        return self.take(int(expert))


@contextmanager
def experts_streamed(
    experts: nn.Module, path: str, fused: dict[str, list[list[str]]], weights: Mapping[str, Tensor]
) -> Iterator[None]:
    """Give each expert its float32 weights only while it runs.

    `fused` has each expert's tensors for each parameter. Without any, each expert is a module.
    """

    def joined(names: list[list[str]], expert: int) -> Tensor:
        return torch.cat([weights[name] for name in names[expert]])

    def run_expert(expert: nn.Module, prefix: str, x: Tensor) -> Tensor:
        with ExitStack() as stack:
            for name, linear in expert.named_children():
                if isinstance(linear, nn.Linear):
                    own = weights[f"{prefix}.{name}.weight"]
                    stack.enter_context(patch.dict(vars(linear), weight=own))
            return type(expert).forward(expert, x)

    with ExitStack() as stack:
        for name, names in fused.items():
            attribute = name.removeprefix(f"{path}.")
            stack.enter_context(patch.object(experts, attribute, _Stack(partial(joined, names))))
        for number, expert in () if fused else experts.named_children():
            run = partial(run_expert, expert, f"{path}.{number}")
            stack.enter_context(patch.dict(vars(expert), forward=run))
        yield


@contextmanager
def upstream_on_cpu() -> Iterator[None]:
    """For OLMo-core's `olmo3moe`, which needs GPU kernels and would stack all its experts."""
    from olmo_core.nn.moe.v2.hf.modeling_olmo3moe import Olmo3MoeExperts

    with fla_stand_ins(), patch.object(Olmo3MoeExperts, "_can_use_grouped_mm", lambda *_: False):
        yield


@contextmanager
def norm_moved(norm: nn.Module, module: nn.Module, *, after: bool) -> Iterator[None]:
    """Apply a norm to a module's output or input, and no longer where the layer applies it."""
    normalise = norm.forward

    def on_output(_: Any, inputs: Any, output: Any) -> Any:
        return (
            (normalise(output[0]), *output[1:]) if isinstance(output, tuple) else normalise(output)
        )

    def on_input(_: Any, args: Any, kwargs: Any) -> Any:
        if args:
            return (normalise(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": normalise(kwargs["hidden_states"])}

    hook = (
        module.register_forward_hook(on_output)
        if after
        else module.register_forward_pre_hook(on_input, with_kwargs=True)
    )
    with hook, patch.object(norm, "forward", lambda x: x):
        yield


def _defining(part: nn.Module) -> Any:
    return sys.modules[type(part).__module__]
