"""Traces: the original's activations in a safetensors file, to check exports without the source."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.storage.documents import check_version, parse_object
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path
from olmo_hybrid.parity.runners.base import (
    FIRST_INPUT,
    NORMED,
    Batch,
    Embedded,
    Settings,
    output_names,
    sublayer_modules,
)
from olmo_hybrid.parity.runners.recording import Recording
from olmo_hybrid.parity.runners.weights import LazyWeights

TRACE_VERSION = 1
METADATA_KEY = "olmo_hybrid_trace"


def trace_tensors(recording: Recording, dtype: str) -> dict[str, Tensor]:
    """Return the tensors that a trace stores for a run with weights rounded to `dtype`."""
    tensors = {}
    for name, value in recording.outputs.items():
        is_duplicate = name == FIRST_INPUT and value is recording.outputs["embeddings"]
        if not is_duplicate:
            # Two outputs may be one tensor, as without a final norm, and safetensors refuses that.
            tensors[_prefix(dtype) + name] = value.cpu().contiguous().clone()
    return tensors


def trace_bytes(
    tensors: dict[str, Tensor], settings: list[Settings | None], model_config: Mapping[str, Any]
) -> bytes:
    """Return the contents of a trace file."""
    header = {"version": TRACE_VERSION, "settings": settings, "model": model_config}
    return save(tensors, {METADATA_KEY: json.dumps(header)})


def is_trace(path: Path) -> bool:
    """Return whether `record` wrote this file."""
    try:
        with safe_open(path, "pt") as file:
            return METADATA_KEY in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


class Trace(Recording):
    """The run in a trace file whose weights were rounded to `dtype`. Tensors are read on use."""

    def __init__(self, location: Location, dtype: str, device: str) -> None:
        self._name = str(ParsedLocation(location))
        self._prefix = _prefix(dtype)
        self._device = device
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
                "trace_lacks_dtype",
                f"{self._name} has no run with weights in {dtype}, as the export stores them, and "
                "rounding alone would fail the check.",
                f"Record with --dtype {dtype}, or convert to a dtype that the trace has.",
            )
        ids = self._file.get_tensor("input_ids").long().reshape(1, -1)
        self.input_ids = ids
        self.num_layers = 0
        while f"blocks.{self.num_layers}" in names:
            self.num_layers += 1
        self._check_shapes(names)
        self.model_config: dict[str, Any] | None = None
        """The source's model config as it was saved, if the trace has it."""
        super().__init__(LazyWeights(names, self._read_tensor), self._read_header())
        if ids.numel() < 2 or ids.min() < 0 or ids.max() >= self.vocab_size:
            raise self._unusable("its input_ids do not fit its logits")

    def embed(self, batch: Batch) -> Embedded:
        embedded = super().embed(batch)
        if embedded.hidden is None and self.model_config:
            # `record` leaves the first layer's input out when it is just the embeddings.
            return Embedded(embedded.rows, embedded.rows)
        return embedded

    def _read_tensor(self, name: str) -> Tensor:
        return self._file.get_tensor(self._prefix + name).to(self._device, torch.float32)

    def _check_shapes(self, names: set[str]) -> None:
        hidden_states = ["embeddings", NORMED]
        if FIRST_INPUT in names:
            hidden_states.append(FIRST_INPUT)
        for index in range(self.num_layers):
            hidden_states += output_names(index, sublayer_modules(index, names)).values()
        in_layers = [name for name in names if name.startswith("blocks.")]
        shapes = {name: self._file.get_slice(self._prefix + name).get_shape() for name in names}
        for name in (*hidden_states, "logits", *in_layers):
            shape = shapes.get(name, [])
            covers_input = shape[:-1] == list(self.input_ids.shape)
            if not covers_input or (name in hidden_states and shape != shapes["embeddings"]):
                raise self._unusable(f"{name} is missing or misshapen")

    def _read_header(self) -> list[Settings | None]:
        """Set `model_config`, and return the settings of each layer."""
        text = (self._file.metadata() or {}).get(METADATA_KEY)
        if text is None:
            # The file has only activations, recorded by another program.
            return [None] * self.num_layers
        header = parse_object(text.encode(), f"The header of {self._name}")
        check_version(header, TRACE_VERSION, self._name)
        settings = header.get("settings")
        if (
            not isinstance(settings, list)
            or len(settings) != self.num_layers
            or not all(isinstance(layer, dict) for layer in settings)
        ):
            raise self._unusable("its settings do not match its layers")
        if "model" in header:
            self.model_config = header["model"]
        return settings

    def _unusable(self, reason: str) -> Refusal:
        return Refusal(
            "invalid_trace",
            f"{self._name} is not a usable trace: {reason}.",
            "Make one with olmo-hybrid record.",
        )


def _prefix(dtype: str) -> str:
    return "" if dtype == "float32" else f"{dtype}/"
