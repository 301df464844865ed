"""Run a recorded step with flash-linear-attention's own kernels, under Triton's interpreter.

Prints the logits' error, and the precision of every matrix product. Needs TRITON_INTERPRET=1.
"""

import json
import sys
from pathlib import Path

import fla.ops.gated_delta_rule
import fla.ops.kda  # noqa: F401
import torch
import triton
from safetensors.torch import load_file
from triton.runtime.interpreter import InterpreterBuilder

from olmo_hybrid.checkpoint.native.step import open_checkpoint
from olmo_hybrid.parity.runners.base import Batch, run_layers
from olmo_hybrid.parity.runners.olmo_core import OlmoCoreRunner
from olmo_hybrid_ref import Reference

LENGTH = 70
precisions = set()
original_dot = InterpreterBuilder.create_dot


class LoopIndex(int):
    """A loop index with a `to` method. In a compiled kernel the index is a tensor."""

    def to(self, dtype):
        return int(self)


def dot_that_records_precision(builder, a, b, total, precision, *rest):
    precisions.add(precision.name)
    return original_dot(builder, a, b, total, precision, *rest)


InterpreterBuilder.create_dot = dot_that_records_precision
# With no GPU to time them on, every config ties and the first is taken.
triton.runtime.Autotuner._bench = lambda *_, **__: [0.0]
triton.runtime.Autotuner.check_disk_cache = lambda _, key, configs, tune: tune()
kernel_modules = [module for name, module in sys.modules.items() if name.startswith("fla.ops.")]
for module in kernel_modules:
    module.range = lambda *bounds: map(LoopIndex, range(*bounds))
    for name, value in list(vars(module).items()):
        # These constants are "tf32" on a recent GPU.
        if name.endswith("_PRECISION") and isinstance(value, triton.language.constexpr):
            setattr(module, name, triton.language.constexpr("tf32"))

step = Path(sys.argv[1])
recorded = load_file(step.parent / "activations.safetensors")
ids = recorded["input_ids"][:, :LENGTH]
with torch.no_grad():
    side = OlmoCoreRunner(Reference(open_checkpoint(step), kernels="fla"), ids)
    *_, (_, last) = run_layers(side, Batch.from_ids(ids))
    normed = side.final_norm(last.hidden)
    logits = side.head(range(side.vocab_size)).logits(normed)
error = (logits - recorded["logits"][:, :LENGTH]).abs().max().item()
print(json.dumps({"error": error, "precisions": sorted(precisions)}))
