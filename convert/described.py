"""A model of either format, in the terms that `diff` compares."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, join_names
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.step import require_shapes
from olmo_hybrid.checkpoint.storage.documents import read_object
from olmo_hybrid.checkpoint.storage.downloads import is_hub_id, local_or_hub
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation
from olmo_hybrid.checkpoint.storage.opening import open_folder
from olmo_hybrid.convert.architecture import (
    Architecture,
    architecture_mismatches,
    summarize_mismatches,
)
from olmo_hybrid.convert.families.family import EMBEDDINGS, HEAD, Family
from olmo_hybrid.convert.families.support import assess_support
from olmo_hybrid.convert.hf.files import ADAPTER, GENERATION
from olmo_hybrid.convert.hf.fusion import Fusion
from olmo_hybrid.convert.hf.model import HfModel, open_hf_folder, stored_tensors, text_model
from olmo_hybrid.convert.hf.runtime_files import ADAPTER_WEIGHTS, content_digest, runtime_files
from olmo_hybrid.convert.kinds import is_native
from olmo_hybrid.convert.metadata.export_metadata import ExportMetadata
from olmo_hybrid.convert.metadata.generation_settings import plan_generation_settings
from olmo_hybrid.convert.metadata.provenance import trace_lineage
from olmo_hybrid.convert.metadata.tokenizer import (
    FILE,
    SourceTokenizer,
    own_tokenizer,
    read_tokenizer,
)
from olmo_hybrid.convert.native.opening import open_source
from olmo_hybrid.convert.weights.changes import ParamSlice
from olmo_hybrid.convert.weights.mapping import (
    TensorSlice,
    WeightMapping,
    source_shapes,
    target_shapes,
)
from olmo_hybrid.convert.weights.transforms import Chain

_NATIVE_HEAD = "lm_head.w_out.weight"


@dataclass(frozen=True)
class Described:
    name: str
    arch: Architecture
    family: Family
    tensors: dict[str, StoredTensor]
    tokenizer: SourceTokenizer | None
    length: int | None
    generation: dict[str, Any]
    check_unchanged: Callable[[], None]
    config: dict[str, Any] | None = None
    """Of a Hugging Face model."""
    extras: tuple[str, ...] = ()
    """Settings of a native model that no family has."""
    notes: tuple[str, ...] = ()
    files: dict[str, str] = field(default_factory=dict)
    """A digest of each file that a runtime would load with a Hugging Face model, such as code."""
    known_code: tuple[str, ...] = ()
    """Those of `files` that are a bundled model as it was released."""

    def halves(self, family: Family, vocab: int) -> dict[TensorSlice, ParamSlice]:
        """Its stored weights, by the place that each has in an untied export of `family`."""
        untied = replace(self.arch, tie_word_embeddings=False)
        mappings = family.mappings(untied, vocab)
        if self.config is not None:
            own = self.family.mappings(self.arch, self.arch.vocab_size)
            places = {(k.source.name, k.role, k.source.start): k.target for k in own}
            mappings = [
                replace(mapping, source=place.part(0, mapping.target.rows), transform=Chain())
                for mapping in mappings
                if (place := places.get((mapping.source.name, mapping.role, mapping.source.start)))
            ]
        elif self.arch.tie_word_embeddings:
            mappings[-1] = replace(mappings[-1], source=mappings[0].source)
        return {
            mapping.target: ParamSlice(mapping, tensor)
            for mapping in mappings
            if (tensor := self.tensors.get(mapping.source.name))
            and math.prod(tensor.shape) == math.prod(mapping.source.shape)
        }


def paired(
    a: Described, b: Described
) -> tuple[dict[str, list[tuple[ParamSlice, ParamSlice]]], list[str]]:
    """The weights of both, and the tensors that only one has.

    Two native models go by A's names, and any others by Hugging Face's.
    """
    family = b.family if a.config is None else a.family
    shapes = [
        target_shapes(family.mappings(replace(m.arch, vocab_size=1, tie_word_embeddings=False), 1))
        for m in (a, b)
    ]
    if shapes[0] != shapes[1]:
        unlike = summarize_mismatches(architecture_mismatches(a.arch, b.arch, "B"))
        raise Refusal(
            "architecture_mismatch",
            f"A and B are not of one architecture: {join_names(unlike, 3)}.",
            "diff compares models whose weights have the same shapes.",
        )
    ours, theirs = (m.halves(family, min(a.arch.vocab_size, b.arch.vocab_size)) for m in (a, b))
    pairs = defaultdict(list)
    for place, half in ours.items():
        if place in theirs and not (
            place.name == HEAD and a.arch.tie_word_embeddings and b.arch.tie_word_embeddings
        ):
            is_own = (
                a.config is None
                and b.config is None
                and not (place.name == HEAD and a.arch.tie_word_embeddings)
            )
            pairs[half.mapping.source.name if is_own else place.name].append((half, theirs[place]))
    used = {half.tensor for group in pairs.values() for pair in group for half in pair}
    left = [
        {
            name: tensor
            for name, tensor in model.tensors.items()
            if tensor not in used
            and not (model.arch.tie_word_embeddings and name in (HEAD, _NATIVE_HEAD))
        }
        for model in (a, b)
    ]
    # What no family has a place for can still be compared by its name.
    for name, tensor in list(left[0].items()):
        if (
            tensor.shape
            and tensor.nbytes
            and name in left[1]
            and left[1][name].shape == tensor.shape
        ):
            mapping = WeightMapping(
                span := TensorSlice.whole(name, *tensor.shape), span, Chain(), None
            )
            pairs[name].append(
                (ParamSlice(mapping, left[0].pop(name)), ParamSlice(mapping, left[1].pop(name)))
            )
    if not pairs:
        raise Refusal(
            "tensor_mismatch",
            "A and B have no tensor in common.",
            "Check that both are whole models.",
        )
    lone = zip("AB", left, strict=True)
    return pairs, [
        f"{name} {list(t.shape)} is only in {side}" for side, own in lone for name, t in own.items()
    ]


def describe(location: Location, config: Location | None) -> Described:
    return _native(location, config) if is_native(location, otherwise=True) else _exported(location)


def _native(location: Location, config: Location | None) -> Described:
    checkpoint = open_source(location, config)
    checkpoint.check_files()
    support, lineage = assess_support(checkpoint.model), trace_lineage(checkpoint)
    arch, family, tensors = support.architecture, support.nearest, checkpoint.tensors
    mappings = family.mappings(arch, arch.vocab_size)
    if not support.reasons or support.custom_code_helps:
        require_shapes(
            tensors, source_shapes(mappings), [mappings[-1].source.name] * arch.tie_word_embeddings
        )
    tokenizer = own_tokenizer(checkpoint, lineage, ask_hub=False)
    usage = plan_generation_settings(
        checkpoint, arch.vocab_size, tokenizer, ExportMetadata(origin=lineage.origin)
    )
    return Described(
        str(checkpoint.step),
        arch,
        family,
        tensors,
        tokenizer,
        usage.length,
        usage.generation,
        checkpoint.check_files,
        extras=tuple(summarize_mismatches(support.unsupported_settings)),
        notes=tuple(checkpoint.config_notes),
    )


def _exported(location: Location) -> Described:
    folder = (
        open_folder(location) if ParsedLocation(location).is_url else open_hf_folder(location, None)
    )
    if is_hub_id(location) and folder.has(ADAPTER):
        # This adds to the snapshot, which is named after its commit.
        local_or_hub(location, ADAPTER_WEIGHTS, folder.name)
    config, family, wrapper = text_model(read_object(folder, CONFIG))
    if wrapper and "quantization_config" in wrapper:
        config = config | {"quantization_config": wrapper["quantization_config"]}
    model = HfModel(folder, config, family)  # type: ignore[arg-type]
    arch = family.read(config)
    shapes = target_shapes(family.mappings(arch, arch.vocab_size))
    tensors = Fusion.of(family, shapes, len(arch.layers)).recut(stored_tensors(folder, family))
    if arch.tie_word_embeddings and HEAD in tensors:
        tensors.setdefault(EMBEDDINGS, tensors[HEAD])
    return Described(
        str(ParsedLocation(location)),
        arch,
        family,
        tensors,
        read_tokenizer(folder) if folder.has(FILE) else None,
        (family.defaults | config).get("max_position_embeddings"),
        read_object(folder, GENERATION) if folder.has(GENERATION) else {},
        folder.check_unchanged,
        config,
        files={file: content_digest(folder, file) for file in runtime_files(folder)},
        known_code=() if model.has_foreign_code else tuple(model.known_code),
    )
