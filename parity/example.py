"""A small native checkpoint with a tokenizer, made without the network."""

from itertools import islice
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.staging import write_file, writing
from olmo_hybrid.configs import example_config
from olmo_hybrid_ref import save_random_checkpoint

# The 256 bytes and two special tokens.
_MIN_TOKENS = 258


def write_example(folder: Path, name: str) -> Path:
    """Write `step0` and `tokenizer` into a folder, and return the step."""
    write_tokenizer(folder / "tokenizer")
    with writing(folder):
        save_random_checkpoint(example_config(name), folder / "step0")
    return folder / "step0"


def write_tokenizer(folder: Path, size: int = _MIN_TOKENS) -> None:
    """Write a BPE tokenizer of `size` tokens: the bytes, some merges, end of text and padding."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = list(letters)
    merges = []
    # `tokens` grows in the loop, so merged tokens are merged again when the pairs run out.
    pairs = ((token, letter) for token in tokens for letter in letters)
    for first, second in islice(pairs, size - _MIN_TOKENS):
        merges.append((first, second))
        tokens.append(first + second)
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = {"eos_token": "<|endoftext|>", "pad_token": "<|pad|>"}
    tokenizer.add_special_tokens(list(special.values()))
    write_file(folder / "tokenizer.json", tokenizer.to_str().encode())
    write_file(folder / "tokenizer_config.json", to_json(special))
