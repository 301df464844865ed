"""Give the weights of a loaded export in float32, without ever holding all of them."""

import ctypes
import mmap
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from olmo_hybrid.checkpoint.formats.tensors import Shape, StoredTensor
from olmo_hybrid.convert.families.family import EMBEDDINGS, HEAD, Family
from olmo_hybrid.convert.hf.fusion import Fusion
from olmo_hybrid.parity.runners.transformers.patches import FusedExperts
from olmo_hybrid_ref.scratch import Scratch

_SMAPS = Path("/proc/self/smaps")
_MEMORY_MAPPING = re.compile(
    r"^(?P<start>[0-9a-f]+)-(?P<end>[0-9a-f]+) \S+ \S+ \S+ (?P<inode>\d+)"
    r".*?^Anonymous: +(?P<anonymous>\d+)",
    re.MULTILINE | re.DOTALL,
)


class ExportWeights:
    """The weights of a model that transformers has loaded.

    They stay memory-mapped in their stored dtype, and are upcast one module at a time. The experts
    were never loaded, and are read from the files when they are needed.
    """

    def __init__(
        self,
        model: Any,
        family: Family,
        stored: dict[str, StoredTensor],
        fusion: Fusion,
        left_out: dict[str, Shape],
        device: str,
    ) -> None:
        """
        Args:
            model: The loaded model.
            family: Its family.
            stored: The tensors in its files, named and split as in released models.
            fusion: Which stored tensors transformers joins into one parameter.
            left_out: The shapes of the experts' parameters, which the model was built without.
            device: Where the float32 weights go.
        """
        self.stored = stored
        self.fusion = fusion
        self.is_tied = model.get_parameter(HEAD) is model.get_parameter(EMBEDDINGS)
        self.rounding: dict[str, str] = {}
        """The dtype that a float32 tensor should be rounded to, by its name."""
        self._model = model
        self._device = device
        self._pages = MappedPages(model.parameters())
        self._scratch = Scratch()

        self.expert_shapes = {name: shape for name, shape in left_out.items() if len(shape) != 3}
        """The shape of each stored tensor that belongs to an expert."""
        self._fused_experts: FusedExperts = {}
        for name, shape in left_out.items():
            if len(shape) == 3:
                num_experts, rows, columns = shape
                self._fused_experts[name] = _stored_expert_names(family, name, num_experts)
                for names in self._fused_experts[name]:
                    self.expert_shapes |= dict.fromkeys(names, (rows // len(names), columns))

    def fused_experts(self, path: str) -> FusedExperts:
        """Return the fused parameters of the module of experts at `path`."""
        every = self._fused_experts.items()
        return {name: stored_names for name, stored_names in every if name.startswith(f"{path}.")}

    def read_stored(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        """Read a tensor, or a range of its rows, from the files."""
        tensor = self.stored[name]
        values = tensor.read(start, tensor.shape[0] if stop is None else stop)
        return self._round(name, torch.from_numpy(values.astype(np.float32)).to(self._device))

    def embedding_rows(self, token_ids: Tensor) -> Tensor:
        """Return the embedding of each token."""
        weight = self._model.get_parameter(EMBEDDINGS)
        if self._was_cast(EMBEDDINGS, weight):
            return torch.cat([self.read_stored(EMBEDDINGS, i, i + 1) for i in token_ids.tolist()])
        return self._round(EMBEDDINGS, weight[token_ids].to(self._device, torch.float32))

    def row_chunk(self, name: str, tokens: range) -> Tensor:
        """Return rows of the embeddings or the head. The next upcast reuses their memory."""
        weight = self._model.get_parameter(name)
        rows = weight[tokens.start : tokens.stop]
        if self._was_cast(name, weight) and len(rows) > 0:
            return self.read_stored(name, tokens.start, tokens.start + len(rows))
        (buffer,) = self._scratch.arrays([rows.shape])
        return self._round(name, self._copy_to_float32(rows, buffer))

    @contextmanager
    def upcast(self, path: str) -> Iterator[dict[str, Tensor]]:
        """Give a module float32 copies of its weights for the length of a `with` block.

        This yields views of the copies, by their stored names. They may be changed in place.
        """
        module = self._model.get_submodule(path)
        parameters: dict[str, nn.Parameter] = dict(module.named_parameters(path))
        loaded = {name: parameter.data for name, parameter in parameters.items()}
        buffers = self._scratch.arrays([weight.shape for weight in loaded.values()])
        views: dict[str, Tensor] = {}
        try:
            for (name, weight), buffer in zip(loaded.items(), buffers, strict=True):
                copy = self._copy_to_float32(weight, buffer)
                parameters[name].data = copy
                for stored_name, view in self.split_fused(name, copy).items():
                    if self._was_cast(stored_name, view):
                        view.copy_(self.read_stored(stored_name))
                    views[stored_name] = self._round(stored_name, view)
            yield views
        finally:
            for name, weight in loaded.items():
                parameters[name].data = weight

    def _copy_to_float32(self, weight: Tensor, buffer: np.ndarray) -> Tensor:
        copy = torch.from_numpy(buffer).copy_(weight)
        self._pages.release()
        return copy.to(self._device)

    def _round(self, name: str, weight: Tensor) -> Tensor:
        """Round a weight in place, if `rounding` asks for that, and return it."""
        if name == HEAD and self.is_tied:
            name = EMBEDDINGS
        dtype = self.rounding.get(name, "float32")
        stored = self.stored.get(name)
        if dtype != "float32" and stored and stored.dtype == np.float32:
            weight.copy_(weight.to(getattr(torch, dtype)))
        return weight

    def _was_cast(self, name: str, loaded: Tensor) -> bool:
        """Return whether loading changed a tensor's dtype, as it does in an export with several.

        Such a tensor is read from its file again, because loading in float32 would not round it.
        """
        stored = self.stored.get(name)
        if stored is None or stored.shape != loaded.shape:
            return False
        return getattr(torch, stored.dtype.name) != self._model.config.dtype

    def split_fused(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        """Return views of the stored tensors that make up a parameter."""
        sizes = self.fusion.sizes(name)
        if sum(sizes) != weight.numel():
            return {name: weight}
        views = {}
        pieces = weight.view(-1).split(sizes)
        for stored_name, piece in zip(self.fusion.groups.get(name, []), pieces, strict=True):
            views[stored_name] = piece.view(self.fusion.shapes[stored_name])
        return views


def _stored_expert_names(family: Family, parameter: str, num_experts: int) -> list[list[str]]:
    """Return, for each expert, the stored tensors that make up its part of a fused parameter."""
    for spec in family.weights.modules.values():
        for suffix, patterns in spec.fused.items():
            if parameter.endswith(f".{spec.path}.{suffix}"):
                prefix = parameter.removesuffix(suffix)
                names = []
                for expert in range(num_experts):
                    names.append(
                        [prefix + pattern.replace("#", str(expert)) for pattern in patterns]
                    )
                return names
    raise KeyError(f"no module of the family declares {parameter} as fused")


class MappedPages:
    """Frees the memory that memory-mapped weights take up once they have been read.

    Only Linux lists a process's mappings. Other systems reclaim the pages when they need them.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        # Holding the tensors keeps their mappings, and so these addresses, from being reused.
        self._tensors = [tensor.data for tensor in tensors if tensor.is_cpu]
        self._ranges: list[tuple[int, int]] = []
        if not _SMAPS.exists():
            return
        addresses = [tensor.data_ptr() for tensor in self._tensors]
        for mapping in _MEMORY_MAPPING.finditer(_SMAPS.read_text(errors="replace")):
            start = int(mapping["start"], 16)
            end = int(mapping["end"], 16)
            # Dropping a page that no file backs, or that was written to, would lose its contents.
            is_safe_to_drop = mapping["inode"] != "0" and mapping["anonymous"] == "0"
            if is_safe_to_drop and any(start <= address < end for address in addresses):
                self._ranges.append((start, end - start))

    def release(self) -> None:
        """Drop the pages. They are read from the files again if they are used again."""
        for start, size in self._ranges:
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED
            )
