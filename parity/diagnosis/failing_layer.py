"""A layer that fails, with all that the diagnosis needs to know about it."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from torch import Tensor

from olmo_hybrid.checkpoint.formats.tensors import Shape
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.parity.checks.base import LayerPair
from olmo_hybrid.parity.runners.base import Weights
from olmo_hybrid.parity.runners.transformers.layer import TransformersLayer
from olmo_hybrid.parity.runners.transformers.runner import TransformersRunner
from olmo_hybrid.parity.runners.weights import LazyWeights, expected_weight

_MAX_EXPERTS_EXAMINED = 4
_EXPERT = re.compile(r"\.experts\.\d+\.")


@dataclass
class FailingLayer:
    """One failing layer of an export.

    Its methods name tensors relative to the layer, as in `mlp.up_proj.weight`.
    """

    export: TransformersRunner
    pair: LayerPair
    mappings: list[WeightMapping]

    @property
    def runner(self) -> TransformersLayer:
        return cast(TransformersLayer, self.pair.candidate)

    @property
    def prefix(self) -> str:
        """What turns a relative name into a full one, such as `model.layers.3.`."""
        return self.runner.prefix

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The shape of each weight in the loaded layer."""
        return {name.removeprefix(self.prefix): shape for name, shape in self.runner.shapes.items()}

    @property
    def weights(self) -> Weights:
        """The weights as transformers loaded them."""
        return LazyWeights(self.shapes, lambda name: self.runner.weights[self.prefix + name])

    @cached_property
    def roles(self) -> dict[str, str]:
        """What each weight is in OLMo-core's terms, which are the same in every family."""
        return {
            mapping.target.name.removeprefix(self.prefix): mapping.role for mapping in self.mappings
        }

    def source_weight(self, name: str) -> Tensor:
        """Return the values that a weight should have."""
        return expected_weight(self.mappings, self.prefix + name, self.pair.original.weights or {})

    def missing_weights(self) -> list[str]:
        """Return the weights that are not stored, which transformers filled at random."""
        return [
            name for name in self.shapes if self.prefix + name not in self.export.weights.stored
        ]

    def read_unloaded_tensors(self) -> dict[str, Tensor]:
        """Return tensors that are stored for this layer, but with a wrong name or shape."""
        names = []
        for name, tensor in self.export.weights.stored.items():
            has_values = bool(tensor.shape) and tensor.nbytes > 0
            was_loaded = self.runner.shapes.get(name) == tensor.shape
            if name.startswith(self.prefix) and has_values and not was_loaded:
                names.append(name.removeprefix(self.prefix))
        return {
            name: self.export.weights.read_stored(self.prefix + name)
            for name in limit_experts(names)
        }


def limit_experts(names: Collection[str]) -> list[str]:
    """Return tensor names without those of later experts. A few experts show the fault as well."""
    kept_names = []
    kept_experts: set[str] = set()
    for name in names:
        if _EXPERT.search(name):
            expert = name.rsplit(".", 2)[0]
            if expert not in kept_experts and len(kept_experts) == _MAX_EXPERTS_EXAMINED:
                continue
            kept_experts.add(expert)
        kept_names.append(name)
    return kept_names
