"""Match all the weights of a port with the source's, one layer at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from olmo_hybrid.checkpoint.errors import join_names
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.convert.weights.mapping import TensorSlice, WeightMapping
from olmo_hybrid.convert.weights.transforms import Chain, Transpose
from olmo_hybrid.parity.matching.experts import (
    count_experts,
    experts_in,
    misplaced_experts,
    natural_order,
)
from olmo_hybrid.parity.matching.lines import rounded
from olmo_hybrid.parity.matching.mappings import describe_transform, has_stray_lines, to_mappings
from olmo_hybrid.parity.matching.search import Search
from olmo_hybrid.parity.results import MatchedWeight, MatchResult
from olmo_hybrid.parity.runners.base import ModelRunner
from olmo_hybrid.parity.runners.transformers.weights import MappedPages
from olmo_hybrid.parity.runners.weights import Precision
from olmo_hybrid_ref.reference import Rounding

# This many rows identify the embeddings and the head. The weights check then compares all rows.
_FIRST_ROWS = 256
# Words for the same thing, which help to tell apart weights whose values are equal.
_SYNONYMS = {
    "feed_forward": "mlp",
    "feedforward": "mlp",
    "ffn": "mlp",
    "attention": "attn",
    "layernorm": "norm",
}


@dataclass
class PortWeights:
    """Where a port holds the source's weights."""

    mappings: list[WeightMapping] = field(default_factory=list)
    rounding: dict[str, Rounding] = field(default_factory=dict)
    """How to round each matched tensor of the source, so that it equals the port's."""
    embeddings: Tensor | None = None
    """The port's embedding matrix, with a row for each token."""
    head: Tensor | None = None
    result: MatchResult = field(default_factory=lambda: MatchResult("weights", ran=False))
    """The weights count as checked only once `WeightsCheck` has compared them by the mappings."""


@dataclass
class WeightMatcher:
    """Matches a port's weights with the source's by their values. Names only break ties."""

    source: ModelRunner
    """A runner of the source, whose weights are not rounded."""
    vocabulary_names: tuple[str, str]
    """What the source calls its embedding matrix and its head."""
    used_vocab_size: int
    precision: Precision
    family_mappings: Sequence[WeightMapping]
    """The mappings of the source's family, if it has one. The port may use some of its names."""

    def __post_init__(self) -> None:
        self._found = PortWeights()
        self._unmatched: list[str] = []
        self._unused: list[str] = []
        self._family_names: dict[str, set[str]] = {}
        for mapping in self.family_mappings:
            self._family_names.setdefault(mapping.target.name, set()).add(mapping.source.name)

    def match(
        self, model: nn.Module, layer_paths: Sequence[str], progress: Progress | None = None
    ) -> PortWeights:
        """Return the mappings to a model's weights, and a result that names those without one.

        Args:
            model: The port.
            layer_paths: The path of each of its layers.
            progress: Called after each layer.
        """
        weights = stored_weights(model)
        if len(layer_paths) != self.source.num_layers:
            layer_paths = []
            self._unused.append("the weights of its layers")
        pages = MappedPages(weights.values())
        in_layers: set[int] = set()
        for index, path in enumerate(layer_paths):
            layer_weights = {name: weights[name] for name in weights if name.startswith(f"{path}.")}
            in_layers.update(map(id, layer_weights.values()))
            with self.source.layer(index) as layer:
                self._match_group(layer.weights or {}, _without_aliases(layer_weights), index)
            pages.release()
            if progress:
                progress("Matching weights", index + 1, len(layer_paths))

        outer = {name: weight for name, weight in weights.items() if id(weight) not in in_layers}
        outer = _without_aliases(outer)
        for name in self._match_vocabulary(outer):
            del outer[name]
        self._match_group(self.source.outer_weights() or {}, outer, None)

        result = self._found.result
        result.matched = [_describe(mapping) for mapping in self._found.mappings]
        result.unmatched = {"port": self._unmatched, "source": self._unused}
        if self._unmatched:
            result.unchecked.append(
                f"These weights of the port are not in the source: {join_names(self._unmatched)}."
            )
        if self._unused:
            result.unchecked.append(
                f"These weights of the source were not found in full: {join_names(self._unused)}."
            )
        return self._found

    def _match_group(
        self, source: Mapping[str, Any], port: dict[str, Tensor], layer: int | None
    ) -> None:
        """Match the weights of one layer, or those outside the layers."""
        result = self._found.result
        search = Search(source, port, self.precision, self._affinity)
        search.run(self.source.hidden_size)
        num_experts = count_experts(source, self.source.hidden_size)
        for match in sorted(search.matches, key=lambda match: natural_order(match.port.name)):
            stacked = experts_in(match.source.name, num_experts)
            self._found.mappings += to_mappings(match, layer, stacked)
            self._found.rounding[match.source.name] = match.encoding.rounding
            if has_stray_lines(match):
                name = match.port.name
                message = f"{name} has a few rows of the source's {match.source.name} out of order"
                result.fail(name, message, layer)

        unused = search.unused
        for name, weight in search.unmatched.items():
            meant = (
                search.nearly_matched.get(name)
                or self._nearly_equal_vector(name, weight, source, unused)
                or self._named_like(name, unused)
            )
            if meant:
                result.fail(name, f"{name} differs from the source's {meant}", layer)
        self._unmatched += search.unmatched
        self._unused += unused
        if not unused:
            for name in misplaced_experts(search.matches, num_experts):
                message = f"the experts of the source's {name} are not stored alike and in order"
                result.fail(name, message, layer)

    def _match_vocabulary(self, port: dict[str, Tensor]) -> set[str]:
        """Find the embedding matrix and the head, and return the port's names for them."""
        tokens = range(min(_FIRST_ROWS, self.used_vocab_size))
        embeddings_name, head_name = self.vocabulary_names
        taken: set[str] = set()
        embeddings = self.source.embeddings(tokens)
        self._found.embeddings = self._find_matrix(embeddings_name, embeddings, port, taken)
        head = self.source.head(tokens).weight
        self._found.head = self._find_matrix(head_name, head, port, taken)
        return taken

    def _find_matrix(
        self, source_name: str, first_rows: Tensor | None, port: dict[str, Tensor], taken: set[str]
    ) -> Tensor | None:
        """Return the port's matrix that starts with these rows, and add its name to `taken`."""
        assert first_rows is not None
        # A port may store tied weights twice, so a matrix that is not yet taken comes first.
        for name in sorted(port, key=lambda name: name in taken):
            weight = port[name].detach()
            if weight.ndim != 2:
                continue
            rounding = Rounding(self.precision.dtype(name))
            expected = rounded(first_rows.cpu(), rounding)
            for transform, matrix in ((Chain(), weight), (Chain((Transpose(),)), weight.T)):
                num_rows, width = matrix.shape
                if width != self.source.hidden_size or num_rows < self.used_vocab_size:
                    continue
                if not _mostly_equal(expected, matrix[: len(expected)]):
                    continue
                # Either vocabulary may have more padding than the other.
                rows = min(num_rows, self.source.vocab_size)
                source = TensorSlice(source_name, (self.source.vocab_size, width), 0, rows)
                target = TensorSlice(name, (num_rows, width), 0, rows)
                if transform.transposes:
                    target = TensorSlice(name, (width, num_rows), 0, width, (0, rows))
                self._found.mappings.append(WeightMapping(source, target, transform, None))
                self._found.rounding[source_name] = rounding
                taken.add(name)
                return matrix
        self._unused.append(source_name)
        return None

    def _nearly_equal_vector(
        self, name: str, weight: Tensor, source: Mapping[str, Any], unused: list[str]
    ) -> str | None:
        """Return an unused vector of the source that equals this one in most of its values."""
        rounding = Rounding(self.precision.dtype(name))
        for source_name in unused:
            if weight.ndim == 1 and tuple(source[source_name].shape) == weight.shape:
                values = source[source_name][0 : len(weight)].cpu()
                if _mostly_equal(rounded(values, rounding), weight):
                    return source_name
        return None

    def _named_like(self, name: str, unused: list[str]) -> str | None:
        """Return the unused tensor of the source that its family would store under this name."""
        return min(self._family_names.get(name, set()).intersection(unused), default=None)

    def _affinity(self, source_name: str, port_name: str) -> float:
        if source_name in self._family_names.get(port_name, ()):
            return 2
        return _similarity(source_name, port_name)


