"""Run OLMo-core's own converter (the peer), with our CPU kernels and corrected tensor names.

python -m benchmarks.peer STEP OUT [check | preloaded]
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

from olmo_core.config import DType
from olmo_core.nn.hf import convert, convert_checkpoint_to_hf, save_hf_model

from olmo_hybrid_ref import load_model, torch_kernels
from olmo_hybrid_ref.patches import fla_fallback_modules

# The peer writes these two tensors under names that transformers does not load.
_CORRECTED_NAMES = {
    "attention.w_out.weight": "linear_attn.o_proj.weight",
    "attention.o_norm.weight": "linear_attn.o_norm.weight",
}


def run_peer(step: Path, out: Path, *, check: bool = False, fix_names: bool = True) -> None:
    """Convert a checkpoint with the peer.

    Args:
        step: The step folder.
        out: The folder to write.
        check: Whether the peer also runs its own comparison of the logits.
        fix_names: Whether to correct the two tensor names that it gets wrong.
    """
    config = json.loads((step / "config.json").read_text())
    with (
        torch_kernels(),
        patch.dict(convert.HYBRID_GDN_LAYER_KEY_MAP, _CORRECTED_NAMES if fix_names else {}),
    ):
        convert_checkpoint_to_hf(
            step,
            out,
            config["model"],
            config["dataset"]["tokenizer"],
            # Its check cannot pass in bfloat16.
            dtype=DType.float32 if check else DType.bfloat16,
            tokenizer_id=str(step.parent / "tokenizer"),
            max_sequence_length=config["train_module"]["max_sequence_length"],
            validate=check,
        )


def run_peer_on_loaded_model(step: Path, out: Path) -> None:
    """Load an OLMo 3.5 step, which the peer cannot open, and let the peer save it."""
    model = load_model(step)
    with fla_fallback_modules():
        save_hf_model(out, model.state_dict(), model, dtype=DType.bfloat16)


if __name__ == "__main__":
    paths = Path(sys.argv[1]), Path(sys.argv[2])
    if "preloaded" in sys.argv[3:]:
        run_peer_on_loaded_model(*paths)
    else:
        run_peer(*paths, check="check" in sys.argv[3:])
