"""Traces: the original's activations in a safetensors file, to check exports without the source."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.documents import check_version, parse_object
from olmo_hybrid.checkpoint.storage.places import Location, Place, local_path
from olmo_hybrid_ref.steering import Steer

from .side import Embedded, Head, Layer, Output, Routing, Settings, Side, run_layers

TRACE_VERSION = 1
METADATA_KEY = "olmo_hybrid_trace"
FIRST_INPUT = "embeddings.scaled"


def trace_bytes(
    model: dict[str, Any], sides: Iterable[tuple[str, Side]], ids: Tensor, progress: Progress | None
) -> bytes:
    """`sides` has the original once for each dtype that its weights are rounded to."""
    tensors = {"input_ids": ids}
    for dtype, side in sides:
        rows, hidden = side.embed(ids)
        outputs, settings = (
            {"embeddings": rows, FIRST_INPUT: None if hidden is rows else hidden},
            [],
        )
        for index, (layer, output) in enumerate(run_layers(side, ids)):
            outputs |= {name: output.values[role] for role, name in output.names(index).items()}
            for name, value in zip(_router_names(index), output.routing or (), strict=False):
                outputs[name] = None if value is None else value[None]
            settings.append(layer.settings)
            if progress:
                progress(f"Recording {dtype}", index + 1, side.depth)
        normed = outputs["lm_head.norm"] = side.final_norm(output.values["layer"])
        bands = [side.head(tokens).logits(normed) for tokens in side.bands(ids.numel())]
        outputs["logits"] = torch.cat(bands, dim=-1)
        for name, value in outputs.items():
            if value is not None:
                tensors[_prefix(dtype) + name] = value.cpu().contiguous()
    header = {"version": TRACE_VERSION, "settings": settings, "model": model}
    return save(tensors, {METADATA_KEY: json.dumps(header)})


def is_trace(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return METADATA_KEY in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


class _Recorded(Layer):
    def __init__(self, output: Output, settings: Settings | None) -> None:
        self._output, self.settings = output, settings

    def run(self, hidden: Tensor, steer: Steer | None = None) -> Output:
        return self._output


class Trace(Side):
    reruns = False

    def __init__(self, location: Location, dtype: str, device: str) -> None:
        self._name, self._prefix, self._device = str(Place(location)), _prefix(dtype), device
        try:
            self._file: Any = safe_open(local_path(location), "pt")
        except (OSError, SafetensorError):
            raise self._unusable("it cannot be read as a safetensors file") from None
        self._keys = set(self._file.keys())
        if "input_ids" not in self._keys:
            raise self._unusable("it has no input_ids")
        if f"{self._prefix}logits" not in self._keys:
            raise Refusal(
                f"{self._name} has no run with weights in {dtype}, as the export stores them, and "
                f"rounding alone would fail the check. Record with --dtype {dtype}, or convert "
                "to a dtype that the trace has."
            )
        self.input_ids = self._file.get_tensor("input_ids").long().reshape(1, -1)
        self.width, self.vocab = self._channels("embeddings"), self._channels("logits")
        if (
            self.input_ids.numel() < 2
            or self.input_ids.min() < 0
            or self.input_ids.max() >= self.vocab
        ):
            raise self._unusable("its input_ids do not fit its logits")
        self.depth = 0
        while f"{self._prefix}blocks.{self.depth}" in self._keys:
            self.depth += 1
        self.model: dict[str, Any] | None = None
        """The source's model config, where the trace has it."""
        self._settings = self._read_settings()

    def embed(self, input_ids: Tensor) -> Embedded:
        rows = self._get("embeddings")
        if self._prefix + FIRST_INPUT in self._keys:
            return Embedded(rows, self._get(FIRST_INPUT))
        return Embedded(rows, rows if self.model else None)

    @contextmanager
    def layer(self, index: int) -> Iterator[Layer]:
        routed = f"{self._prefix}blocks.{index}.feed_forward_moe" in self._keys
        chosen, scores = map(self._by_token, _router_names(index))
        routing = None if chosen is None else Routing(chosen.long(), scores)
        output = Output({}, routing, f"feed_forward{'_moe' * routed}")
        values = {role: self._get(name) for role, name in output.names(index).items()}
        yield _Recorded(output._replace(values=values), self._settings[index])

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self._get("lm_head.norm")

    def head(self, tokens: range) -> Head:
        logits = self._file.get_slice(f"{self._prefix}logits")[:, :, tokens.start : tokens.stop]
        return Head(lambda normed: logits.to(self._device, torch.float32))

    def _by_token(self, name: str) -> Tensor | None:
        if self._prefix + name not in self._keys:
            return None
        self._channels(name)
        return self._file.get_tensor(self._prefix + name)[0].to(self._device)

    def _channels(self, name: str) -> int:
        key = self._prefix + name
        shape = self._file.get_slice(key).get_shape() if key in self._keys else []
        if shape[:-1] != list(self.input_ids.shape):
            raise self._unusable(f"{name} is missing or misshapen")
        return int(shape[-1])

    def _get(self, name: str) -> Tensor:
        if self._channels(name) != self.width:
            raise self._unusable(f"{name} is misshapen")
        return self._file.get_tensor(self._prefix + name).to(self._device, torch.float32)

    def _read_settings(self) -> list[dict[str, Any] | None]:
        text = (self._file.metadata() or {}).get(METADATA_KEY)
        if text is None:
            # Bare activations, recorded by other means.
            return [None] * self.depth
        header = parse_object(text.encode(), f"The header of {self._name}")
        check_version(header, TRACE_VERSION, self._name)
        settings = header.get("settings")
        if (
            not isinstance(settings, list)
            or [type(layer) for layer in settings] != [dict] * self.depth
        ):
            raise self._unusable("its settings do not match its layers")
        if "model" in header:
            self.model = current_model_config(header["model"])
        return settings

    def _unusable(self, reason: str) -> Refusal:
        return Refusal(
            f"{self._name} is not a usable trace: {reason}. Make one with olmo-hybrid record."
        )


def _router_names(index: int) -> tuple[str, str]:
    router = f"blocks.{index}.feed_forward_moe.router"
    return router, f"{router}.scores"


def _prefix(dtype: str) -> str:
    return "" if dtype == "float32" else f"{dtype}/"
