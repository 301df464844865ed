"""Pair up the weights of two models for `diff`, whatever their formats.

Both models are mapped to the tensors of one export. Weights that land on the same slice of it are
a pair.
"""

import math
from collections import defaultdict
from dataclasses import replace

from olmo_hybrid.checkpoint.errors import Refusal, join_names
from olmo_hybrid.checkpoint.formats.tensors import Shape, StoredTensor
from olmo_hybrid.convert.architecture import architecture_mismatches, summarize_mismatches
from olmo_hybrid.convert.families.family import HEAD, Family, weight_mappings
from olmo_hybrid.convert.native.base_model import NATIVE_HEAD
from olmo_hybrid.convert.source import HfSource, ModelSource, NativeSource
from olmo_hybrid.convert.weights.changes import ParamPairs, ParamSlice
from olmo_hybrid.convert.weights.mapping import TensorSlice, WeightMapping, target_shapes
from olmo_hybrid.convert.weights.transforms import Chain


def pair_weights(a: ModelSource, b: ModelSource) -> tuple[ParamPairs, list[str]]:
    """Return the paired weights, and a message for each tensor that only one model has.

    For two native models, the pairs go by A's tensor names. Otherwise they go by Hugging Face's.
    """
    family = b.family if isinstance(a, NativeSource) else a.family
    if _shapes_without_vocab(a, family) != _shapes_without_vocab(b, family):
        mismatches = architecture_mismatches(a.architecture, b.architecture, "B")
        differences = join_names(summarize_mismatches(mismatches), 3)
        raise Refusal(
            "architecture_mismatch",
            f"A and B are not of one architecture: {differences}.",
            "diff compares models whose weights have the same shapes.",
        )

    vocab_size = min(a.architecture.vocab_size, b.architecture.vocab_size)
    slices_a = _slices_by_target(a, family, vocab_size)
    slices_b = _slices_by_target(b, family, vocab_size)
    both_native = isinstance(a, NativeSource) and isinstance(b, NativeSource)
    pairs: ParamPairs = defaultdict(list)
    paired_tensors: set[StoredTensor] = set()
    for target, slice_a in slices_a.items():
        is_tied_head = target.name == HEAD and a.architecture.tie_word_embeddings
        if target not in slices_b or (is_tied_head and b.architecture.tie_word_embeddings):
            continue
        name = slice_a.mapping.source.name if both_native and not is_tied_head else target.name
        pairs[name].append((slice_a, slices_b[target]))
        paired_tensors.update((slice_a.tensor, slices_b[target].tensor))

    # Tensors that the family has no mapping for can still be paired by their names.
    unpaired_a = _unpaired_tensors(a, paired_tensors)
    unpaired_b = _unpaired_tensors(b, paired_tensors)
    for name, tensor in list(unpaired_a.items()):
        has_rows = bool(tensor.shape and tensor.nbytes)
        if has_rows and name in unpaired_b and unpaired_b[name].shape == tensor.shape:
            whole = TensorSlice.whole(name, *tensor.shape)
            identity = WeightMapping(whole, whole, Chain(), None)
            slice_a = ParamSlice(identity, unpaired_a.pop(name))
            slice_b = ParamSlice(identity, unpaired_b.pop(name))
            pairs[name].append((slice_a, slice_b))
    if not pairs:
        raise Refusal(
            "tensor_mismatch",
            "A and B have no tensor in common.",
            "Check that both are whole models.",
        )

    messages = []
    for label, unpaired in (("A", unpaired_a), ("B", unpaired_b)):
        for name, tensor in unpaired.items():
            messages.append(f"{name} {list(tensor.shape)} is only in {label}")
    return pairs, messages


def _shapes_without_vocab(model: ModelSource, family: Family) -> dict[str, Shape]:
    """Return the shapes of an untied export, as if the vocabulary had one token."""
    architecture = replace(model.architecture, vocab_size=1, tie_word_embeddings=False)
    return target_shapes(weight_mappings(family, architecture, 1))


def _slices_by_target(
    model: ModelSource, family: Family, vocab_size: int
) -> dict[TensorSlice, ParamSlice]:
    """Return a model's stored weights, by their slices in an untied export of `family`."""
    untied = replace(model.architecture, tie_word_embeddings=False)
    mappings = weight_mappings(family, untied, vocab_size)
    if isinstance(model, HfSource):
        mappings = _from_hf_tensors(model, mappings)
    elif model.architecture.tie_word_embeddings:
        # The head, which is the last mapping, reads the embeddings, which are the first.
        mappings[-1] = replace(mappings[-1], source=mappings[0].source)

    slices = {}
    for mapping in mappings:
        tensor = model.tensors.get(mapping.source.name)
        if tensor and math.prod(tensor.shape) == math.prod(mapping.source.shape):
            slices[mapping.target] = ParamSlice(mapping, tensor)
    return slices


def _from_hf_tensors(model: HfSource, mappings: list[WeightMapping]) -> list[WeightMapping]:
    """Change mappings that read native tensors, so that they read the model's own tensors."""

    def native_weight(mapping: WeightMapping) -> tuple[str, str, int]:
        # The number of rows is left out, since the vocabularies may differ.
        return mapping.source.name, mapping.role, mapping.source.start

    own_mappings = weight_mappings(model.family, model.architecture, model.architecture.vocab_size)
    stored_slices = {native_weight(mapping): mapping.target for mapping in own_mappings}
    result = []
    for mapping in mappings:
        stored_slice = stored_slices.get(native_weight(mapping))
        if stored_slice:
            source = stored_slice.part(0, mapping.target.rows)
            result.append(replace(mapping, source=source, transform=Chain()))
    return result


def _unpaired_tensors(model: ModelSource, paired: set[StoredTensor]) -> dict[str, StoredTensor]:
    tied_heads = (HEAD, NATIVE_HEAD) if model.architecture.tie_word_embeddings else ()
    return {
        name: tensor
        for name, tensor in model.tensors.items()
        if tensor not in paired and name not in tied_heads
    }
