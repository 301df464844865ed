"""The plan of an export or an import. It is made from metadata alone, and can then be written."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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


@dataclass(frozen=True)
class Plan:
    """What `convert` or `import_model` writes, or with `dry_run` would write."""

    model_type: str
    dtype: np.dtype
    notes: list[str]
    mappings: list[WeightMapping] = field(repr=False)
    documents: dict[str, bytes] = field(repr=False)
    """The contents of every file besides the weights."""
    sources: dict[str, StoredTensor] = field(repr=False)
    writer: TensorWriter = field(repr=False)
    check_source: Callable[[], None] = field(repr=False)
    """Refuses if the source is incomplete, or has been saved again since it was opened."""
    manifest_fields: dict[str, Any] = field(default_factory=dict, repr=False)
    """What to record in the output's manifest."""
    chat_template: str | None = None
    """Where the chat template came from, if there is one."""
    padding: list[TensorSlice] = field(default_factory=list, repr=False)
    """The rows that no mapping fills, and that stay zero."""
    tied_copies: list[str] = field(default_factory=list, repr=False)
    """Tensors that are written as copies of a tied weight."""
    report: Any = field(default=None, repr=False)
    """The `olmo_hybrid.parity.Report` of `convert(parity=True)`, or else None."""

    def __post_init__(self) -> None:
        check_coverage(self.mappings, self.padding)

    @property
    def tensors(self) -> dict[str, Shape]:
        """The name and shape of each tensor that is written."""
        return target_shapes(self.mappings)

    @property
    def parameters(self) -> int:
        """The number of parameters. A tied weight counts once."""
        return sum(
            math.prod(shape) for name, shape in self.tensors.items() if name not in self.tied_copies
        )

    @property
    def files(self) -> list[str]:
        """The names of the files that are written."""
        return sorted([*self.writer.files, *self.documents])

    @property
    def nbytes(self) -> int:
        """The total size of the files."""
        return self.writer.nbytes + sum(map(len, self.documents.values()))

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` reports."""
        return {
            "model_type": self.model_type,
            "parameters": self.parameters,
            "nbytes": self.nbytes,
            "tensors": self.tensors,
            "files": self.files,
            "chat_template": self.chat_template,
            "notes": self.notes,
            "dtype": self.dtype.name,
            "report": self.report.to_dict() if self.report else None,
        }

    def write(
        self,
        destination: AtomicOutputDir,
        progress: Progress | None,
        on_ready: Callable[[Path], None] | None = None,
    ) -> None:
        """Write the files. If this fails, the destination stays as it was.

        Args:
            destination: The output folder.
            progress: Called as the work advances.
            on_ready: Called with the temporary folder, just before its files are moved.
        """
        with destination.staged(self.files, self.nbytes, self.manifest_fields) as folder:
            self._write_weights(self.writer, folder, progress)
            write_documents(folder, self.documents)
            if on_ready:
                on_ready(folder)
        self.notes.extend(destination.notes)

    def is_written_in(self, folder: Path, progress: Progress | None) -> bool:
        """Return whether an export already holds exactly what `write` would put there."""
        if not all((folder / name).is_file() for name in self.files):
            return False
        if any((folder / name).read_bytes() != data for name, data in self.documents.items()):
            return False
        try:
            self._write_weights(ComparingWriter(self.tensors, self.writer.dtypes), folder, progress)
        except ContentDiffersError:
            return False
        return True

    def _write_weights(self, writer: TensorWriter, folder: Path, progress: Progress | None) -> None:
        self.check_source()
        writer.create(folder)
        stream(self.mappings, self.sources, writer, progress)
        self.check_source()
