"""Check a second native checkpoint against the first."""

from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from olmo_hybrid.checkpoint.formats.dtypes import DTYPES
from olmo_hybrid.checkpoint.formats.tensors import main_dtype
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.convert.architecture import architecture_mismatches, summarize_mismatches
from olmo_hybrid.convert.source import NativeSource
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.parity.candidates.base import CandidateWeights, Checker
from olmo_hybrid.parity.checks.same_tensors import check_same_tensors
from olmo_hybrid.parity.models import ModelAndInput, SecondCheckpoint
from olmo_hybrid.parity.opening import open_reference, require_sizes, require_vocab, source_rounding
from olmo_hybrid.parity.results import CheckResult, RunResults
from olmo_hybrid.parity.runners.base import Batch, ModelRunner
from olmo_hybrid.parity.runners.olmo_core import SecondCheckpointRunner
from olmo_hybrid.parity.runners.weights import Precision
from olmo_hybrid_ref.reference import Rounding


@dataclass(frozen=True)
class CheckpointChecker(Checker):
    """Checks a native checkpoint. Both models run in OLMo-core."""

    original: ModelAndInput
    candidate: SecondCheckpoint

    label = "the other checkpoint"
    may_overflow = False

    def read_weights(self, run: RunResults) -> CandidateWeights:
        dtype = smaller_dtype(self.original, self.candidate.model)
        mappings, _ = shared_mappings(self.original, self.candidate.model)
        rounding = _rounding_of_checkpoint(self.original, dtype, mappings)
        return CandidateWeights(dtype.name, mappings, rounding)

    def open_candidate(
        self,
        weights: CandidateWeights,
        original_runner: ModelRunner,
        batch: Batch,
        run: RunResults,
        cleanup: ExitStack,
    ) -> ModelRunner:
        other = self.candidate.model
        assert isinstance(other.model, NativeSource)
        checkpoint = other.model.checkpoint
        require_sizes(
            original_runner, checkpoint.model["n_layers"], checkpoint.model.get("d_model")
        )
        used_vocab_size = self.original.used_vocab_size
        require_vocab(original_runner, checkpoint.vocab_size, used_vocab_size, may_add_padding=True)
        _, mappings = shared_mappings(self.original, other)
        rounding = _rounding_of_checkpoint(other, smaller_dtype(self.original, other), mappings)
        reference = open_reference(other.model, rounding, self.options)
        return SecondCheckpointRunner(reference, batch.input_ids, mappings)

    def check_after_running(self, run: RunResults) -> list[CheckResult]:
        return _check_two_checkpoints(
            self.original, self.candidate.model, check_weights=self.options.check_weights
        )


def shared_mappings(
    first: ModelAndInput, second: ModelAndInput
) -> tuple[list[WeightMapping], list[WeightMapping]]:
    """Return the mappings of two checkpoints to one family, through which they can be compared.

    Both are empty unless the converter can describe both models completely.
    """
    for source in (first, second):
        if source.architecture is None or source.unsupported_settings:
            return [], []
    return first.mappings(first.family), second.mappings(first.family)


def smaller_dtype(first: ModelAndInput, second: ModelAndInput) -> np.dtype:
    """Return the dtype of whichever of two checkpoints has fewer bits."""
    dtypes = [DTYPES[main_dtype(first.tensors)], DTYPES[main_dtype(second.tensors)]]
    return min(dtypes, key=lambda dtype: dtype.itemsize)


def _rounding_of_checkpoint(
    checkpoint: ModelAndInput, smaller: np.dtype, mappings: list[WeightMapping]
) -> dict[str, Rounding]:
    """Of two checkpoints, one in float32 is rounded to the other's dtype."""
    stored = main_dtype(checkpoint.tensors)
    dtype = smaller if stored == "float32" else DTYPES[stored]
    return source_rounding(checkpoint, Precision(dtype, {}), mappings)


def _check_two_checkpoints(
    original: ModelAndInput, other: ModelAndInput, *, check_weights: bool
) -> list[CheckResult]:
    """Compare the configs, the tokenizers and the unmapped weights of two OLMo-core models."""
    if original.architecture and other.architecture:
        config = CheckResult("config")
        mismatches = architecture_mismatches(original.architecture, other.architecture, "the other")
        for text in summarize_mismatches(mismatches):
            config.fail(CONFIG, text)
        in_only_one = set(original.unsupported_settings) ^ set(other.unsupported_settings)
        for text in summarize_mismatches(sorted(in_only_one, key=str)):
            config.fail(CONFIG, f"in only one of the two, {text}")
    else:
        note = "The configs were not compared, because convert does not know the architecture."
        config = CheckResult("config", ran=False, notes=[note])

    weights = CheckResult("weights", ran=False)
    if check_weights:
        unmapped: set[str] = set()
        for source, mappings in zip(
            (original, other), shared_mappings(original, other), strict=True
        ):
            unmapped |= source.tensors.keys() - {mapping.source.name for mapping in mappings}
        if unmapped:
            dtype = smaller_dtype(original, other)
            weights = check_same_tensors(unmapped, original.tensors, other.tensors, dtype)

    tokenizer = CheckResult("tokenizer", ran=False)
    if original.tokenizer and other.tokenizer:
        tokenizer.ran = True
        for text in original.tokenizer.differences(other.tokenizer):
            tokenizer.fail("tokenizer", f"the tokenizers' {text}")
    return [config, weights, tokenizer]
