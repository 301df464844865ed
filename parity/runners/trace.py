"""Traces: the original's activations in a safetensors file, to check exports without the source."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.checkpoint.storage.documents import check_version, parse_object
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path
from olmo_hybrid.parity.runners.base import Batch, Embedded, LayerOutput
from olmo_hybrid.parity.runners.lazy import LazyWeights
from olmo_hybrid.parity.runners.recording import FIRST_INPUT, NORMED, Recording

TRACE_VERSION = 1
METADATA_KEY = "olmo_hybrid_trace"


def trace_bytes(model: dict[str, Any], runs: Iterable[tuple[str, Recording]], ids: Tensor) -> bytes:
    """`runs` has the original once for each dtype that its weights are rounded to."""
    tensors = {"input_ids": ids}
    for dtype, run in runs:
        for name, value in run.outputs.items():
            if not (name == FIRST_INPUT and value is run.outputs["embeddings"]):
                tensors[_prefix(dtype) + name] = value.cpu().contiguous()
    header = {"version": TRACE_VERSION, "settings": run.settings, "model": model}
    return save(tensors, {METADATA_KEY: json.dumps(header)})


def is_trace(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return METADATA_KEY in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


class Trace(Recording):
    def __init__(self, location: Location, dtype: str, device: str) -> None:
        self._name, self._prefix, self._device = (
            str(ParsedLocation(location)),
            _prefix(dtype),
            device,
        )
        try:
            self._file: Any = safe_open(local_path(location), "pt")
        except (OSError, SafetensorError):
            raise self._unusable("it cannot be read as a safetensors file") from None
        keys = self._file.keys()
        names = {key.removeprefix(self._prefix) for key in keys if key.startswith(self._prefix)}
        if "input_ids" not in keys:
            raise self._unusable("it has no input_ids")
        if "logits" not in names:
            raise Refusal(
                f"{self._name} has no run with weights in {dtype}, as the export stores them, and "
                f"rounding alone would fail the check. Record with --dtype {dtype}, or convert "
                "to a dtype that the trace has."
            )
        ids = self.input_ids = self._file.get_tensor("input_ids").long().reshape(1, -1)
        self.num_layers = 0
        while f"blocks.{self.num_layers}" in names:
            self.num_layers += 1
        self._check_shapes(names)
        self.model: dict[str, Any] | None = None
        """The source's model config, where the trace has it."""
        super().__init__(LazyWeights(names, self._get), self._read_settings())
        if ids.numel() < 2 or ids.min() < 0 or ids.max() >= self.vocab_size:
            raise self._unusable("its input_ids do not fit its logits")

    def embed(self, batch: Batch) -> Embedded:
        rows, hidden = super().embed(batch)
        return Embedded(rows, rows if hidden is None and self.model else hidden)

    def _get(self, name: str) -> Tensor:
        return self._file.get_tensor(self._prefix + name).to(self._device, torch.float32)

    def _check_shapes(self, names: set[str]) -> None:
        hidden = ["embeddings", NORMED, *{FIRST_INPUT} & names]
        for index in range(self.num_layers):
            routed = f"blocks.{index}.feed_forward_moe" in names
            hidden += LayerOutput({}, None, f"feed_forward{'_moe' * routed}").names(index).values()
        shapes = {name: self._file.get_slice(self._prefix + name).get_shape() for name in names}
        for name in (*hidden, "logits", *(name for name in names if name.startswith("blocks."))):
            shape = shapes.get(name, [])
            if shape[:-1] != list(self.input_ids.shape) or (
                name in hidden and shape != shapes["embeddings"]
            ):
                raise self._unusable(f"{name} is missing or misshapen")

    def _read_settings(self) -> list[dict[str, Any] | None]:
        text = (self._file.metadata() or {}).get(METADATA_KEY)
        if text is None:
            # Bare activations, recorded by other means.
            return [None] * self.num_layers
        header = parse_object(text.encode(), f"The header of {self._name}")
        check_version(header, TRACE_VERSION, self._name)
        settings = header.get("settings")
        if (
            not isinstance(settings, list)
            or [type(layer) for layer in settings] != [dict] * self.num_layers
        ):
            raise self._unusable("its settings do not match its layers")
        if "model" in header:
            self.model = current_model_config(header["model"])
        return settings

    def _unusable(self, reason: str) -> Refusal:
        return Refusal(
            f"{self._name} is not a usable trace: {reason}. Make one with olmo-hybrid record."
        )


def _prefix(dtype: str) -> str:
    return "" if dtype == "float32" else f"{dtype}/"
