"""The checks that run no model, chosen by the kind of the original and of the candidate."""

from contextlib import suppress
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.convert.architecture import (
    Architecture,
    Mismatch,
    architecture_mismatches,
    summarize_mismatches,
)
from olmo_hybrid.convert.architecture.reader import read_native
from olmo_hybrid.convert.families.runtime_status import find_limits, is_fixed
from olmo_hybrid.convert.hf.model import HfModel
from olmo_hybrid.convert.parts import Attention
from olmo_hybrid.parity.checks.config import check_config
from olmo_hybrid.parity.checks.files import check_files
from olmo_hybrid.parity.checks.same_tensors import check_same_tensors
from olmo_hybrid.parity.checks.tokenizer import check_tokenizer
from olmo_hybrid.parity.checks.usage import check_usage
from olmo_hybrid.parity.models import (
    Candidate,
    Export,
    Original,
    Port,
    Source,
    TraceFile,
    shared_mappings,
    smaller_dtype,
)
from olmo_hybrid.parity.options import RUNTIMES, ParityOptions
from olmo_hybrid.parity.results import CheckResult, Diagnosis, RunResults
from olmo_hybrid.parity.runners.base import ModelRunner
from olmo_hybrid.parity.runners.olmo_core import OlmoCoreRunner


def checks_before_loading(original: Original, candidate: Candidate) -> list[CheckResult]:
    """Check a folder's files, config and generation settings."""
    if not isinstance(original, Source) or original.expected is None:
        return []
    match candidate:
        case Export(runtime=None):
            return [
                _check_source_settings(original.unsupported_settings),
                check_files(candidate.model),
                check_config(candidate.model, original.architecture),
                _check_architecture_known(original),
                check_usage(candidate.model, original.expected),
            ]
        case Port():
            return [
                check_files(candidate.model, trusted=True),
                check_usage(candidate.model, original.expected),
            ]
    return []


def checks_with_trace(export: HfModel, model_config: dict[str, Any] | None) -> list[CheckResult]:
    """Check an export's files and config. The trace's architecture may not be known."""
    architecture = None
    unsupported_settings: list[Mismatch] = []
    if model_config:
        with suppress(Refusal):
            architecture, unsupported_settings = read_native(current_model_config(model_config))
    return [
        _check_source_settings(unsupported_settings),
        check_files(export),
        check_config(export, architecture),
    ]


def checks_after_running(
    original: Original, candidate: Candidate, options: ParityOptions, run: RunResults
) -> list[CheckResult]:
    """Run the last checks. They run even if the candidate could not."""
    if isinstance(original, TraceFile):
        note = "A trace holds no weights or tokenizer, so those were not checked."
        return [CheckResult("tokenizer", ran=False, notes=[note])]
    if isinstance(candidate, Source):
        check_weights = options.check_weights
        return _check_two_checkpoints(original, candidate, check_weights=check_weights)
    if isinstance(candidate, Export) and candidate.runtime:
        if not run.findings:
            return []
        runtime = RUNTIMES[candidate.runtime]
        return [_explain_by_runtime_limits(candidate.model, runtime, run)]
    if isinstance(candidate, Export | Port) and original.expected:
        is_port = isinstance(candidate, Port)
        return [check_tokenizer(candidate.model, original.expected, trusted=is_port)]
    return []


def _check_architecture_known(original: Source) -> CheckResult:
    """Say what cannot be checked in an export if the converter does not know its source."""
    result = CheckResult("coverage", ran=False)
    if original.architecture is None:
        result.unchecked.append(
            "convert does not know the source's architecture, so the export's config and weights "
            "were not compared with the source's."
        )
    return result


def _check_source_settings(unsupported_settings: list[Mismatch]) -> CheckResult:
    """Fail each setting of the source that no export can have."""
    # The settings count as checked only once the loaded layers have been compared.
    result = CheckResult("settings", ran=False)
    for text, layer in unsupported_settings:
        result.fail(CONFIG, f"in the source, {text}", layer)
    return result


def check_tensor_layout(
    stored: dict[str, StoredTensor], released: dict[str, StoredTensor]
) -> CheckResult:
    """Note where an export stores tensors in a way that only transformers can load.

    Args:
        stored: The tensors as they are stored in the files.
        released: The same tensors, split as in the released models.
    """
    result = CheckResult("layout")
    if any(name == f"model.{tensor.name}" for name, tensor in stored.items()):
        result.notes.append(
            'The tensor names lack the prefix "model.". transformers adds it as it loads '
            "them, but other runtimes may not."
        )
    if any("conv1d" in name and stored.get(name) is not released[name] for name in released):
        result.notes.append(
            "The convolutions are fused or cut in equal thirds, a known bug of "
            "save_pretrained. This transformers loads them, but vLLM, mlx-lm and releases "
            "before 5.15 do not."
        )
    return result


def check_port_coverage(
    source: Architecture | None, runner: ModelRunner, length: int, *, found_layers: bool
) -> CheckResult:
    """Say what a run of a port on `length` tokens cannot show."""
    result = CheckResult("coverage")
    if not found_layers:
        result.unchecked.append("No layers were found, so only the logits were compared.")
    if isinstance(runner, OlmoCoreRunner):
        # This needs no architecture.
        windows = runner.sliding_windows
    else:
        windows = [part.sliding_window or 0 for part in source.parts(Attention)] if source else []
    window = max(windows, default=0)
    if window >= length:
        result.unchecked.append(
            f"The source has a window of {window:,} tokens, which this input does not fill. "
            f"Run again with --length {window + 64}."
        )
    result.notes.append(
        "Its settings cannot be read, so a fault that shows only in longer input is missed."
    )
    return result


def _check_two_checkpoints(
    original: Source, other: Source, *, check_weights: bool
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


def _explain_by_runtime_limits(export: HfModel, runtime: str, run: RunResults) -> CheckResult:
    """Name the known limits of a runtime that may explain its first failure."""
    result = CheckResult("diagnosis")
    layer = run.findings[0].layer
    version = run.runtime["version"] if run.runtime else ""
    config = export.family.write(export.family.read(export.config))
    for limit in find_limits(config, runtime):
        if is_fixed(limit, version):
            continue
        release = f"{runtime} {limit.fixed_in} or later"
        if limit.fixed_in is None:
            release = f"another release of {runtime}"
        fix = f"Run it in transformers, or try {release}."
        result.diagnoses.append(Diagnosis(layer, "known limit", f"{runtime} {limit.reason}", fix))
    return result
