"""Search the weights of one layer of the source for those of the same layer of a port."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import combinations
from typing import Any

import numpy as np
from torch import Tensor

from olmo_hybrid.parity.matching.lines import Encoding, Lines, Match, hash_lines, ways_to_cut
from olmo_hybrid.parity.matching.mappings import split_runs
from olmo_hybrid.parity.runners.weights import Precision
from olmo_hybrid_ref.reference import Rounding

Affinity = Callable[[str, str], float]
"""Given a source's and a port's tensor name, says how likely it is that they belong together."""

# A norm's weight may be stored minus one, by the port or by the source.
_SHIFTS = (-1.0, 1.0)
_MAX_SHIFTED_VALUES = 1 << 17
_NO_LINE = -1


class _Index:
    """Lines of several source tensors, numbered one after the other, and sorted by their hash."""

    def __init__(self, cuts: list[Lines], hashes: list[np.ndarray]) -> None:
        self.cuts = cuts
        counts = [lines.count for lines in cuts]
        self.starts = np.cumsum([0, *counts])
        self.cut_of = np.repeat(np.arange(len(cuts)), counts)
        self.hashes = np.concatenate(hashes)
        self.by_hash = np.argsort(self.hashes, kind="stable")
        self.sorted_hashes = self.hashes[self.by_hash]
        self.is_free = np.ones(len(self.hashes), bool)

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where the lines with each hash start and stop in `by_hash`."""
        starts = np.searchsorted(self.sorted_hashes, hashes, "left")
        return starts, np.searchsorted(self.sorted_hashes, hashes, "right")

    def in_one_cut(self, first: int, second: int) -> bool:
        return self.cut_of[first] == self.cut_of[second]


