"""Small checks that apply to only one kind of candidate, and that run no model."""

from olmo_hybrid.checkpoint.errors import join_names
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.convert.architecture import (
    Architecture,
    Mismatch,
    architecture_mismatches,
    summarize_mismatches,
)
from olmo_hybrid.convert.families.runtime_limits import runtime_limits
from olmo_hybrid.convert.hf.model import HfModel
from olmo_hybrid.convert.parts import Attention
from olmo_hybrid.parity.checks.weights import check_all_mapped
from olmo_hybrid.parity.models import Source
from olmo_hybrid.parity.results import CheckResult, Diagnosis


def check_source_settings(unsupported_settings: list[Mismatch]) -> CheckResult:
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
        stored: The tensors as the files cut them.
        released: The same tensors, cut as in the released layout.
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


def check_port_weights_known(unknown: list[str], absent: list[str]) -> CheckResult:
    """Say which weights of a port could not be compared.

    Args:
        unknown: The port's parameters that have no known name and shape.
        absent: The tensors that the port was expected to have, and does not.
    """
    result = CheckResult("coverage")
    if unknown or absent:
        names = join_names(unknown, 3) if unknown else f"whatever holds {join_names(absent, 3)}"
        result.unchecked.append(
            f"Weights with names or shapes that are not known were not checked: {names}."
        )
    return result


def check_port_coverage(source: Architecture, length: int, *, found_layers: bool) -> CheckResult:
    """Say what a run of a port on `length` tokens cannot show."""
    result = CheckResult("coverage")
    if not found_layers:
        result.unchecked.append("No layers were found, so only the logits were compared.")
    window = max((part.sliding_window or 0 for part in source.parts(Attention)), default=0)
    if window >= length:
        result.unchecked.append(
            f"The source has a window of {window:,} tokens, which this input does not fill. "
            f"Run again with --length {window + 64}."
        )
    result.notes.append(
        "Its settings cannot be read, so a fault that shows only in longer input is missed."
    )
    return result


def check_two_checkpoints(
    original: Source, other: Source, *, check_weights: bool
) -> list[CheckResult]:
    """Compare the configs and the tokenizers of two native checkpoints."""
    first = original.model
    second = other.model
    config = CheckResult("config")
    mismatches = architecture_mismatches(first.architecture, second.architecture, "the other")
    for text in summarize_mismatches(mismatches):
        config.fail(CONFIG, text)
    in_only_one = set(first.unsupported_settings) ^ set(second.unsupported_settings)
    for text in summarize_mismatches(sorted(in_only_one, key=str)):
        config.fail(CONFIG, f"in only one of the two, {text}")
    if check_weights and check_all_mapped(first.mappings(first.family), original.tensors).findings:
        config.unchecked.append(
            "Tensors that no family has were run but not compared. diff compares them."
        )

    tokenizer = CheckResult("tokenizer", ran=False)
    if original.tokenizer and other.tokenizer:
        tokenizer.ran = True
        for text in original.tokenizer.differences(other.tokenizer):
            tokenizer.fail("tokenizer", f"the tokenizers' {text}")
    return [config, tokenizer]


def explain_by_runtime_limits(export: HfModel, runtime: str, layer: int | None) -> CheckResult:
    """Name the known limits of a runtime that may explain its failure in `layer`."""
    result = CheckResult("diagnosis")
    fix = f"Serve it with transformers, or try another release of {runtime}."
    config = export.family.write(export.family.read(export.config))
    for limit in runtime_limits(config).get(runtime, []):
        result.diagnoses.append(Diagnosis(layer, "known limit", limit.rstrip("."), fix))
    return result
