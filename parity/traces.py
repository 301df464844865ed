"""Traces: the original's activations in a safetensors file, to check exports without the source."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from olmo_hybrid.checkpoint.documents import check_version, parse_object
from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.model_config import current_model_config
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.places import Location, Place
from olmo_hybrid_ref.reference import Watch

from .original import Original, OriginalLayer

TRACE_VERSION = 1
METADATA_KEY = "olmo_hybrid_trace"


def trace_bytes(
    model: dict[str, Any], originals: Iterator[tuple[str, Original]], progress: Progress | None
) -> bytes:
    """Run the original once for each dtype that its weights are rounded to."""
    tensors: dict[str, Tensor] = {}
    for dtype, original in originals:
        outputs, settings = {"embeddings": original.embeddings()}, []
        for index in range(original.depth):
            with original.layer(index) as layer:
                outputs |= layer.outputs
                settings.append(layer.settings)
            if progress:
                progress(f"Recording {dtype}", index + 1, original.depth)
        outputs["lm_head.norm"] = original.final_norm()
        outputs["logits"] = torch.cat(list(original.logits()), dim=-1)
        tensors |= {
            _prefix(dtype) + name: value.cpu().contiguous() for name, value in outputs.items()
        }
        tensors["input_ids"] = original.input_ids
    return save(
        tensors,
        {
            METADATA_KEY: json.dumps(
                {"version": TRACE_VERSION, "settings": settings, "model": model}
            )
        },
    )


def is_trace(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return METADATA_KEY in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


class Trace(Original):
    def __init__(self, location: Location, dtype: str, device: str) -> None:
        self._name, self._prefix, self._device = str(Place(location)), _prefix(dtype), device
        try:
            self._file: Any = safe_open(Path(location).expanduser(), "pt")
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

    def embeddings(self, watch: Watch | None = None) -> Tensor:
        self._hidden = self._get("embeddings")
        return self._hidden

    @contextmanager
    def layer(self, index: int) -> Iterator[OriginalLayer]:
        path = f"blocks.{index}"
        routed = f"{self._prefix}{path}.feed_forward_moe" in self._keys
        names = (f"{path}.attention", f"{path}.feed_forward{'_moe' * routed}", path)
        outputs = {name: self._get(name) for name in names}
        for name in (router := f"{path}.feed_forward_moe.router", f"{router}.scores"):
            if self._prefix + name in self._keys:
                outputs[name] = self._file.get_tensor(self._prefix + name)
        yield OriginalLayer(index, self._hidden, outputs, self._settings[index])
        self._hidden = outputs[path]

    def final_norm(self, watch: Watch | None = None) -> Tensor:
        return self._get("lm_head.norm")

    def logits(self, watch: Watch | None = None) -> Iterator[Tensor]:
        logits = self._file.get_slice(f"{self._prefix}logits")
        for start in range(0, self.vocab, self.band_rows):
            yield logits[:, :, start : min(start + self.band_rows, self.vocab)].to(
                self._device, torch.float32
            )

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


def _prefix(dtype: str) -> str:
    return "" if dtype == "float32" else f"{dtype}/"
