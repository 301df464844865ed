"""Check that the loaded weights are exactly the source's, rounded to the export's dtype."""

from collections.abc import Iterable

from torch import Tensor

from olmo_hybrid.checkpoint.errors import join_names
from olmo_hybrid.convert.families.family import EMBEDDINGS, HEAD
from olmo_hybrid.convert.hf.model import layer_of
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.parity.checks.base import Check, Comparison, HeadPair, LayerPair
from olmo_hybrid.parity.results import CONVERT_AGAIN, CheckResult, Diagnosis
from olmo_hybrid.parity.runners.weights import differing_weights, identical


class WeightsCheck(Check):
    """Compares every weight while it is in memory. Without mappings, it does not run."""

    def __init__(self) -> None:
        self._can_run = False
        self._wrong_embedding_rows: list[int] = []
        self._wrong_head_rows: list[int] = []

    def before_layers(self, comparison: Comparison) -> CheckResult:
        self._can_run = bool(comparison.mappings)
        result = CheckResult("weights", ran=self._can_run)
        if not self._can_run:
            return result
        original = comparison.original
        candidate = comparison.candidate
        for tokens, shared_tokens in comparison.row_chunks():
            expected = original.embeddings(tokens)
            if shared_tokens:
                actual = candidate.embeddings(shared_tokens)
                self._wrong_embedding_rows += _differing_rows(tokens.start, expected, actual)
        if self._wrong_embedding_rows:
            _fail_rows(result, EMBEDDINGS, self._wrong_embedding_rows)

        source = original.outer_weights() or {}
        loaded = candidate.outer_weights() or {}
        mappings = [
            mapping for mapping in comparison.mappings_of(None) if mapping.source.name in source
        ]
        _fail_tensors(result, differing_weights(mappings, source, loaded))
        return result

    def after_layer(self, comparison: Comparison, pair: LayerPair) -> CheckResult | None:
        if not self._can_run:
            return None
        result = CheckResult("weights")
        _fail_tensors(result, pair.wrong_weights)
        return result

    def see_head(self, pair: HeadPair) -> None:
        if self._can_run:
            self._wrong_head_rows += _differing_rows(
                pair.tokens.start, pair.original.weight, pair.candidate.weight
            )

    def finish(self, comparison: Comparison) -> CheckResult | None:
        if not self._wrong_head_rows:
            return None
        result = CheckResult("weights")
        _fail_rows(result, HEAD, self._wrong_head_rows)
        if comparison.candidate.is_tied and not self._wrong_embedding_rows:
            fix = "Set tie_word_embeddings to false, and store the source's head."
            result.diagnoses = [
                Diagnosis(None, "tied embeddings", "the head is the embeddings", fix)
            ]
        return result


def check_all_mapped(mappings: Iterable[WeightMapping], source_names: Iterable[str]) -> CheckResult:
    """Check that every tensor of the source goes somewhere in the export."""
    result = CheckResult("weights")
    mapped = {mapping.source.name for mapping in mappings}
    for name in sorted(set(source_names) - mapped):
        result.fail(name, f"the source's {name} has no place in the export", layer_of(name))
    return result


def _differing_rows(first_row: int, expected: Tensor | None, actual: Tensor | None) -> list[int]:
    """Return the token ids whose rows differ. `actual` is shorter if its padding was trimmed."""
    if expected is None or actual is None:
        return []
    expected = expected[: len(actual)]
    if identical(expected, actual):
        return []
    differs = (expected != actual).any(-1)
    return (first_row + differs.nonzero().flatten()).tolist()


def _fail_rows(result: CheckResult, name: str, rows: list[int]) -> None:
    examples = join_names(map(str, rows), 4)
    message = f"{name} differs from the source's in {len(rows):,} of its rows ({examples})"
    result.fail(name, message)
    result.diagnoses.append(Diagnosis(None, "damaged tensor", message, CONVERT_AGAIN))


def _fail_tensors(result: CheckResult, names: Iterable[str]) -> None:
    for name in names:
        message = f"{name} is not the source's"
        layer = layer_of(name)
        result.fail(name, message, layer)
        # Within a layer, the diagnosis looks for a more exact cause.
        if layer is None:
            result.diagnoses.append(Diagnosis(None, "damaged tensor", message, CONVERT_AGAIN))
