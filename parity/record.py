"""`record`: save the original's activations as a trace."""

from pathlib import Path

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.dtypes import dtype_named
from olmo_hybrid.checkpoint.options import keyword_options
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.checkpoint.storage.result_files import check_not_model_file
from olmo_hybrid.checkpoint.storage.staging import local_output, write_file
from olmo_hybrid.convert.families.support import assess_support
from olmo_hybrid.convert.kinds import is_native
from olmo_hybrid.convert.native.opening import open_source
from olmo_hybrid.parity.failures import errors_blame_machine
from olmo_hybrid.parity.options import RecordOptions
from olmo_hybrid.parity.source import NativeSource


@keyword_options(RecordOptions)
def record(source: Location, trace: Location, options: RecordOptions) -> Path:
    """Save the original's activations, once for each export dtype that the trace should serve."""
    path, dtypes, config, device = (
        local_output(trace),
        options.dtypes,
        options.config,
        options.device,
    )
    progress, overwrite = options.progress, options.overwrite
    wanted = list(dict.fromkeys(map(dtype_named, dtypes)))
    if not wanted:
        raise Refusal("No dtype to record. Name at least one.")
    check_not_model_file(trace)
    if path.suffix == ".safetensors" and not is_native(path.parent, otherwise=True):
        raise Refusal(
            f"{path.parent} holds a Hugging Face model, and some runtimes load every safetensors "
            "file there as weights. Write the trace to another folder."
        )
    checkpoint = open_source(source, config)
    native = NativeSource(checkpoint, options)

    import torch

    from olmo_hybrid.parity.arithmetic import exact_arithmetic
    from olmo_hybrid.parity.pairings.original import source_side
    from olmo_hybrid.parity.runners.recording import Recording
    from olmo_hybrid.parity.runners.trace import is_trace, trace_bytes

    if path.exists() and not (overwrite and is_trace(path)):
        raise Refusal(
            f"{path} exists. Choose another name; --overwrite replaces only an earlier trace."
        )
    arch, ids = native.architecture, torch.tensor([native.input_ids])
    mappings = assess_support(checkpoint.model).stock.mappings(arch, arch.vocab_size)

    def run(dtype: np.dtype) -> tuple[str, Recording]:
        side = source_side(native, mappings, {}, dtype, options)
        return dtype.name, Recording.of(side, ids, progress, f"Recording {dtype.name}")

    with errors_blame_machine(), exact_arithmetic(device):
        data = trace_bytes(checkpoint.experiment["model"], map(run, wanted), ids)
    checkpoint.check_files()
    write_file(path, data)
    return path
