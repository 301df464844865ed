"""Hold exports to the activations stored beside them, using only torch and transformers."""

import sys
from pathlib import Path

import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file
from tokenizers import Tokenizer

TOLERANCE = 2e-4
TEXT = "It's 1234567 (so).\n\n  done<|im_end|>"
# What the docs say that each kind of export needs.
OLDEST_RELEASE = {"olmo_hybrid_custom": "5.24", "olmo3moe": "5.24", "olmo3": "5.13"}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
release, failures = transformers.__version__, 0
for export in sorted(Path(sys.argv[1]).iterdir()):
    kind = transformers.PreTrainedConfig.get_config_dict(export)[0]["model_type"]
    if Version(release) < Version(OLDEST_RELEASE.get(kind, "0")):
        continue
    recorded = load_file(export / "activations.safetensors")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        export, trust_remote_code=True, output_loading_info=True
    )
    with torch.no_grad():
        error = (model(recorded["input_ids"]).logits - recorded["logits"]).abs().max().item()
    ids = transformers.AutoTokenizer.from_pretrained(export, trust_remote_code=True)(TEXT).input_ids
    same_ids = ids == Tokenizer.from_file(str(export / "tokenizer.json")).encode(TEXT).ids
    right = error < TOLERANCE and same_ids and not any(info.values())
    failures += not right
    print(
        f"transformers {release}, {export.name}: logits within {error:.1e}, "
        f"{'ok' if right else f'WRONG {info} {same_ids=}'}"
    )
sys.exit(1 if failures else 0)
