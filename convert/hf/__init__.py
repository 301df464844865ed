"""A Hugging Face folder: its files, its config and its stored tensors."""
