"""Cut an input into documents, and pack them in one row as a trainer's collator does."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import DataCollatorWithFlattening

_CHUNK_SIZE = 64


def document_lengths(num_tokens: int) -> list[int]:
    """Return the lengths of five documents that fill a row. For 135 tokens: 36, 2, 70, 1 and 26.

    Two are shorter than a convolution's kernel, and after the one of a single token the position
    does not drop. At the default length, the longest is longer than a chunk of the recurrent
    kernels, and the last lies across a chunk's edge. No document starts at such an edge, where a
    kernel that resets its state only between chunks would be right by chance.
    """
    second_start = num_tokens * 27 // 100
    while second_start % _CHUNK_SIZE == 0 or (second_start + 2) % _CHUNK_SIZE == 0:
        second_start += 1
    fourth_start = num_tokens * 80 // 100
    while fourth_start % _CHUNK_SIZE == 0 or (fourth_start + 1) % _CHUNK_SIZE == 0:
        fourth_start += 1
    return [second_start, 2, fourth_start - second_start - 2, 1, num_tokens - fourth_start - 1]


def collate(input_ids: Tensor, lengths: list[int]) -> dict[str, dict[str, Any]]:
    """Return the collator's arguments other than the ids, for each of its settings by name."""
    collators = {
        "positions only": DataCollatorWithFlattening(),
        "with flash-attention arguments": DataCollatorWithFlattening(
            return_flash_attn_kwargs=True, return_seq_idx=True
        ),
    }
    documents = [{"input_ids": ids.tolist()} for ids in input_ids[0].split(lengths)]
    arguments = {}
    for name, collator in collators.items():
        collated = collator(documents)
        # The ids are the row that was cut, and the labels change only the loss.
        del collated["input_ids"], collated["labels"]
        arguments[name] = collated
    return arguments


def on_device(arguments: Mapping[str, Any], device: str | torch.device) -> dict[str, Any]:
    """Return a model's keyword arguments, with the tensors among them moved to a device."""
    return {
        name: value.to(device) if isinstance(value, Tensor) else value
        for name, value in arguments.items()
    }
