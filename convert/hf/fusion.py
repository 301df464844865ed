"""Tensors that a released model stores separately, and that transformers fuses as it loads them.

`save_pretrained` may write them fused, so a folder can have either layout.
"""

import math
from dataclasses import dataclass

from olmo_hybrid.checkpoint.formats.tensors import Shape, StoredTensor, splice
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.weights.rules import fill_wildcard, wildcard_values


@dataclass(frozen=True)
class Fusion:
    """Which tensors of a model transformers fuses."""

    shapes: dict[str, Shape]
    """The shape of every tensor in the released layout."""
    groups: dict[str, list[str]]
    """For each fused parameter, the tensors that it concatenates."""

    @classmethod
    def of(cls, family: Family, shapes: dict[str, Shape], num_layers: int) -> "Fusion":
        """Return the fusion for a model whose released layout has the tensors in `shapes`."""
        groups = {}
        for layer in range(num_layers):
            for module in family.weights.modules.values():
                prefix = f"model.layers.{layer}.{module.path}."
                for fused_name, members in module.fused.items():
                    patterns = tuple(prefix + member for member in members)
                    names = [
                        fill_wildcard(pattern, value)
                        for value in wildcard_values(patterns, shapes)
                        for pattern in patterns
                    ]
                    if names:
                        groups[prefix + fused_name] = names
        return cls(shapes, groups)

    def sizes(self, fused_name: str) -> list[int]:
        """Return the number of values in each tensor of a fused parameter."""
        return [math.prod(self.shapes[name]) for name in self.groups.get(fused_name, [])]

    def to_released_layout(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Return stored tensors in the released layout, if they are fused or split differently."""
        result = dict(tensors)
        for fused_name, names in self.groups.items():
            if fused_name in tensors:
                stored_names = [fused_name]
            else:
                stored_names = [name for name in names if name in tensors]
            stored = [tensors[name] for name in stored_names]
            if not self._should_split(fused_name, stored):
                continue
            for name in stored_names:
                del result[name]
            offset = 0
            for name in names:
                result[name] = splice(name, self.shapes[name], stored, offset)
                offset += math.prod(self.shapes[name])
        return result

    def _should_split(self, fused_name: str, stored: list[StoredTensor]) -> bool:
        """Return whether the stored tensors hold a group's values, but in other shapes."""
        wanted_shapes = [self.shapes[name] for name in self.groups[fused_name]]
        if [tensor.shape for tensor in stored] == wanted_shapes:
            return False
        if sum(math.prod(tensor.shape) for tensor in stored) != sum(self.sizes(fused_name)):
            return False
        return all(
            tensor.shape[-1:] == wanted_shapes[0][-1:] and tensor.dtype == stored[0].dtype
            for tensor in stored
        )
