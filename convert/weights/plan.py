"""A conversion in either direction, worked out from metadata alone, and its execution."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from olmo_hybrid.checkpoint.formats.safetensors_files import ComparingWriter, ContentDiffersError
from olmo_hybrid.checkpoint.formats.tensors import Shape, StoredTensor
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.staging import AtomicOutputDir, write_documents
from olmo_hybrid.checkpoint.storage.writers import TensorWriter
from olmo_hybrid.convert.weights.mapping import (
    TensorSlice,
    WeightMapping,
    check_coverage,
    target_shapes,
)
from olmo_hybrid.convert.weights.stream import stream

if TYPE_CHECKING:
    from olmo_hybrid.parity import Report


@dataclass(frozen=True)
class Plan:
    model_type: str
    dtype: np.dtype
    notes: list[str]
    mappings: list[WeightMapping] = field(repr=False)
    documents: dict[str, bytes] = field(repr=False)
    """Every file besides the weights."""
    sources: dict[str, StoredTensor] = field(repr=False)
    sink: TensorWriter = field(repr=False)
    check_source: Callable[[], None] = field(repr=False)
    """Refuses if the source is incomplete, or has been saved again since it was opened."""
    remembered: dict[str, Any] = field(default_factory=dict, repr=False)
    """What the manifest keeps."""
    chat_template: str | None = None
    """Where the chat template came from, if there is one."""
    padding: list[TensorSlice] = field(default_factory=list, repr=False)
    """What stays zero."""
    repeated: list[str] = field(default_factory=list, repr=False)
    """Tensors that are written as copies of a tied weight."""
    report: "Report | None" = field(default=None, repr=False)
    """Of `convert(parity=True)`."""

    def __post_init__(self) -> None:
        check_coverage(self.mappings, self.padding)

    @property
    def tensors(self) -> dict[str, Shape]:
        """The name and shape of each tensor that is written."""
        return target_shapes(self.mappings)

    @property
    def parameters(self) -> int:
        return sum(math.prod(s) for name, s in self.tensors.items() if name not in self.repeated)

    @property
    def files(self) -> list[str]:
        return sorted([*self.sink.files, *self.documents])

    @property
    def nbytes(self) -> int:
        return self.sink.nbytes + sum(map(len, self.documents.values()))

    def to_dict(self) -> dict[str, Any]:
        kept = ("model_type", "parameters", "nbytes", "tensors", "files", "chat_template", "notes")
        return {key: getattr(self, key) for key in kept} | {
            "dtype": self.dtype.name,
            "report": self.report and self.report.to_dict(),
        }

    def write(
        self,
        destination: AtomicOutputDir,
        progress: Progress | None,
        on_ready: Callable[[Path], None] | None = None,
    ) -> None:
        """`on_ready` is shown the finished files just before they move into place."""
        with destination.staged(self.files, self.nbytes, self.remembered) as folder:
            self._fill(self.sink, folder, progress)
            write_documents(folder, self.documents)
            if on_ready:
                on_ready(folder)
        self.notes.extend(destination.notes)

    def is_written_in(self, folder: Path, progress: Progress | None) -> bool:
        """Whether an export already holds just what `write` would put there."""
        if not all((folder / name).is_file() for name in self.files) or any(
            (folder / name).read_bytes() != data for name, data in self.documents.items()
        ):
            return False
        try:
            self._fill(ComparingWriter(self.tensors, self.sink.dtypes), folder, progress)
        except ContentDiffersError:
            return False
        return True

    def _fill(self, sink: TensorWriter, folder: Path, progress: Progress | None) -> None:
        self.check_source()
        sink.create(folder)
        stream(self.mappings, self.sources, sink, progress)
        self.check_source()
