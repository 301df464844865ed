"""Give the folder that `olmo-hybrid extract` wrote the names and config of modeling_decay.py."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

NAMES = {
    "embeddings.": "embed_tokens.",
    "blocks.": "layers.",
    "attention_norm.": "mixer_norm.",
    "attention.w_out.": "mixer.out_proj.",
    "feed_forward_norm.": "mlp_norm.",
    "feed_forward.w1.": "mlp.gate_proj.",
    "feed_forward.w3.": "mlp.up_proj.",
    "feed_forward.w2.": "mlp.down_proj.",
    "lm_head.norm.": "norm.",
    "lm_head.w_out.": "lm_head.",
}
SETTINGS = {
    "model_type": "decay",
    "architectures": ["DecayForCausalLM"],
    "auto_map": {
        "AutoConfig": "modeling_decay.DecayConfig",
        "AutoModelForCausalLM": "modeling_decay.DecayForCausalLM",
    },
    "state_size": 96,
    "intermediate_size": 176,
    "rms_norm_eps": 1e-5,
}

port = Path(sys.argv[1])
config = json.loads((port / "config.json").read_text()) | SETTINGS
(port / "config.json").write_text(json.dumps(config, indent=2))

# This port has no cache, so `generate` must give it the whole text at each step.
generation = json.loads((port / "generation_config.json").read_text()) | {"use_cache": False}
(port / "generation_config.json").write_text(json.dumps(generation, indent=2))

native = load_file(port / "model.safetensors")
weights = {}
for layer in range(config["num_hidden_layers"]):
    prefix = f"blocks.{layer}.attention"
    parts = [native.pop(f"{prefix}.{name}.weight") for name in ("w_value", "w_decay", "w_gate")]
    weights[f"layers.{layer}.mixer.in_proj.weight"] = torch.cat(parts)
for name, weight in native.items():
    for old, new in NAMES.items():
        name = name.replace(old, new)
    weights[name] = weight.clone()
save_file(weights, port / "model.safetensors", metadata={"format": "pt"})