class Search:
    """Matches each tensor of a port either completely or not at all.

    Args:
        source: The source's weights in float32, not yet rounded.
        port: The port's weights.
        precision: The dtypes that the port's weights were rounded to.
        affinity: Decides between source tensors whose values are equal.
    """

    def __init__(
        self,
        source: Mapping[str, Any],
        port: Mapping[str, Tensor],
        precision: Precision,
        affinity: Affinity,
    ) -> None:
        self.matches: list[Match] = []
        self.unmatched = {name: weight.contiguous() for name, weight in port.items()}
        """The port's tensors that have no match."""
        self.nearly_matched: dict[str, str] = {}
        """For a port's tensor, a source's tensor that most of its lines were found in."""
        self._source = source
        self._shapes = {name: tuple(source[name].shape) for name in source}
        self._precision = precision
        self._affinity = affinity
        self._used: dict[str, tuple[Lines, np.ndarray]] = {}
        """For a source tensor that has a match: how it was cut, and which lines are used."""
        self._hashes: dict[tuple[Lines, Rounding | None, float], np.ndarray] = {}

    @property
    def unused(self) -> list[str]:
        """The source's tensors that the port holds only in part, or not at all."""
        return [
            name
            for name, shape in self._shapes.items()
            if math.prod(shape) and not (name in self._used and self._used[name][1].all())
        ]

    def run(self, hidden_size: int) -> None:
        """Try the likeliest layouts first, since each try reads the tensors that are left."""
        row_lengths = {weight.shape[-1] for weight in self.unmatched.values()}
        for length in sorted(row_lengths - {1}, reverse=True):
            self._try(length, whole_rows_only=True)
        self._try(hidden_size)
        for length in self._likely_lengths():
            self._try(length)

        # A vector, such as a bias, is interleaved or permuted as the rows of its matrix are.
        runs = [run for match in self.matches for run in split_runs(match)]
        for order in dict.fromkeys(run.order for run in runs if run.order):
            self._try(len(order), order=order)
        if any(weight.ndim == 1 for weight in self.unmatched.values()):
            for length in sorted({run.num_lines for run in runs} - {1}, reverse=True):
                self._try(length)

        # A port may hold a weight twice, as it does if it repeats its key and value heads.
        for length in dict.fromkeys(match.source.length for match in self.matches):
            self._try(length, may_reuse=True)

    def _likely_lengths(self) -> list[int]:
        """Return the sizes of the axes that are left, and then their common divisors."""
        port_shapes = [tuple(weight.shape) for weight in self.unmatched.values()]
        shapes = [*port_shapes, *(self._shapes[name] for name in self.unused)]
        sizes = {size for shape in shapes for size in shape} - {1}
        divisors = {math.gcd(*pair) for pair in combinations(sizes, 2)} - sizes - {1}
        lengths = [*sorted(sizes, reverse=True), *sorted(divisors, reverse=True)]
        if any(math.prod(shape) == 1 for shape in port_shapes):
            lengths.append(1)
        return lengths

    def _try(
        self,
        length: int,
        *,
        whole_rows_only: bool = False,
        order: tuple[int, ...] = (),
        may_reuse: bool = False,
    ) -> None:
        """Match the port's remaining tensors by lines of one length."""

        def cut(name: str, shape: tuple[int, ...]) -> list[Lines]:
            if whole_rows_only:
                return [Lines(name, shape, length)] if shape[-1:] == (length,) else []
            # In a tensor that has many, single values are equal by chance.
            if length == 1 and math.prod(shape) > 1:
                return []
            return ways_to_cut(name, shape, length)

        for encoding, port_names in self._encodings().items():
            port_cuts = [
                lines
                for name in port_names
                if name in self.unmatched
                for lines in cut(name, tuple(self.unmatched[name].shape))
            ]
            source_cuts = []
            for name in self._shapes if may_reuse else self.unused:
                shape = self._shapes[name]
                if encoding.shift and math.prod(shape) > _MAX_SHIFTED_VALUES:
                    continue
                cuts = cut(name, shape)
                if order and len(shape) == 1 and cuts:
                    cuts.append(Lines(name, shape, length, order=order))
                source_cuts += [lines for lines in cuts if self._used_lines(lines) is not None]
            if port_cuts and source_cuts:
                self._match_cuts(port_cuts, source_cuts, encoding, may_reuse=may_reuse)

    def _encodings(self) -> dict[Encoding, list[str]]:
        """Return each way in which values may be stored, and the port's tensors to try it on."""
        names_by_encoding: dict[Encoding, list[str]] = {}
        for name, weight in self.unmatched.items():
            dtype = self._precision.dtype(name)
            encodings = [Encoding(Rounding(dtype))]
            if weight.numel() <= _MAX_SHIFTED_VALUES:
                for shift in _SHIFTS:
                    encodings.append(Encoding(Rounding(dtype, shift), shift))
                    encodings.append(Encoding(Rounding(dtype), shift))
            for encoding in encodings:
                names_by_encoding.setdefault(encoding, []).append(name)
        return names_by_encoding

    def _match_cuts(
        self,
        port_cuts: list[Lines],
        source_cuts: list[Lines],
        encoding: Encoding,
        *,
        may_reuse: bool,
    ) -> None:
        source_hashes = [
            self._hash(self._source, lines, encoding.rounding, 0.0) for lines in source_cuts
        ]
        index = _Index(source_cuts, source_hashes)
        cuts_by_name: dict[str, list[int]] = {}
        for number, lines in enumerate(source_cuts):
            cuts_by_name.setdefault(lines.name, []).append(number)

        def mark_used(names: Iterable[str]) -> None:
            for name in names:
                for number in cuts_by_name[name]:
                    used = self._used_lines(source_cuts[number])
                    is_free = False if used is None else ~used | may_reuse
                    index.is_free[index.starts[number] : index.starts[number + 1]] = is_free

        mark_used(cuts_by_name)
        # Of equal tensors, the one with the most fitting name chooses first.
        for port in sorted(port_cuts, key=lambda port: -self._priority(port, index, encoding)):
            if port.name not in self.unmatched:
                continue
            hashes = self._hash(self.unmatched, port, None, encoding.shift)
            chosen = self._choose_lines(port.name, hashes, index, may_reuse=may_reuse)
            if chosen is not None:
                mark_used(self._accept(port, chosen, index, encoding))

    def _priority(self, port: Lines, index: _Index, encoding: Encoding) -> float:
        """Return the best affinity among the tensors that have the first line of `port`."""
        hashes = self._hash(self.unmatched, port, None, encoding.shift)
        starts, stops = index.find(hashes[:1])
        cuts = np.unique(index.cut_of[index.by_hash[starts[0] : stops[0]]])
        return max((self._affinity(index.cuts[cut].name, port.name) for cut in cuts), default=0)

    def _choose_lines(
        self, name: str, hashes: np.ndarray, index: _Index, *, may_reuse: bool
    ) -> np.ndarray | None:
        """Return a free line of the index for each hash, or None if some hash has none."""
        starts, stops = index.find(hashes)
        is_found = stops > starts
        if not is_found.all():
            is_unique = stops - starts == 1
            if is_found.mean() >= 0.5 and is_unique.any():
                cuts = index.cut_of[index.by_hash[starts[is_unique]]]
                self.nearly_matched[name] = index.cuts[np.bincount(cuts).argmax()].name
            return None

        chosen = np.where(stops - starts == 1, index.by_hash[starts], _NO_LINE)
        certain = np.flatnonzero(chosen != _NO_LINE)
        has_repeats = len(np.unique(chosen[certain])) < len(certain)
        if not index.is_free[chosen[certain]].all() or (has_repeats and not may_reuse):
            return None
        is_free = index.is_free.copy() if len(certain) < len(chosen) else index.is_free

        # The source has each of the other lines several times, as it may have a row of zeros.
        # Such a line most likely lies in the source as it does in the port, beside its neighbors.
        for position in np.flatnonzero(chosen == _NO_LINE):
            following = certain[np.searchsorted(certain, position) :][:1]
            neighbors = [position - 1, *following] if position else following
            for neighbor in neighbors:
                line = chosen[neighbor] + position - neighbor
                is_equal = 0 <= line < len(is_free) and index.hashes[line] == hashes[position]
                if is_equal and is_free[line] and index.in_one_cut(line, chosen[neighbor]):
                    break
            else:
                lines = index.by_hash[starts[position] : stops[position]]
                lines = lines[is_free[lines]]
                if not len(lines):
                    return None
                line = self._likeliest_line(name, lines, chosen[:position], index)
            chosen[position] = line
            is_free[line] = may_reuse
        return chosen

    def _likeliest_line(
        self, name: str, lines: np.ndarray, chosen: np.ndarray, index: _Index
    ) -> int:
        """Return the first of these lines in the tensor that fits the port's tensor best."""
        cuts, firsts = np.unique(index.cut_of[lines], return_index=True)
        cuts_in_use = set(index.cut_of[chosen].tolist())
        scores = [(cut in cuts_in_use, self._affinity(index.cuts[cut].name, name)) for cut in cuts]
        return lines[firsts[scores.index(max(scores))]]

    def _accept(
        self, port: Lines, chosen: np.ndarray, index: _Index, encoding: Encoding
    ) -> set[str]:
        """Record the matches of one of the port's tensors. Return the source tensors they use."""
        chosen_cuts = index.cut_of[chosen]
        matches = []
        for number in np.unique(chosen_cuts):
            positions = np.flatnonzero(chosen_cuts == number)
            source_indices = chosen[positions] - index.starts[number]
            matches.append(Match(index.cuts[number], port, source_indices, positions, encoding))
        names = {match.source.name for match in matches}
        # Some rows and some columns of one tensor would cover some values twice, and others never.
        if len({(match.source.name, match.source.stride) for match in matches}) > len(names):
            return set()

        for match in matches:
            used = self._used_lines(match.source)
            assert used is not None
            used[match.source_indices] = True
            self._used[match.source.name] = (match.source, used)
        self.matches += matches
        del self.unmatched[port.name]
        return names

    def _used_lines(self, lines: Lines) -> np.ndarray | None:
        """Return which of these lines are used, or None if they run across lines that are."""
        if lines.name not in self._used:
            return np.zeros(lines.count, bool)
        earlier, used = self._used[lines.name]
        if earlier.stride != lines.stride or earlier.length % lines.length:
            return None
        by_block = used.reshape(earlier.blocks, earlier.stride)
        return by_block.repeat(earlier.length // lines.length, axis=0).ravel()

    def _hash(
        self, weights: Mapping[str, Any], lines: Lines, rounding: Rounding | None, shift: float
    ) -> np.ndarray:
        key = (lines, rounding, shift)
        if key not in self._hashes:
            self._hashes[key] = hash_lines(weights[lines.name], lines, rounding, shift)
        return self._hashes[key]
