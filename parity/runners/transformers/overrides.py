"""Read each setting from a loaded module, and try another value for it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from olmo_hybrid.convert.settings.values import HF_ACTIVATIONS
from olmo_hybrid.parity.failures import ModelRunError
from olmo_hybrid.parity.runners.base import Settings
from olmo_hybrid.parity.runners.transformers import patches
from olmo_hybrid_ref.masks import mask_of, window_rows
from olmo_hybrid_ref.settings import rotation

_TEST_VALUES = torch.linspace(-4, 4, 17)


@dataclass
class SettingOverride:
    """A setting whose value is held as it is in one or more attributes of a module."""

    module: nn.Module
    paths: tuple[str, ...]
    """The attributes that hold it, relative to `module`."""
    call: patches.LayerCall
    config: Any

    @property
    def attribute(self) -> Any:
        """The value of the first attribute."""
        return attrgetter(self.paths[0])(self.module)

    def read(self) -> Any:
        """Return the setting in the form that `olmo_hybrid_ref` gives for the original."""
        return self.attribute

    @contextmanager
    def override(self, value: Any) -> Iterator[None]:
        """Use another value for the length of a `with` block."""
        with ExitStack() as stack:
            for path in self.paths:
                stack.enter_context(patches.replace_attribute(self.module, path, value))
            yield


class _Activation(SettingOverride):
    """An activation. It is identified by its values, since each has several names."""

    def read(self) -> str:
        is_name = isinstance(self.attribute, str)
        function = ACT2FN[self.attribute] if is_name else self.attribute
        outputs = function(_TEST_VALUES.clone())
        for names in HF_ACTIVATIONS.values():
            if torch.allclose(outputs, ACT2FN[names[0]](_TEST_VALUES), atol=1e-6):
                return names[0]
        return self.attribute if is_name else type(self.attribute).__name__

    def override(self, value: Any) -> Any:
        if isinstance(self.attribute, str):
            return super().override(value)
        return patches.replace_forward(self.attribute, ACT2FN[value].forward)


class _Structural(SettingOverride):
    """A setting that decided which weights the module has, so it cannot be changed."""

    def override(self, value: Any) -> Any:
        raise ModelRunError(f"it was built for another {self.paths[0]}")


class _HasParameter(_Structural):
    """A setting that is on if the module has some parameter."""

    def read(self) -> bool:
        return self.attribute is not None


class _Window(SettingOverride):
    """The sliding window. A class that has no windows declares no attribute for it."""

    def read(self) -> int | None:
        return self.attribute if self.paths else None

    @contextmanager
    def override(self, value: Any) -> Iterator[None]:
        length = self.call.hidden.shape[1]
        mask = mask_of(window_rows(value or length, self.call.hidden.device), length, length)
        with patches.replace_arguments(self.call, attention_mask=mask), super().override(value):
            yield


class _Rope(SettingOverride):
    """RoPE. The first attribute is the head size.

    A second one is the layer's own rotary embedding. Without it, RoPE comes as an argument.
    """

    def read(self) -> Settings | None:
        if len(self.paths) == 1:
            position_embeddings = self.call.kwargs.get("position_embeddings")
            if position_embeddings is None:
                return None
            parameters = self.config.rope_parameters
        else:
            rotary_embedding = getattr(self.module, self.paths[1])
            if rotary_embedding is None:
                return None
            position_ids = torch.arange(2, device=self.call.hidden.device)[None]
            position_embeddings = rotary_embedding(position_ids)
            parameters = rotary_embedding.rope_parameters
        # At position 1 the angles are the frequencies. The second half repeats the first.
        cos, sin = position_embeddings
        rope = rotation(cos[0, 1].chunk(2)[0], sin[0, 1].chunk(2)[0])
        if _changes_with_length(parameters):
            rope = rope | {"dynamic": True}
        return rope

    def override(self, value: Any) -> Any:
        # Rotating by zero is the same as no RoPE.
        rope = value or {"frequencies": [0.0] * (self.attribute // 2), "gain": 1.0}
        device = self.call.hidden.device

        def cos_and_sin(position_ids: Tensor) -> tuple[Tensor, Tensor]:
            angles = position_ids[..., None] * torch.tensor(rope["frequencies"] * 2, device=device)
            return angles.cos() * rope["gain"], angles.sin() * rope["gain"]

        if len(self.paths) > 1:
            return patches.replace_submodule(self.module, self.paths[1], cos_and_sin)
        position_ids = torch.arange(self.call.hidden.shape[1], device=device)[None]
        return patches.replace_arguments(self.call, position_embeddings=cos_and_sin(position_ids))


# Every other setting is a plain `SettingOverride`.
SETTING_OVERRIDES: dict[str, type[SettingOverride]] = {
    "activation": _Activation,
    "conv_activation": _Activation,
    "attention_gate": _Structural,
    "scalable_softmax": _HasParameter,
    "window": _Window,
    "rope": _Rope,
}
BUILT_IN = {key for key, kind in SETTING_OVERRIDES.items() if issubclass(kind, _Structural)}
"""The settings that cannot be changed once a layer is built."""


def _changes_with_length(rope_parameters: Settings) -> bool:
    if rope_parameters.get("rope_type") == "dynamic":
        return True
    if rope_parameters.get("short_factor") != rope_parameters.get("long_factor"):
        return True
    per_layer_type = [value for value in rope_parameters.values() if isinstance(value, dict)]
    return any(_changes_with_length(parameters) for parameters in per_layer_type)
