"""The weight dtypes, their names in each format, and checked casts between them."""

import ml_dtypes
import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal, shorten

DTYPES: dict[str, np.dtype] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}
SAFETENSORS_NAMES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
STORAGE_NAMES = {"bfloat16": "BFloat16Storage", "float16": "HalfStorage", "float32": "FloatStorage"}

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_INFINITY_BITS = {
    DTYPES["bfloat16"]: 0x7F80,
    DTYPES["float16"]: 0x7C00,
    DTYPES["float32"]: 0x7F800000,
}


def dtype_named(name: str) -> np.dtype:
    """Return the dtype for a name such as `bfloat16`, `bf16` or `torch.bfloat16`."""
    name = str(name).lower().removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    if name not in DTYPES:
        raise Refusal(
            "invalid_option",
            f"Unknown dtype '{shorten(name)}'.",
            f"Choose one of {', '.join(DTYPES)}.",
        )
    return DTYPES[name]


def checked_cast(values: np.ndarray, dtype: np.dtype, tensor: str) -> np.ndarray:
    """Cast values as torch does, and raise an error if any result is NaN or infinite.

    Args:
        values: Part of a weight.
        dtype: The dtype to cast to. Values are rounded to the nearest, with ties to even.
        tensor: The weight's name, for messages.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        exact = values if values.dtype == dtype else values.astype(np.float32, copy=False)
        result = np.ascontiguousarray(exact, dtype=dtype)
    if not _all_finite(result):
        _refuse_non_finite(values.astype(np.float32), result, tensor)
    return result


def _all_finite(values: np.ndarray) -> bool:
    # Two integer maxima, one for each sign, are many times faster than isfinite on 16-bit floats.
    infinity = _INFINITY_BITS[values.dtype]
    size = values.itemsize
    sign_bit = 1 << (8 * size - 1)
    return bool(
        values.view(f"i{size}").max(initial=0) < infinity
        and values.view(f"u{size}").max(initial=0) < sign_bit + infinity
    )


def _refuse_non_finite(source: np.ndarray, result: np.ndarray, tensor: str) -> None:
    bad = source[~np.isfinite(result.astype(np.float32))]
    if tensor.endswith(".A_log"):
        # OLMo-core draws A from [0, 16), so -inf is valid: it is a head that never decays.
        bad = bad[bad != -np.inf]
    if not np.isfinite(bad).all():
        kind = "NaN" if np.isnan(bad).any() else "infinite"
        raise Refusal(
            "non_finite_weights",
            f"{tensor} holds {kind} values: training diverged or the file is damaged.",
            "Use an earlier step or a fresh copy.",
        )
    if bad.size:
        raise Refusal(
            "dtype_overflow",
            f"{tensor} holds {bad[0]:.6g}, which overflows {result.dtype.name}.",
            "Choose a --dtype with a wider range, such as float32.",
        )
