"""Which files of a Hugging Face folder make up the model."""

from fnmatch import fnmatchcase

RECEIPT = "parity_receipt.json"

TOKENIZER_PATTERNS = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
# Everything that transformers reads when it loads a model from safetensors, and its tokenizer.
MODEL_PATTERNS = [
    *TOKENIZER_PATTERNS,
    "config.json",
    "model.safetensors",
    "model*-of-*.safetensors",
    "model.safetensors.index.json",
    "added_tokens.json",
    "chat_template.json",
    "merges.txt",
    "tokenizer.model",
    "vocab.json",
    "modeling_*.py",
    "configuration_*.py",
    "tokenization_*.py",
]
# Other weights that some runtime would load in place of ours.
_RIVAL_PATTERNS = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]


def is_model_file(file: str) -> bool:
    return _matches(file, MODEL_PATTERNS)


def goes_with_model(file: str) -> bool:
    """Whether a file would be stale once the model beside it is replaced."""
    return _matches(file, [*MODEL_PATTERNS, *_RIVAL_PATTERNS, RECEIPT])


def _matches(file: str, patterns: list[str]) -> bool:
    return any(
        fnmatchcase(file, pattern) and file.count("/") == pattern.count("/") for pattern in patterns
    )
