"""Check that a port's config is right, and that `push` would upload everything that it needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from olmo_hybrid.checkpoint.errors import join_names, shorten
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.convert.hf.files import model_files
from olmo_hybrid.convert.hf.model import HfFolder, HfModel
from olmo_hybrid.parity.checks.config import check_config
from olmo_hybrid.parity.models import ModelAndInput
from olmo_hybrid.parity.results import CheckResult, Diagnosis, RunResults
from olmo_hybrid.parity.runners.base import ModelRunner
from olmo_hybrid.parity.runners.port.file_reads import (
    FileReads,
    uninstalled_imports,
    watch_file_reads,
)
from olmo_hybrid.parity.runners.port.loading import CLASS_KEY
from olmo_hybrid.parity.runners.port.runner import PortRunner

_OWN_TYPE = "Give the port a model_type and a config class of its own."


def check_port_config(
    port: HfFolder, source: ModelAndInput, original: ModelRunner, runner: PortRunner
) -> CheckResult:
    """Check a port's config.json. `check_usage` covers its special ids and its context length.

    Args:
        port: The port's folder.
        source: The original's files.
        original: The original's runner.
        runner: The port's runner, after its forward pass.
    """
    result = CheckResult("config")
    vocab_sizes = [runner.vocab_size, source.used_vocab_size]
    if runner.embedding_matrix is not None:
        # A port may cut the padding off its logits.
        vocab_sizes.append(len(runner.embedding_matrix))
    correct_sizes = {
        "vocab_size": vocab_sizes,
        "hidden_size": [original.hidden_size],
        "num_hidden_layers": [original.num_layers],
    }
    for key, correct in correct_sizes.items():
        if key in port.config and port.config[key] not in correct:
            stored = shorten(port.config[key], 40)
            result.fail(CONFIG, f"{key} is {stored}, but the model's is {correct[0]}")

    model_type = str(port.config.get("model_type"))
    if result.findings or model_type not in CONFIG_MAPPING_NAMES:
        return result
    # Without trust_remote_code, transformers builds its own class from this config, unasked.
    explanation = f"transformers loads its own {model_type} class unless it trusts remote code"
    architecture = source.architecture
    if not isinstance(port, HfModel) or architecture is None or source.unsupported_settings:
        result.unchecked.append(f"{explanation}, and that class was not checked. {_OWN_TYPE}")
        return result
    # `architectures` may name the port's class. transformers goes by the type.
    stock_names = {"architectures": [port.family.class_name]}
    result = check_config(replace(port, config=port.config | stock_names), architecture)
    if result.findings:
        fix = f"Correct {CONFIG}, or give the port a model_type of its own."
        result.diagnoses.append(Diagnosis(None, "config", explanation, fix))
    return result


@contextmanager
def checking_port_files(port: HfFolder, run: RunResults) -> Iterator[None]:
    """Check the files that a port's code uses within this block."""
    with watch_file_reads() as reads:
        try:
            yield
        finally:
            if run.code:
                run.code["files"] = sorted({copy.name for copy in reads.modules})
        run.results.append(_check_used_files(port, reads))


def _check_used_files(port: HfFolder, reads: FileReads) -> CheckResult:
    """List the files and modules that a port has used, but that its users would not get."""
    folder = port.folder.path
    pushed = model_files(port.folder)
    known_paths = {(folder / file).resolve() for file in pushed}
    known_paths.update(copy.resolve() for copy in reads.modules)

    missing = [copy.name for copy in reads.modules if copy.name not in pushed]
    missing += [_short_name(path, folder) for path in sorted(reads.read - known_paths)]
    for copy in reads.modules:
        missing += [f"the module {name}" for name in uninstalled_imports(copy)]

    result = CheckResult("coverage")
    if missing:
        result.unchecked.append(
            f"Its code needs {join_names(missing, 5)}, which its users would not get. Keep data in "
            f"the weights or in {CONFIG}, and code in files beside it that you import as "
            "`from .file import name`."
        )
    return result


def describe_port_code(port: HfFolder, model: nn.Module) -> dict[str, Any]:
    """Return the report's `code`: the class that ran, and those in `auto_map` that did not."""
    parts = [*model.modules(), getattr(model, "config", None)]
    ran = {type(part).__name__ for part in parts}
    auto_map = port.config["auto_map"]
    not_run = {str(target) for target in auto_map.values()} - {auto_map[CLASS_KEY]}
    return {
        "class": auto_map[CLASS_KEY],
        "files": [],
        "not_run": sorted(target for target in not_run if target.rpartition(".")[2] not in ran),
    }


def _short_name(path: Path, folder: Path) -> str:
    resolved = folder.resolve()
    return str(path.relative_to(resolved) if path.is_relative_to(resolved) else path)
