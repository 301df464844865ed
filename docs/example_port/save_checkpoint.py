"""Save a small model with the decay mixer as a training run would, but with random weights."""

import json
import sys
from pathlib import Path

import torch
from decay_mixer import DecayMixerConfig
from olmo_core.distributed.checkpoint import save_model_and_optim_state
from olmo_core.nn.transformer import TransformerConfig
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

run = Path(sys.argv[1])

bytes_only = ByteLevelBPETokenizer()
bytes_only.train_from_iterator([], special_tokens=["<|endoftext|>", "<|pad|>"], show_progress=False)
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=bytes_only, eos_token="<|endoftext|>", pad_token="<|pad|>"
)
tokenizer.save_pretrained(run / "tokenizer")

config = TransformerConfig.llama_like(
    d_model=64, vocab_size=384, n_layers=2, n_heads=4, hidden_size_multiple_of=16
)
config.block.sequence_mixer = DecayMixerConfig(state_size=96)
model = config.build()
torch.manual_seed(0)
for name, weight in model.named_parameters():
    torch.nn.init.normal_(weight, mean=1 if "norm" in name else 0, std=0.1)
save_model_and_optim_state(run / "step100" / "model_and_optim", model)

tokens = {
    "vocab_size": len(tokenizer),
    "eos_token_id": tokenizer.eos_token_id,
    "pad_token_id": tokenizer.pad_token_id,
}
experiment = {
    "model": config.as_config_dict(),
    "dataset": {"tokenizer": tokens},
    "train_module": {"max_sequence_length": 256},
}
(run / "step100" / "config.json").write_text(json.dumps(experiment, indent=2))
