"""A second native checkpoint against the source."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from olmo_hybrid.checkpoint.formats.dtypes import DTYPES
from olmo_hybrid.checkpoint.formats.tensors import main_dtype
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.convert.architecture import differences, summarise
from olmo_hybrid.convert.weights.links import Link
from olmo_hybrid_ref import Reference

from ..checks.outputs import Judge
from ..checks.weights import check_all_placed, expected_weight, roundings
from ..comparison import Comparison
from ..examination import Examination
from ..failures import ExportFailure
from ..findings import Finding, Measured, Outcome, Ran, Unchecked
from ..options import ParityOptions
from ..sides.lazy import Lazy
from ..sides.olmo_core import OlmoCoreSide
from ..sides.side import Layer, Weights
from ..source import NativeSource
from .original import require_same_sizes, require_vocab, source_side


class _AsExported(OlmoCoreSide):
    """Gives its weights as an export would hold them, where two native layouts meet."""

    def __init__(self, reference: Reference, ids: torch.Tensor, links: list[Link]) -> None:
        super().__init__(reference, ids)
        self._links: dict[str, list[Link]] = defaultdict(list)
        for link in links:
            self._links[link.target.name].append(link)

    @contextmanager
    def layer(self, index: int) -> Iterator[Layer]:
        with super().layer(index) as layer:
            layer.weights = self._exported(layer.weights)
            yield layer

    def outer_weights(self) -> Weights:
        return self._exported(super().outer_weights())

    def _exported(self, own: Any) -> Weights:
        names = {name for name, links in self._links.items() if links[0].source.name in own}
        return Lazy(names, lambda name: expected_weight(self._links[name], name, own))


def against_native(
    other: NativeSource, source: NativeSource, options: ParityOptions, progress: Progress | None
) -> Iterator[Outcome]:
    ids, family = torch.tensor([source.input_ids]), source.family
    links, their_links = source.links(family), other.links(family)
    names = [main_dtype(side.tensors) for side in (source, other)]
    # The wider of the two is rounded as the narrower is stored.
    narrow = min((DTYPES[name] for name in names), key=lambda dtype: dtype.itemsize)
    ours, theirs = (narrow if name == "float32" else DTYPES[name] for name in names)
    outcomes: list[Outcome] = [Measured("length", ids.numel()), Measured("dtype", narrow.name)]
    try:
        original = source_side(source, links, {}, ours, options)
        require_same_sizes(original, len(other.architecture.layers), other.architecture.width)
        require_vocab(original, other.architecture.vocab, source.used_vocab, may_pad=True)
        rounding = roundings(their_links, {}, theirs)
        choices = {"device": options.device, "kernels": options.kernels}
        side = _AsExported(Reference(other.checkpoint, rounding, **choices), ids, their_links)
        comparison = Comparison(original, side, ids, Judge(options))
        Examination(comparison, links, options, outcomes).run(progress)
    except ExportFailure as failure:
        outcomes.append(Finding("load", failure.layer, "the other checkpoint", str(failure)))
    yield from outcomes

    yield Ran("config")
    for text in summarise(differences(source.architecture, other.architecture, "the other")):
        yield Finding("config", None, CONFIG, text)
    for text in summarise(sorted({*source.unplaceable} ^ {*other.unplaceable}, key=str)):
        yield Finding("config", None, CONFIG, f"in only one of the two, {text}")
    if options.check_weights and any(check_all_placed(links, source.tensors)):
        yield Unchecked("Tensors that no family has were run but not compared. diff compares them.")
    if source.tokenizer and other.tokenizer:
        yield Ran("tokenizer")
        for text in source.tokenizer.differences(other.tokenizer):
            yield Finding("tokenizer", None, "tokenizer", f"the tokenizers' {text}")
