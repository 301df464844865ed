"""The `record` command: save the original's activations as a trace."""

from pathlib import Path

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.dtypes import dtype_named
from olmo_hybrid.checkpoint.options import keyword_options
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.checkpoint.storage.result_files import check_not_model_file
from olmo_hybrid.checkpoint.storage.staging import local_output, write_file
from olmo_hybrid.convert.source import NativeSource, is_native, open_model
from olmo_hybrid.parity.failures import errors_blame_machine
from olmo_hybrid.parity.models import ModelAndInput, read_checkpoint
from olmo_hybrid.parity.options import RecordOptions


@keyword_options(RecordOptions)
def record(source: Location, trace: Location, options: RecordOptions) -> Path:
    """Save a checkpoint's activations, so that `parity` can check exports without the checkpoint.

    Args:
        source: A native checkpoint, as a path or a URL.
        trace: The file to write. Its path is returned.
    """
    path = local_output(trace)
    dtypes = list(dict.fromkeys(dtype_named(name) for name in options.dtypes))
    if not dtypes:
        raise Refusal("invalid_option", "There is no dtype to record.", "Name at least one.")
    check_not_model_file(trace)
    if path.suffix == ".safetensors" and not is_native(path.parent, otherwise=True):
        raise Refusal(
            "unwritable_output",
            f"{path.parent} holds a Hugging Face model, and some runtimes load every safetensors "
            "file there as weights.",
            "Write the trace to another folder.",
        )
    checkpoint = open_model(source, only="native", config=options.config)
    original = read_checkpoint(checkpoint, options, None)

    # From here on torch is needed, which is slow to import.
    from olmo_hybrid.parity.runners.trace import is_trace

    if path.exists() and not (options.overwrite and is_trace(path)):
        raise Refusal(
            "output_exists",
            f"{path} exists.",
            "Choose another name. --overwrite replaces only an earlier trace.",
        )
    data = _record_trace(checkpoint, original, dtypes, options)
    checkpoint.check_unchanged()
    write_file(path, data)
    return path


def _record_trace(
    checkpoint: NativeSource,
    original: ModelAndInput,
    dtypes: list[np.dtype],
    options: RecordOptions,
) -> bytes:
    """Run the checkpoint once for each dtype, with its weights rounded to it."""
    import torch

    from olmo_hybrid.parity.arithmetic import exact_arithmetic
    from olmo_hybrid.parity.opening import open_source, source_rounding
    from olmo_hybrid.parity.runners.base import Batch
    from olmo_hybrid.parity.runners.recording import record_pass
    from olmo_hybrid.parity.runners.trace import trace_bytes, trace_tensors
    from olmo_hybrid.parity.runners.weights import Precision

    batch = Batch.from_ids(torch.tensor([original.input_ids]))
    mappings = original.mappings(checkpoint.support.nearest if original.architecture else None)
    tensors = {"input_ids": batch.input_ids}
    with errors_blame_machine(), exact_arithmetic(options.device):
        for dtype in dtypes:
            rounding = source_rounding(original, Precision(dtype, {}), mappings)
            runner = open_source(original, rounding, options)
            recording = record_pass(runner, batch, options.progress, f"Recording {dtype.name}")
            tensors |= trace_tensors(recording, dtype.name)
        model_config = checkpoint.checkpoint.experiment["model"]
        return trace_bytes(tensors, list(recording.settings), model_config)
