"""A model of either format, in the terms that `diff` compares."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, listed
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.step import in_shapes
from olmo_hybrid.checkpoint.storage.documents import read_object
from olmo_hybrid.checkpoint.storage.downloads import is_hub_id, local_or_hub
from olmo_hybrid.checkpoint.storage.opening import open_folder
from olmo_hybrid.checkpoint.storage.places import Location, Place

from .architecture import Architecture, differences, summarise
from .families.family import EMBEDDINGS, HEAD, Family
from .hf.files import ADAPTER, GENERATION
from .hf.fusion import Fusion
from .hf.model import HfModel, open_hf_folder, stored_tensors, text_model
from .hf.runtime_files import ADAPTER_WEIGHTS, content_digest, runtime_files
from .kinds import is_native
from .native.opening import open_source
from .support import assess
from .usage.origin import trace_lineage
from .usage.settings import plan_usage
from .usage.tokenizer import FILE, SourceTokenizer, own_tokenizer, read_tokenizer
from .usage.told import Told
from .weights.changes import Half
from .weights.links import Link, Span, source_shapes, target_shapes
from .weights.transforms import Chain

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

    def halves(self, family: Family, vocab: int) -> dict[Span, Half]:
        """Its stored weights, by the place that each has in an untied export of `family`."""
        untied = replace(self.arch, tied=False)
        links = family.links(untied, vocab)
        if self.config is not None:
            own = self.family.links(self.arch, self.arch.vocab)
            places = {(k.source.name, k.role, k.source.start): k.target for k in own}
            links = [
                replace(link, source=place.part(0, link.target.rows), transform=Chain())
                for link in links
                if (place := places.get((link.source.name, link.role, link.source.start)))
            ]
        elif self.arch.tied:
            links[-1] = replace(links[-1], source=links[0].source)
        return {
            link.target: Half(link, tensor)
            for link in links
            if (tensor := self.tensors.get(link.source.name))
            and math.prod(tensor.shape) == math.prod(link.source.shape)
        }


def paired(a: Described, b: Described) -> tuple[dict[str, list[tuple[Half, Half]]], list[str]]:
    """The weights of both, and the tensors that only one has.

    Two native models go by A's names, and any others by Hugging Face's.
    """
    family = b.family if a.config is None else a.family
    shapes = [target_shapes(family.links(replace(m.arch, vocab=1, tied=False), 1)) for m in (a, b)]
    if shapes[0] != shapes[1]:
        unlike = summarise(differences(a.arch, b.arch, "B"))
        raise Refusal(
            f"A and B are not of one architecture: {listed(unlike, 3)}. "
            "diff compares models whose weights have the same shapes."
        )
    ours, theirs = (m.halves(family, min(a.arch.vocab, b.arch.vocab)) for m in (a, b))
    pairs = defaultdict(list)
    for place, half in ours.items():
        if place in theirs and not (place.name == HEAD and a.arch.tied and b.arch.tied):
            is_own = (
                a.config is None and b.config is None and not (place.name == HEAD and a.arch.tied)
            )
            pairs[half.link.source.name if is_own else place.name].append((half, theirs[place]))
    used = {half.tensor for group in pairs.values() for pair in group for half in pair}
    left = [
        {
            name: tensor
            for name, tensor in model.tensors.items()
            if tensor not in used and not (model.arch.tied and name in (HEAD, _NATIVE_HEAD))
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
            link = Link(span := Span.whole(name, *tensor.shape), span, Chain(), None)
            pairs[name].append((Half(link, left[0].pop(name)), Half(link, left[1].pop(name))))
    if not pairs:
        raise Refusal("A and B have no tensor in common. Check that both are whole models.")
    lone = zip("AB", left, strict=True)
    return pairs, [
        f"{name} {list(t.shape)} is only in {side}" for side, own in lone for name, t in own.items()
    ]


def describe(location: Location, config: Location | None) -> Described:
    return _native(location, config) if is_native(location, otherwise=True) else _exported(location)


def _native(location: Location, config: Location | None) -> Described:
    checkpoint = open_source(location, config)
    checkpoint.check_files()
    support, lineage = assess(checkpoint.model), trace_lineage(checkpoint)
    arch, family, tensors = support.architecture, support.nearest, checkpoint.tensors
    links = family.links(arch, arch.vocab)
    if not support.reasons or support.custom_code_helps:
        in_shapes(tensors, source_shapes(links), [links[-1].source.name] * arch.tied)
    tokenizer = own_tokenizer(checkpoint, lineage, ask_hub=False)
    usage = plan_usage(checkpoint, arch.vocab, tokenizer, Told(origin=lineage.origin))
    return Described(
        str(checkpoint.step),
        arch,
        family,
        tensors,
        tokenizer,
        usage.length,
        usage.generation,
        checkpoint.check_files,
        extras=tuple(summarise(support.unplaceable)),
        notes=tuple(checkpoint.config_notes),
    )


def _exported(location: Location) -> Described:
    folder = open_folder(location) if Place(location).is_url else open_hf_folder(location, None)
    if is_hub_id(location) and folder.has(ADAPTER):
        # This adds to the snapshot, which is named after its commit.
        local_or_hub(location, ADAPTER_WEIGHTS, folder.name)
    config, family, wrapper = text_model(read_object(folder, CONFIG))
    if wrapper and "quantization_config" in wrapper:
        config = config | {"quantization_config": wrapper["quantization_config"]}
    model = HfModel(folder, config, family)  # type: ignore[arg-type]
    arch = family.read(config)
    shapes = target_shapes(family.links(arch, arch.vocab))
    tensors = Fusion.of(family, shapes, len(arch.layers)).recut(stored_tensors(folder, family))
    if arch.tied and HEAD in tensors:
        tensors.setdefault(EMBEDDINGS, tensors[HEAD])
    return Described(
        str(Place(location)),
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
