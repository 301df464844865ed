"""The steps that go into an average, and whether they are of one model."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, join_names, shorten
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.convert.architecture import architecture_mismatches, summarize_mismatches
from olmo_hybrid.convert.families.support import Support, assess_support
from olmo_hybrid.convert.metadata.provenance import ID_KEYS, Lineage, trace_lineage
from olmo_hybrid.convert.metadata.tokenizer import SourceTokenizer, find_tokenizer, own_tokenizer
from olmo_hybrid.convert.weights.mapping import WeightMapping

_SAME_MODEL = "Average steps of one model."


@dataclass
class Ingredient:
    """Nothing here needs the step's index."""

    checkpoint: Checkpoint

    @cached_property
    def support(self) -> Support:
        return assess_support(self.checkpoint.model)

    @cached_property
    def mappings(self) -> list[WeightMapping]:
        arch = self.support.architecture
        return self.support.family(custom_code=True).mappings(arch, arch.vocab_size)

    @cached_property
    def lineage(self) -> Lineage:
        return trace_lineage(self.checkpoint)

    @cached_property
    def tokenizer(self) -> SourceTokenizer | None:
        return own_tokenizer(self.checkpoint, self.lineage, ask_hub=False)

    def require_like(self, first: "Ingredient") -> None:
        both = f"{first.checkpoint.step} and {self.checkpoint.step}"
        if self.checkpoint.model != first.checkpoint.model:
            ours, theirs = (one.support.architecture for one in (first, self))
            unlike = summarize_mismatches(architecture_mismatches(ours, theirs, "the second"))
            unlike += _unequal(
                *(
                    {"vocab_size": a.vocab_size, "tie_word_embeddings": a.tie_word_embeddings}
                    for a in (ours, theirs)
                )
            )
            if unlike:
                raise Refusal(
                    "architecture_mismatch",
                    f"{both} have different architectures: {join_names(unlike, 3)}.",
                    f"{_SAME_MODEL}",
                )
            if moved := [
                a.source.name for a, b in zip(first.mappings, self.mappings, strict=False) if a != b
            ]:
                raise Refusal(
                    "architecture_mismatch",
                    f"{both} lay out {moved[0]} differently.",
                    f"{_SAME_MODEL}",
                )

        keys, unlike = [*ID_KEYS], []
        if self._tokenizer_place != first._tokenizer_place and first.tokenizer and self.tokenizer:
            unlike = first.tokenizer.differences(self.tokenizer)
        else:
            keys += ["identifier", "vocab_size"]
        unlike += _unequal(
            *({key: one.checkpoint.tokenizer_setting(key) for key in keys} for one in (first, self))
        )
        if unlike:
            raise Refusal(
                "tokenizer_mismatch",
                f"{both} have different tokenizers: {join_names(unlike, 3)}.",
                f"{_SAME_MODEL}",
            )

    @property
    def _tokenizer_place(self) -> str | None:
        with suppress(Refusal):
            return str(find_tokenizer(self.checkpoint, self.lineage, ask_hub=False))
        return None


def _unequal(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    """What only one side records is no difference."""
    return [
        f"{key} is {shorten(json.dumps(value))}, but the second has {shorten(json.dumps(theirs[key]))}"
        for key, value in ours.items()
        if None not in (value, theirs[key]) and value != theirs[key]
    ]