def stored_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's parameters and persistent buffers, under each of their names."""
    state = model.state_dict(keep_vars=True)
    buffers = model.named_buffers(remove_duplicate=False)
    weights: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    weights |= {name: buffer for name, buffer in buffers if name in state}
    return {name: weight for name, weight in weights.items() if weight.numel()}


def _without_aliases(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return each tensor once, under its first name, with at least one axis."""
    first_names: dict[int, str] = {}
    for name, weight in weights.items():
        first_names.setdefault(id(weight), name)
    return {name: torch.atleast_1d(weights[name].detach()) for name in first_names.values()}


def _mostly_equal(expected: Tensor, actual: Tensor) -> bool:
    return bool((expected == actual.to("cpu", torch.float32)).float().mean() > 0.5)


@lru_cache(maxsize=4096)
def _similarity(source_name: str, port_name: str) -> float:
    for word, synonym in _SYNONYMS.items():
        source_name = source_name.replace(word, synonym)
        port_name = port_name.replace(word, synonym)
    return SequenceMatcher(None, source_name, port_name).ratio()


def _describe(mapping: WeightMapping) -> MatchedWeight:
    return MatchedWeight(
        mapping.layer,
        mapping.source.name,
        _describe_slice(mapping.source),
        mapping.target.name,
        _describe_slice(mapping.target),
        describe_transform(mapping.transform),
    )


def _describe_slice(part: TensorSlice) -> str:
    """Return a slice in PyTorch's notation. That is no text for a whole tensor."""
    text = f".view({', '.join(map(str, part.shape))})" if part.stored else ""
    rows = ":" if part.rows == part.shape[0] else f"{part.start}:{part.stop}"
    if part.columns and part.values_per_row < part.row_size:
        return f"{text}[{rows}, {part.columns[0]}:{part.columns[1]}]"
    return text if rows == ":" else f"{text}[{rows}]"
