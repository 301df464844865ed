"""Compare exports with the activations stored in them, using only torch and transformers."""

import sys
from pathlib import Path

import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file
from tokenizers import Tokenizer

TOLERANCE = 2e-4
TEXT = "It's 1234567 (so).\n\n  done<|im_end|>"

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
release = transformers.__version__
failures = 0
for export in sorted(Path(sys.argv[1]).iterdir()):
    # This is the release that the export's model card asks for.
    if Version(release) < Version((export / "needed_transformers.txt").read_text()):
        continue
    recorded = load_file(export / "activations.safetensors")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        export, trust_remote_code=True, output_loading_info=True
    )
    with torch.no_grad():
        error = (model(recorded["input_ids"]).logits - recorded["logits"]).abs().max().item()
    ids = transformers.AutoTokenizer.from_pretrained(export, trust_remote_code=True)(TEXT).input_ids
    same_ids = ids == Tokenizer.from_file(str(export / "tokenizer.json")).encode(TEXT).ids
    if error < TOLERANCE and same_ids and not any(info.values()):
        verdict = "ok"
    else:
        verdict = f"WRONG {info} {same_ids=}"
        failures += 1
    print(f"transformers {release}, {export.name}: logits within {error:.1e}, {verdict}")
sys.exit(1 if failures else 0)
