"""`parity`. It checks what it can before it pays for importing torch."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.checkpoint.options import keyword_options
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation
from olmo_hybrid.checkpoint.storage.result_files import check_result_path
from olmo_hybrid.checkpoint.storage.staging import write_file
from olmo_hybrid.convert.hf.model import (
    HfFolder,
    HfModel,
    open_hf_folder,
    read_any_model,
    read_hf_model,
)
from olmo_hybrid.convert.kinds import is_native
from olmo_hybrid.convert.native.opening import open_source
from olmo_hybrid.parity.options import ParityOptions
from olmo_hybrid.parity.report.report import Report
from olmo_hybrid.parity.runs import Run
from olmo_hybrid.parity.source import ExportSource, NativeSource, Source

if TYPE_CHECKING:
    from torch.nn import Module

_FIXED_BY_TRACE = """prompt input_ids length rounding kernels config tokenizer chat_template
eos_tokens max_sequence_length trust_remote_code modules runtime"""


@keyword_options(ParityOptions)
def parity(source: Location | None, export: "Location | Module", options: ParityOptions) -> Report:
    """Check a model against its source, or against a `trace` of that.

    The source is a native checkpoint or an export. The model is a Hugging Face folder, Hub id or
    model object, or a second native checkpoint. A wrong one gives a report whose `passed` is
    false; bad input raises `Refusal`. A folder checked against a native source gets a receipt.
    """
    trace, input_ids, config, tokenizer = (
        options.trace,
        options.input_ids,
        options.config,
        options.tokenizer,
    )
    chat_template, json, html = options.chat_template, options.json, options.html
    progress, revision = options.progress, options.revision
    inputs = [source, export, trace, input_ids, config, tokenizer, chat_template]
    check_result_path(json, inputs)
    check_result_path(html, [*inputs, json])
    if (source is None) == (trace is None):
        raise Refusal("Give SOURCE and HF_DIR, or --trace TRACE and HF_DIR.")
    run = Run(options, progress)
    if not isinstance(export, str | os.PathLike):
        if source is None or not hasattr(export, "named_modules"):
            raise Refusal("Give a source, and a folder, a Hub id or a torch module to check.")
        _reject(options, "a model object", "runtime", "rounding")
        report = run.model_object(export, _source(source, options, None))
    elif source is None:
        _reject(options, "a trace", *_FIXED_BY_TRACE.split())
        model = read_hf_model(open_hf_folder(export, revision))
        run = Run(replace(options, check_weights=False), progress)
        report = run.traced(model, str(ParsedLocation(export)), ParsedLocation(trace or ""))
    elif is_native(export, otherwise=False) and is_native(source, otherwise=True):
        _reject(options, "two native checkpoints", "generation", "rounding", "runtime", "modules")
        first, second = (NativeSource(open_source(p, config), options) for p in (source, export))
        report = run.native(second, first)
    else:
        folder = _checkable(read_any_model(open_hf_folder(export, revision)), options)
        report = run.folder(folder, export, _source(source, options, folder))

    if json is not None:
        write_file(json, to_json(report.to_dict()))
    if html is not None:
        from olmo_hybrid.parity.report.page import render_page

        write_file(html, render_page(report).encode())
    return report


def check_converted(checkpoint: Checkpoint, export: Path, progress: Progress | None) -> Report:
    """For an export just written, of the very save that it was written from."""
    model, options = read_hf_model(open_hf_folder(export, None)), ParityOptions()
    return Run(options, progress).folder(model, export, NativeSource(checkpoint, options, model))


def _source(location: Location, options: ParityOptions, export: HfFolder | None) -> Source:
    if is_native(location, otherwise=True):
        return NativeSource(open_source(location, options.config), options, export)
    return ExportSource(
        read_hf_model(open_hf_folder(location, None)), str(ParsedLocation(location)), options
    )


def _checkable(model: HfFolder, options: ParityOptions) -> HfFolder:
    if options.trust_remote_code and model.has_foreign_code:
        _reject(options, "a model with its own code", "runtime", "rounding")
    elif not isinstance(model, HfModel):
        raise Refusal(
            f"{model.folder} is of no supported type, and has modeling code of its own. "
            "If you trust that code, pass --trust-remote-code to have it run."
        )
    else:
        _reject(options, "a model without code of its own", "modules")
        if options.runtime:
            _reject(options, "another runtime", "rounding")
    return model


def _reject(options: ParityOptions, what: str, *names: str) -> None:
    options.reject(names, what)
