"""Run an export in mlx-lm or vLLM, in a process of its own, and read back what it computed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from olmo_hybrid.convert.architecture import Architecture
from olmo_hybrid.convert.hf.model import HfModel
from olmo_hybrid.convert.parts import Attention
from olmo_hybrid.parity.options import ParityOptions
from olmo_hybrid.parity.runners.base import DECODED_TOKENS, Batch
from olmo_hybrid.parity.runners.recording import Recording
from olmo_hybrid.parity.runners.routing import TIE
from olmo_hybrid.parity.runtimes.process import RuntimeFailure, run_script

_ISOLATED_PREFIX = "isolated/"
_DTYPE_WORDS = ("float32", "fp32", "float16", "bf16")


class MlxRunner(Recording):
    """What mlx-lm computed: each stage on the original's input, a full pass, and decoding."""

    def __init__(self, outputs: dict[str, Tensor], num_layers: int, version: str) -> None:
        isolated = {
            name.removeprefix(_ISOLATED_PREFIX): value
            for name, value in outputs.items()
            if name.startswith(_ISOLATED_PREFIX)
        }
        super().__init__(isolated, [None] * num_layers)
        self.recorded_pass = Recording(outputs, [None] * num_layers)
        self.version = version
        self._decoded = outputs["decoded"]

    def decode(self) -> Tensor:
        return self._decoded


@dataclass(frozen=True)
class LogProbabilities:
    """What vLLM computed. It shows no layers, so it cannot be a `ModelRunner`."""

    input_ids: Tensor
    """The prompt, followed by the tokens that were decoded."""
    tokens: Tensor
    """For each position, the token ids that `values` are given for."""
    values: Tensor
    vocab_size: int
    dtype: str
    version: str


def run_mlx(
    export: HfModel,
    architecture: Architecture,
    original: Recording,
    batch: Batch,
    options: ParityOptions,
) -> MlxRunner:
    """Run an export in mlx-lm. It gets the original's activations, to run each layer alone."""
    activations = {
        name: value.cpu().contiguous().clone()
        for name, value in original.outputs.items()
        if name != "logits"
    }
    with _scratch_folder() as folder:
        save_file(activations, folder / "original.safetensors")
        version = run_script(options, folder, _request(export, architecture, batch))
        outputs = load_file(folder / "trace.safetensors", options.device)
    return MlxRunner(outputs, original.num_layers, version)


def run_vllm(
    export: HfModel, architecture: Architecture, batch: Batch, options: ParityOptions
) -> LogProbabilities:
    """Run an export in vLLM: in float32, or in bfloat16 if its kernels refuse float32."""
    request = _request(export, architecture, batch)
    dtype = "float32"
    with _scratch_folder() as folder:
        try:
            version = run_script(options, folder, request | {"dtype": dtype})
        except RuntimeFailure as failure:
            if not any(word in str(failure).lower() for word in _DTYPE_WORDS):
                raise
            dtype = "bfloat16"
            version = run_script(options, folder, request | {"dtype": dtype})
        outputs = load_file(folder / "trace.safetensors")
    return LogProbabilities(
        input_ids=outputs["input_ids"],
        tokens=outputs["tokens"],
        values=outputs["log_probabilities"],
        vocab_size=request["vocab"],
        dtype=dtype,
        version=version,
    )


def _request(export: HfModel, architecture: Architecture, batch: Batch) -> dict[str, Any]:
    """Return the arguments of a runtime's script."""
    cached_channels = sum(
        part.num_key_value_heads * part.head_dim for part in architecture.parts(Attention)
    )
    return {
        "model": str(export.folder.path),
        "input_ids": batch.input_ids[0].tolist(),
        "decoded": DECODED_TOKENS,
        "tie": TIE,
        "vocab": export.config.get("vocab_size"),
        # Each channel has a key and a value, of four bytes each.
        "cache_bytes": 8 * batch.num_tokens * cached_channels,
    }


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    with TemporaryDirectory(prefix="olmo-hybrid-runtime-") as folder:
        yield Path(folder)
