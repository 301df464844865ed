"""Is every tensor stored at least as exactly as the export says?"""

from collections.abc import Iterator

from olmo_hybrid.checkpoint.errors import shorten
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, main_dtype
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.convert.hf.model import HfFolder, layer_of
from olmo_hybrid.parity.findings import CONVERT_AGAIN, Diagnosis, Finding, Outcome


def check_precision(export: HfFolder, tensors: dict[str, StoredTensor]) -> Iterator[Outcome]:
    dtype = main_dtype(tensors)
    for key in ("dtype", "torch_dtype"):
        if export.config.get(key) not in (None, dtype):
            message = (
                f"{key} is {shorten(export.config[key], 40)}, which runtimes would cast the weights "
                f"to, but they are stored as {dtype}"
            )
            yield Finding("precision", None, CONFIG, message)
            yield Diagnosis(None, "precision", message, f"Set {key} to {dtype}, or convert again.")
    for name, tensor in tensors.items():
        # Neither 16-bit type holds all the values of the other.
        if tensor.dtype.name not in (dtype, "float32"):
            stored = f"stored as {tensor.dtype.name} in a {dtype} export"
            yield Finding("precision", layer_of(name), name, f"{name} is {stored}")
            yield Diagnosis(layer_of(name), "precision", f"tensors are {stored}", CONVERT_AGAIN)
