"""A small native checkpoint with a tokenizer, made without the network."""

from itertools import islice
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.staging import write_file, writing
from olmo_hybrid.configs import example_config
from olmo_hybrid_ref import save_random_checkpoint


def write_example(folder: Path, name: str) -> Path:
    """Write `step0` and `tokenizer` into a folder, and return the step."""
    write_tokenizer(folder / "tokenizer")
    with writing(folder):
        save_random_checkpoint(example_config(name), folder / "step0")
    return folder / "step0"


def write_tokenizer(folder: Path, size: int = 258) -> None:
    """A token for each byte, merges of those to fill `size`, then end of text and padding."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens, merges = list(letters), []
    for first, second in islice(((a, b) for a in tokens for b in letters), size - 258):
        merges.append((first, second))
        tokens.append(first + second)
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = {"eos_token": "<|endoftext|>", "pad_token": "<|pad|>"}
    tokenizer.add_special_tokens(list(special.values()))
    write_file(folder / "tokenizer.json", tokenizer.to_str().encode())
    write_file(folder / "tokenizer_config.json", to_json(special))
