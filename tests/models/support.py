"""Helpers for the tests of the bundled models."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from olmo_hybrid_ref import load_model
from tests.support import token_ids

PAD = 499
# No special tokens: EOS would end a document, and the row of PAD gets no gradient.
IDS = token_ids(91, vocab=490)
# The first is longer than a chunk of the delta rule. Two are shorter than the convolution.
DOCUMENTS = IDS[0].split([70, 3, 1, 17])


@dataclass
class Subject:
    """An OLMo-core checkpoint and its export."""

    step: Path
    export: Path

    def load(self, auto_class=AutoModelForCausalLM, **options):
        """Load the export as a user does."""
        return auto_class.from_pretrained(self.export, trust_remote_code=True, **options)

    @cached_property
    def original(self):
        """OLMo-core's own model. Tests share it and must not change it."""
        return load_model(self.step)

    @cached_property
    def document_logits(self):
        """The original's logits for each of `DOCUMENTS` by itself, joined into one sequence."""
        return torch.cat([self.original(document[None])[0] for document in DOCUMENTS])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)


def padded(documents, side):
    """Return the model inputs for a batch with one document in each row."""

    def pad(rows, value):
        return torch.nn.utils.rnn.pad_sequence(
            list(rows), batch_first=True, padding_value=value, padding_side=side
        )

    masks = [torch.ones_like(document) for document in documents]
    return {"input_ids": pad(documents, PAD), "attention_mask": pad(masks, 0)}
