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
from olmo_hybrid.convert.architecture import architecture_mismatches, summarize_mismatches
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.checks.weights import check_all_placed, expected_weight, roundings
from olmo_hybrid.parity.comparison import Comparison
from olmo_hybrid.parity.examination import Examination
from olmo_hybrid.parity.failures import ModelRunError
from olmo_hybrid.parity.findings import Finding, Measured, Outcome, Ran, Unchecked
from olmo_hybrid.parity.options import ParityOptions
from olmo_hybrid.parity.pairings.original import require_same_sizes, require_vocab, source_side
from olmo_hybrid.parity.runners.base import LayerRunner, Weights
from olmo_hybrid.parity.runners.lazy import LazyWeights
from olmo_hybrid.parity.runners.olmo_core import OlmoCoreRunner
from olmo_hybrid.parity.source import NativeSource
from olmo_hybrid_ref import Reference


class _AsExported(OlmoCoreRunner):
    """Gives its weights as an export would hold them, where two native layouts meet."""

    def __init__(
        self, reference: Reference, ids: torch.Tensor, mappings: list[WeightMapping]
    ) -> None:
        super().__init__(reference, ids)
        self._links: dict[str, list[WeightMapping]] = defaultdict(list)
        for mapping in mappings:
            self._links[mapping.target.name].append(mapping)

    @contextmanager
    def layer(self, index: int) -> Iterator[LayerRunner]:
        with super().layer(index) as layer:
            layer.weights = self._exported(layer.weights)
            yield layer

    def outer_weights(self) -> Weights:
        return self._exported(super().outer_weights())

    def _exported(self, own: Any) -> Weights:
        names = {name for name, mappings in self._links.items() if mappings[0].source.name in own}
        return LazyWeights(names, lambda name: expected_weight(self._links[name], name, own))


def against_native(
    other: NativeSource, source: NativeSource, options: ParityOptions, progress: Progress | None
) -> Iterator[Outcome]:
    ids, family = torch.tensor([source.input_ids]), source.family
    mappings, their_links = source.mappings(family), other.mappings(family)
    names = [main_dtype(side.tensors) for side in (source, other)]
    # The wider of the two is rounded as the narrower is stored.
    narrow = min((DTYPES[name] for name in names), key=lambda dtype: dtype.itemsize)
    ours, theirs = (narrow if name == "float32" else DTYPES[name] for name in names)
    outcomes: list[Outcome] = [Measured("length", ids.numel()), Measured("dtype", narrow.name)]
    try:
        original = source_side(source, mappings, {}, ours, options)
        require_same_sizes(original, len(other.architecture.layers), other.architecture.hidden_size)
        require_vocab(original, other.architecture.vocab_size, source.used_vocab, may_pad=True)
        rounding = roundings(their_links, {}, theirs)
        choices = {"device": options.device, "kernels": options.kernels}
        side = _AsExported(Reference(other.checkpoint, rounding, **choices), ids, their_links)
        comparison = Comparison(original, side, ids, Tolerances(options))
        Examination(comparison, mappings, options, outcomes).run(progress)
    except ModelRunError as failure:
        outcomes.append(Finding("load", failure.layer, "the other checkpoint", str(failure)))
    yield from outcomes

    yield Ran("config")
    for text in summarize_mismatches(
        architecture_mismatches(source.architecture, other.architecture, "the other")
    ):
        yield Finding("config", None, CONFIG, text)
    for text in summarize_mismatches(
        sorted({*source.unsupported_settings} ^ {*other.unsupported_settings}, key=str)
    ):
        yield Finding("config", None, CONFIG, f"in only one of the two, {text}")
    if options.check_weights and any(check_all_placed(mappings, source.tensors)):
        yield Unchecked("Tensors that no family has were run but not compared. diff compares them.")
    if source.tokenizer and other.tokenizer:
        yield Ran("tokenizer")
        for text in source.tokenizer.differences(other.tokenizer):
            yield Finding("tokenizer", None, "tokenizer", f"the tokenizers' {text}")
