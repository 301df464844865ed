"""`parity`. It checks what it can before it pays for importing torch."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.downloads import is_hub_id
from olmo_hybrid.checkpoint.storage.places import Location, Place
from olmo_hybrid.checkpoint.storage.staging import local_output, write_file
from olmo_hybrid.convert.hf.files import goes_with_model
from olmo_hybrid.convert.hf.model import HfModel, open_hf_folder, read_hf_model
from olmo_hybrid.convert.native.opening import open_source
from olmo_hybrid.convert.options import ConvertOptions, from_arguments

from .failures import blaming_machine
from .options import ATOL, ISOLATED_RTOL, RTOL, ParityOptions
from .report.receipt import Hashing, write_receipt
from .report.report import Report
from .source import Source


def parity(
    source: Location | None,
    export: Location,
    *,
    trace: Location | None = None,
    revision: str | None = None,
    generation: bool = False,
    rounding: bool = False,
    check_weights: bool = True,
    atol: float = ATOL,
    rtol: float = RTOL,
    isolated_rtol: float = ISOLATED_RTOL,
    prompt: str | None = None,
    input_ids: Sequence[int] | Location | None = None,
    length: int | None = None,
    config: Location | None = None,
    tokenizer: Location | None = None,
    device: str = "cpu",
    kernels: str = "torch",
    chat_template: Location | None = None,
    eos_tokens: Sequence[str | int] = (),
    max_sequence_length: int | None = None,
    json: Location | None = None,
    html: Location | None = None,
    progress: Progress | None = None,
) -> Report:
    """Check a Hugging Face folder or Hub model against its source, or against a `trace` of that.

    A wrong export gives a report whose `passed` is false; bad input raises `Refusal`. A check
    against a source leaves a receipt in the export.
    """
    options = from_arguments(ParityOptions, locals())
    for output in (json, html):
        check_report_path(output)
    if source is not None and trace is None:
        model = read_hf_model(open_hf_folder(export, revision))
        native = Source(open_source(source, config), options, model)
        report = _check(model, export, native, options, progress)
    elif trace is not None and source is None:
        if (
            options.inputs_given
            or rounding
            or config
            or kernels != "torch"
            or options.as_told != ConvertOptions()
        ):
            raise Refusal(
                "A trace fixes the original's side, so --prompt, --input-ids, --length, "
                "--rounding, --kernels and the options of convert do not apply. "
                "Drop them, or give SOURCE."
            )
        model = read_hf_model(open_hf_folder(export, revision))
        report = _check(
            model, export, Place(trace), replace(options, check_weights=False), progress
        )
    else:
        raise Refusal("Give SOURCE and HF_DIR, or --trace TRACE and HF_DIR.")

    if json is not None:
        write_file(json, to_json(report.to_dict()))
    if html is not None:
        from .report.page import render_page

        write_file(html, render_page(report).encode())
    return report


def check_converted(checkpoint: Checkpoint, export: Path, progress: Progress | None) -> Report:
    """For an export just written, of the very save that it was written from."""
    model, options = read_hf_model(open_hf_folder(export, None)), ParityOptions()
    return _check(model, export, Source(checkpoint, options, model), options, progress)


def _check(
    model: HfModel,
    export: Location,
    against: Source | Place,
    options: ParityOptions,
    progress: Progress | None,
) -> Report:
    source = against if isinstance(against, Source) else None
    with ExitStack() as stack:
        # Started first, so that it uses the core that importing torch leaves idle.
        hashing = (
            source and not is_hub_id(export) and stack.enter_context(Hashing(model.folder.path))
        )
        stack.enter_context(blaming_machine())

        from .pairing import against_source, against_trace
        from .runtime import device_name, exact_arithmetic

        with exact_arithmetic(options.device):
            report = Report.of(
                against_source(model, against, options, progress)
                if isinstance(against, Source)
                else against_trace(model, against, options, progress),
                source=str(source.checkpoint.step if source else against),
                export=str(Place(export)),
                tolerances=options.tolerances,
                device=device_name(options.device),
                kernels=options.kernels if source else "recorded",
            )
        # No verdict stands, and no receipt changes, if either side was saved again meanwhile.
        model.folder.check_unchanged()
        if source:
            source.checkpoint.check_files()
        if source and hashing:
            files, checkpoint = hashing.result() if report.passed else {}, source.checkpoint
            origin = {"identity": checkpoint.identity(), "step": checkpoint.step_number}
            origin["borrowed"] = checkpoint.base is not None
            try:
                write_receipt(model.folder.path, report, files, origin)
            except Refusal:
                note = "The export's folder cannot be written to, so it has no new receipt."
                return replace(report, notes=[*report.notes, note])
    return report


def check_report_path(location: Location | None) -> None:
    if location is not None:
        path = local_output(location)
        if path.is_dir() or (path.exists() and goes_with_model(path.name)):
            raise Refusal(
                f"{path} is a folder or one of a model's own files. "
                "Choose another name for the report."
            )
