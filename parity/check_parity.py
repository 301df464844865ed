"""The `parity` command: read both models, run the checks, and write the receipt and the report.

To follow a run, read `models.py`, then `driver.py`, then `compare.py`.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.checkpoint.options import keyword_options
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.downloads import Snapshot
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.checkpoint.storage.result_files import check_result_path
from olmo_hybrid.checkpoint.storage.staging import write_file
from olmo_hybrid.convert.source import NativeSource, open_model
from olmo_hybrid.parity.failures import errors_blame_machine
from olmo_hybrid.parity.hashing import BackgroundHasher
from olmo_hybrid.parity.models import (
    Candidate,
    Export,
    ModelAndInput,
    Original,
    Port,
    read_checkpoint,
    read_models,
    receipt_source,
)
from olmo_hybrid.parity.options import RUNTIMES, ParityOptions
from olmo_hybrid.parity.report.receipt import add_runtime, current_receipt, write_receipt
from olmo_hybrid.parity.report.report import Report

if TYPE_CHECKING:
    from torch.nn import Module

_NO_RECEIPT = "The export's folder cannot be written to, so it has no new receipt."


@keyword_options(ParityOptions)
def parity(
    source: "Location | Module | None", export: "Location | Module", options: ParityOptions
) -> Report:
    """Check that a model computes what its source does.

    A wrong model gives a report whose `passed` is false. Bad input raises `Refusal`. A local folder
    that is checked against a native checkpoint gets a receipt, which `push` needs. A native
    checkpoint is one in OLMo-core's format.

    Args:
        source: A native checkpoint, an export or an OLMo-core model object. It is None if `trace`
            is given.
        export: A Hugging Face folder, a Hub id, a model object or a second native checkpoint.
    """
    inputs = [source, export, options.trace, options.input_ids]
    inputs += [options.config, options.tokenizer, options.chat_template]
    check_result_path(options.json, inputs)
    check_result_path(options.html, [*inputs, options.json])
    original, candidate = read_models(source, export, options)
    if options.runtime:
        from olmo_hybrid.parity.runtimes.process import runtime_python

        # This refuses a wrong --runtime-python before any slow work.
        runtime_python(options)

    # Only a local folder that is checked against a native checkpoint gets a receipt.
    if (
        isinstance(original, ModelAndInput)
        and isinstance(original.model, NativeSource)
        and isinstance(candidate, Export | Port)
        and not isinstance(candidate.model.folder, Snapshot)
    ):
        report = _check_and_write_receipt(original, candidate, options)
    else:
        check_model = _import_driver()
        report = check_model(original, candidate, options)

    if options.json is not None:
        write_file(options.json, to_json(report.to_dict()))
    if options.html is not None:
        from olmo_hybrid.parity.report.page import render_page

        write_file(options.html, render_page(report).encode())
    return report


def check_converted(checkpoint: Checkpoint, export: Path, progress: Progress | None) -> Report:
    """Check a new export against the open checkpoint that it was written from.

    Args:
        checkpoint: The source. It is reused, because the trainer may have saved it again since.
        export: The export's folder, which gets a receipt.
        progress: Called after each layer.
    """
    options = ParityOptions(progress=progress)
    written = open_model(export, only="hf")
    original = read_checkpoint(NativeSource(checkpoint), options, written.model)
    return _check_and_write_receipt(original, Export(written.name, written.model), options)


def _check_and_write_receipt(
    original: ModelAndInput, candidate: Export | Port, options: ParityOptions
) -> Report:
    """Check a local folder. Another runtime is tried only after transformers passed these files."""
    assert isinstance(original.model, NativeSource) and original.expected
    folder = candidate.model.folder.path
    # Hashing starts first, so that it uses the core that importing torch leaves idle.
    with BackgroundHasher(folder) as hasher:
        source = receipt_source(original.model, original.expected)
        check_model = _import_driver()
        has_passed = options.runtime and current_receipt(folder, hasher.result(), source)
        if not has_passed:
            in_transformers = candidate
            if isinstance(candidate, Export):
                in_transformers = replace(candidate, runtime=None)
            paced = replace(options, progress=_pace_hashing(hasher, options.progress))
            report = check_model(original, in_transformers, paced)
            hashes = hasher.result() if report.export_passed else {}
            try:
                write_receipt(folder, report, hashes, source)
            except Refusal:
                report.notes.append(_NO_RECEIPT)
            if not options.runtime:
                return report
            if not report.passed:
                runtime = RUNTIMES[options.runtime]
                report.notes.append(f"This is transformers' result. {runtime} was not run.")
                return report

        report = check_model(original, candidate, options)
        hashes = hasher.result()
        try:
            add_runtime(folder, report, hashes)
        except Refusal:
            report.notes.append(_NO_RECEIPT)
        return report


def _pace_hashing(hasher: BackgroundHasher, progress: Progress | None) -> Progress:
    """Return a progress callback that also lets the hashing advance as far as the layers have."""

    def advance(label: str, done: int, total: int) -> None:
        hasher.keep_pace(done / total)
        if progress:
            progress(label, done, total)

    return advance


def _import_driver() -> Callable[[Original, Candidate, ParityOptions], Report]:
    """Import torch and transformers. That takes seconds, so it waits until the input is read."""
    with errors_blame_machine():
        from olmo_hybrid.parity.driver import check_model
    return check_model
