"""`parity`, `record` and `demo`. Each checks what it can before it pays for importing torch."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from olmo_hybrid.checkpoint.documents import to_json
from olmo_hybrid.checkpoint.downloads import is_hub_id
from olmo_hybrid.checkpoint.dtypes import dtype_named
from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.places import Location, Place
from olmo_hybrid.checkpoint.source import Checkpoint, open_checkpoint
from olmo_hybrid.checkpoint.staging import local_output, write_file
from olmo_hybrid.convert import ConvertOptions, convert
from olmo_hybrid.convert.families import family_for
from olmo_hybrid.convert.hf_model import open_hf_folder, read_hf_model
from olmo_hybrid.convert.model_files import goes_with_model

from .failures import blaming_machine
from .options import ParityOptions
from .receipt import Hashing, write_receipt
from .report import Report
from .source_side import Source


def parity(
    source: Location | Checkpoint | None,
    export: Location,
    *,
    trace: Location | None = None,
    json: Location | None = None,
    html: Location | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Check a Hugging Face folder or Hub model against its source, or against a `trace` of that.

    A wrong export gives a report whose `passed` is false; bad input raises `Refusal`. `options`
    are the fields of `ParityOptions`. A check against a source leaves a receipt in the export.
    """
    chosen = ParityOptions(**options)
    if (source is None) == (trace is None):
        raise Refusal("Give SOURCE and HF_DIR, or --trace TRACE and HF_DIR.")
    if trace is not None:
        if (
            chosen.inputs_given
            or chosen.rounding
            or chosen.config
            or chosen.as_told != ConvertOptions()
            or chosen.kernels != "torch"
        ):
            raise Refusal(
                "A trace fixes the original's side, so --prompt, --input-ids, --length, "
                "--rounding, "
                "--kernels and the options of convert do not apply. Drop them, or give SOURCE."
            )
        chosen = replace(chosen, check_weights=False)
    for output in (json, html):
        check_report_path(output)
    model = read_hf_model(open_hf_folder(export, chosen.revision))
    if isinstance(source, Checkpoint):
        checkpoint, source = source, str(source.step)
    elif source is not None:
        checkpoint = open_checkpoint(source, chosen.config)
    native = None if source is None else Source(checkpoint, chosen, model)
    report = Report(
        source=str(Place(source or trace or "")),
        export=str(Place(export)),
        tolerances=chosen.tolerances,
        device=chosen.device,
        kernels=chosen.kernels if native else "recorded",
    )

    with ExitStack() as stack:
        # Started first, so that it uses the core that importing torch leaves idle.
        hashing = (
            stack.enter_context(Hashing(model.folder.path))
            if native and not is_hub_id(export)
            else None
        )

        stack.enter_context(blaming_machine())

        from .check import Check
        from .runtime import device_name, exact_arithmetic

        with exact_arithmetic(chosen.device):
            report.device = device_name(chosen.device)
            check = Check(model, chosen, report, progress)
            if native:
                check.against_source(native)
            elif trace is not None:
                check.against_trace(trace)
        # No verdict stands, and no receipt changes, if either side was saved again meanwhile.
        model.folder.check_unchanged()
        if native:
            native.checkpoint.check_files()
        if native and hashing:
            files = hashing.result() if report.passed else {}
            origin = {
                "identity": native.checkpoint.identity(),
                "step": native.checkpoint.step_number,
            }
            try:
                write_receipt(model.folder.path, report, files, origin)
            except Refusal:
                report.notes.append(
                    "The export's folder cannot be written to, so it has no new receipt."
                )

    if json is not None:
        write_file(json, to_json(report.to_dict()))
    if html is not None:
        from .page import render_page

        write_file(html, render_page(report).encode())
    return report


def record(
    source: Location,
    trace: Location,
    *,
    dtypes: Sequence[str] = ("float32", "bfloat16"),
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Path:
    """Save the original's activations, once for each export dtype that the trace should serve.

    `options` are the fields of `ParityOptions` that concern the source, the input and the device.
    """
    chosen, path = ParityOptions(**options), local_output(trace)
    wanted = [dtype_named(name) for name in dict.fromkeys(dtypes)]
    if not wanted:
        raise Refusal("No dtype to record. Name at least one.")
    native = Source(open_checkpoint(source, chosen.config), chosen)

    from olmo_hybrid_ref import Reference

    from .original import RunningOriginal
    from .runtime import exact_arithmetic
    from .traces import is_trace, trace_bytes
    from .weights import roundings

    if path.exists() and not (overwrite and is_trace(path)):
        raise Refusal(
            f"{path} exists. Choose another name; --overwrite replaces only an earlier trace."
        )
    arch = native.architecture
    links = family_for(arch).links(arch, arch.vocab)
    references = (
        Reference(
            native.checkpoint,
            roundings(links, {}, dtype),
            device=chosen.device,
            kernels=chosen.kernels,
        )
        for dtype in wanted
    )
    originals = (RunningOriginal(reference, native.input_ids) for reference in references)
    with blaming_machine(), exact_arithmetic(chosen.device):
        runs = zip((dtype.name for dtype in wanted), originals, strict=True)
        data = trace_bytes(native.checkpoint.experiment["model"], runs, progress)
    native.checkpoint.check_files()
    write_file(path, data)
    return path


def demo(out: Location | None = None, *, progress: Progress | None = None) -> Report:
    """Build a small hybrid checkpoint through OLMo-core, convert it and check it, all offline.

    The checkpoint and its export are kept in `out`, if that is given.
    """
    with TemporaryDirectory(prefix="olmo-hybrid-demo-") as scratch:
        folder = Path(scratch) if out is None else local_output(out)
        if folder.exists() and (not folder.is_dir() or os.listdir(folder)):
            raise Refusal(f"{folder} is not empty. Choose a new folder for the demo.")

        from .example import write_example

        step = write_example(folder)
        convert(step, folder / "export", progress=progress)
        return parity(step, folder / "export", progress=progress)


def check_report_path(location: Location | None) -> None:
    if location is not None:
        path = local_output(location)
        if path.is_dir() or (path.exists() and goes_with_model(path.name)):
            raise Refusal(
                f"{path} is a folder or one of a model's own files. "
                "Choose another name for the report."
            )
