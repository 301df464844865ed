"""A conversion in either direction, worked out from metadata alone, and its execution."""

import math
from dataclasses import dataclass, field

import numpy as np

from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.sinks import Sink
from olmo_hybrid.checkpoint.staging import Destination
from olmo_hybrid.checkpoint.tensors import Shape, StoredTensor

from .links import Link, target_shapes
from .stream import stream


@dataclass(frozen=True)
class Plan:
    model_type: str
    dtype: np.dtype
    notes: list[str]
    links: list[Link] = field(repr=False)
    documents: dict[str, bytes] = field(repr=False)
    """Every file besides the weights."""
    sources: dict[str, StoredTensor] = field(repr=False)
    sink: Sink = field(repr=False)

    @property
    def tensors(self) -> dict[str, Shape]:
        """The name and shape of each tensor that is written."""
        return target_shapes(self.links)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors.values()))

    @property
    def files(self) -> list[str]:
        return sorted([*self.sink.files, *self.documents])

    @property
    def nbytes(self) -> int:
        return self.sink.nbytes + sum(map(len, self.documents.values()))

    def write(self, destination: Destination, progress: Progress | None) -> None:
        with destination.staged(self.files, self.nbytes) as folder:
            self.sink.create(folder)
            stream(self.links, self.sources, self.sink, self.dtype, progress)
            # The config comes last, so that what a killed run leaves behind does not load.
            for name, data in self.documents.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
