"""Tensors that are stored apart in the released layout, and that transformers joins on loading."""

import math
from dataclasses import dataclass

from olmo_hybrid.checkpoint.formats.tensors import Shape, StoredTensor, splice
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.weights.rules import expanded


@dataclass(frozen=True)
class Fusion:
    shapes: dict[str, Shape]
    """Of every tensor in the released layout."""
    groups: dict[str, list[str]]
    """Each fused parameter, with its tensors end to end."""

    @classmethod
    def of(cls, family: Family, shapes: dict[str, Shape], depth: int) -> "Fusion":
        groups = {}
        for index in range(depth):
            for module in family.modules.values():
                prefix = f"model.layers.{index}.{module.path}."
                for fused, members in module.fused.items():
                    found = expanded((*(prefix + member for member in members), ""), shapes)
                    if names := [name for *group, _ in found for name in group]:
                        groups[prefix + fused] = names
        return cls(shapes, groups)

    def sizes(self, fused: str) -> list[int]:
        return [math.prod(self.shapes[name]) for name in self.groups.get(fused, [])]

    def recut(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """The released layout of files in which groups are fused, or cut at other places."""
        result = dict(tensors)
        for fused, names in self.groups.items():
            stored = [fused] if fused in tensors else [name for name in names if name in tensors]
            parts, sizes = [tensors[name] for name in stored], self.sizes(fused)
            wanted = [self.shapes[name] for name in names]
            if (
                [part.shape for part in parts] == wanted
                or sum(math.prod(part.shape) for part in parts) != sum(sizes)
                or any(p.shape[-1:] != wanted[0][-1:] or p.dtype != parts[0].dtype for p in parts)
            ):
                continue
            for name in stored:
                del result[name]
            skip = 0
            for name, shape, size in zip(names, wanted, sizes, strict=True):
                result[name] = splice(name, shape, parts, skip)
                skip += size
        return result
