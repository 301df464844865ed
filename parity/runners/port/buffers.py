"""Give a 16-bit model the buffers that it would have in float32.

Loading a model in 16 bits also rounds constants that its code computes, such as Gemma's embedding
scale. The original cannot be rounded alike, because it does not store them.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

from olmo_hybrid.checkpoint.errors import join_names
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_model
from olmo_hybrid.parity.results import CheckResult


@contextmanager
def float32_buffers(model: nn.Module) -> Iterator[CheckResult]:
    """Hold a model's 16-bit buffers in float32. Yield a result that notes what this changes."""
    in_16_bits = {
        name: buffer
        for name, buffer in model.named_buffers()
        if buffer.dtype in (torch.bfloat16, torch.float16)
    }
    # Persistent buffers are weights, and the original's are rounded to match them.
    computed = in_16_bits.keys() - model.state_dict().keys()
    recomputed = _recompute_buffers(model) if computed else {}
    stored_data = {name: buffer.data for name, buffer in in_16_bits.items()}
    restored = []
    still_rounded = []
    try:
        for name, buffer in in_16_bits.items():
            values = buffer.data.float()
            exact = recomputed.get(name)
            # A buffer that differs by more than rounding keeps its values, so that it fails.
            if name in computed and exact is not None and _rounds_to(exact, buffer):
                values = exact.to(buffer.device, torch.float32)
                restored.append(name)
            elif name in computed:
                still_rounded.append(name)
            buffer.data = values
        yield _describe(restored, still_rounded)
    finally:
        for name, data in stored_data.items():
            in_16_bits[name].data = data


def _recompute_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Build the model again in float32, without its weights, and return that model's buffers."""
    for path, module in model.named_modules():
        if not isinstance(module, PreTrainedModel):
            continue
        # A class may need more arguments than its config. The model inside it is tried next.
        with (
            suppress(ModelRunError),
            errors_blame_model("it cannot be built"),
            register_module_parameter_registration_hook(_on_meta_device),
            torch.random.fork_rng(devices=[]),
        ):
            config = deepcopy(module.config)
            config.dtype = torch.float32
            return dict(type(module)(config).named_buffers(prefix=path))
    return {}


def _on_meta_device(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
    """Return the parameter that torch should register in place of this one."""
    if parameter.is_meta:
        return parameter
    return nn.Parameter(parameter.to("meta"), requires_grad=parameter.requires_grad)


def _rounds_to(exact: Tensor, buffer: Tensor) -> bool:
    return not exact.is_meta and torch.equal(exact.to(buffer.dtype), buffer.cpu())


def _describe(restored: list[str], still_rounded: list[str]) -> CheckResult:
    result = CheckResult("buffers", ran=False)
    if restored:
        result.notes.append(
            f"These buffers are rounded to 16 bits: {join_names(restored)}. The check used the "
            "values that the model's code computes in float32."
        )
    if still_rounded:
        result.notes.append(
            f"These buffers are rounded to 16 bits: {join_names(still_rounded)}. That can make a "
            "correct model fail, so keep them in float32."
        )
    return result
