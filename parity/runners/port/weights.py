"""Find the weights of a port that have the names and shapes of a known family."""

from torch import Tensor, nn

from olmo_hybrid.convert.families.family import HEAD, Family
from olmo_hybrid.convert.hf.fusion import Fusion
from olmo_hybrid.convert.weights.mapping import WeightMapping, target_shapes


def match_weights(
    model: nn.Module, family: Family | None, mappings: list[WeightMapping], num_layers: int
) -> tuple[dict[str, Tensor], list[str]]:
    """Return views of the known weights in the released layout, and the names of the others."""
    if family is None or not mappings:
        return {}, [name for name, _ in model.named_parameters()]
    shapes = target_shapes(mappings)
    fusion = Fusion.of(family, shapes, num_layers)
    embeddings = mappings[0].target
    # These may have fewer rows than the source's, if the vocabulary's padding was dropped.
    vocabulary_matrices = {embeddings.name, mappings[-1].target.name, HEAD}

    known: dict[str, Tensor] = {}
    unknown = []
    for name, weight in model.named_parameters(remove_duplicate=False):
        sizes = fusion.sizes(name)
        if sum(sizes) == weight.numel():
            pieces = weight.data.reshape(-1).split(sizes)
            for part, piece in zip(fusion.groups[name], pieces, strict=True):
                known[part] = piece.view(shapes[part])
        elif shapes.get(name) == weight.shape or (
            name in vocabulary_matrices and weight.shape[1:] == embeddings.shape[1:]
        ):
            known[name] = weight.data
        else:
            unknown.append(name)
    return known, unknown
