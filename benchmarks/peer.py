"""OLMo-core's own converter, given our CPU kernels and the right tensor names.

python -m benchmarks.peer STEP OUT [check | handed]
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

from olmo_core.config import DType
from olmo_core.nn.hf import convert, convert_checkpoint_to_hf, save_hf_model

from olmo_hybrid_ref import load_model, torch_kernels
from olmo_hybrid_ref.kernels import fla_stand_ins

_RIGHT_NAMES = {
    "attention.w_out.weight": "linear_attn.o_proj.weight",
    "attention.o_norm.weight": "linear_attn.o_norm.weight",
}


def run_peer(step: Path, out: Path, *, check: bool = False, mend_names: bool = True) -> None:
    config = json.loads((step / "config.json").read_text())
    with (
        torch_kernels(),
        patch.dict(convert.HYBRID_GDN_LAYER_KEY_MAP, _RIGHT_NAMES if mend_names else {}),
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


def run_peer_handed_weights(step: Path, out: Path) -> None:
    """It cannot open an OLMo 3.5 step, so our reader loads the model for it."""
    model = load_model(step)
    with fla_stand_ins():
        save_hf_model(out, model.state_dict(), model, dtype=DType.bfloat16)


if __name__ == "__main__":
    paths = Path(sys.argv[1]), Path(sys.argv[2])
    if "handed" in sys.argv[3:]:
        run_peer_handed_weights(*paths)
    else:
        run_peer(*paths, check="check" in sys.argv[3:])
