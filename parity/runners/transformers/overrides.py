"""How each setting is read from a loaded module, and how another value is tried."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from transformers.activations import ACT2FN

from olmo_hybrid.convert.settings.values import HF_ACTIVATIONS
from olmo_hybrid.parity.failures import ModelRunError
from olmo_hybrid.parity.runners.base import Settings
from olmo_hybrid.parity.runners.transformers.patches import Call
from olmo_hybrid_ref.masks import mask_of, window_rows
from olmo_hybrid_ref.settings import rotation

_PROBE = torch.linspace(-4, 4, 17)


@dataclass
class SettingOverride:
    """A setting that attributes of `owner` hold as it is."""

    owner: nn.Module
    paths: tuple[str, ...]
    call: Call
    config: Any

    def read(self) -> Any:
        return attrgetter(self.paths[0])(self.owner)

    @contextmanager
    def turned(self, value: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for path in self.paths:
                holder, _, name = path.rpartition(".")
                stack.enter_context(patch.object(self.owner.get_submodule(holder), name, value))
            yield


class _Activation(SettingOverride):
    """Known by what it computes, since transformers has several names for each."""

    def read(self) -> str:
        held = super().read()
        values = (ACT2FN[held] if isinstance(held, str) else held)(_PROBE.clone())
        known = (names[0] for names in HF_ACTIVATIONS.values())
        same = (name for name in known if torch.allclose(values, ACT2FN[name](_PROBE), atol=1e-6))
        return next(same, held if isinstance(held, str) else type(held).__name__)

    def turned(self, value: Any) -> Any:
        held = super().read()
        if isinstance(held, str):
            return super().turned(value)
        return patch.object(held, "forward", ACT2FN[value].forward)


class _Built(SettingOverride):
    """A setting that decided which weights the module has."""

    def turned(self, value: Any) -> Any:
        raise ModelRunError(f"it was built for another {self.paths[0]}")


class _Presence(_Built):
    def read(self) -> bool:
        return super().read() is not None


class _Window(SettingOverride):
    def read(self) -> int | None:
        return super().read() if self.paths else None

    @contextmanager
    def turned(self, value: Any) -> Iterator[None]:
        length, device = self.call.hidden.shape[1], self.call.hidden.device
        mask = mask_of(window_rows(value or length, device), length, length)
        with patch.dict(self.call.kwargs, attention_mask=mask), super().turned(value):
            yield


class _Rope(SettingOverride):
    """It comes with the call. The attribute is the head size."""

    def read(self) -> Settings | None:
        if (tables := self.call.kwargs.get("position_embeddings")) is None:
            return None
        rope = rotation(*(table[0, 1].chunk(2)[0] for table in tables))
        return rope | (
            {"dynamic": True} if _changes_with_length(self.config.rope_parameters) else {}
        )

    def turned(self, value: Any) -> Any:
        rope = value or {"frequencies": [0.0] * (super().read() // 2), "gain": 1.0}
        positions = torch.arange(self.call.hidden.shape[1])
        angles = torch.outer(positions, torch.tensor(rope["frequencies"] * 2))[None]
        angles = angles.to(self.call.hidden.device)
        tables = angles.cos() * rope["gain"], angles.sin() * rope["gain"]
        return patch.dict(self.call.kwargs, position_embeddings=tables)


SETTING_OVERRIDES: dict[str, type[SettingOverride]] = {
    "activation": _Activation,
    "conv_activation": _Activation,
    "attention_gate": _Built,
    "scalable_softmax": _Presence,
    "window": _Window,
    "rope": _Rope,
}
BUILT_IN = {key for key, knob in SETTING_OVERRIDES.items() if issubclass(knob, _Built)}


def _changes_with_length(parameters: Settings) -> bool:
    return (
        parameters.get("rope_type") == "dynamic"
        or parameters.get("short_factor") != parameters.get("long_factor")
        or any(
            _changes_with_length(inner) for inner in parameters.values() if isinstance(inner, dict)
        )
    )
