"""What a check needs to know about its source, found without torch so that bad input fails fast."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.checkpoint.storage.staging import read_manifest
from olmo_hybrid.convert.architecture import Architecture, Mismatch
from olmo_hybrid.convert.export import read_options
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.support import assess_support
from olmo_hybrid.convert.hf.model import HfFolder, HfModel
from olmo_hybrid.convert.metadata.export_metadata import ExportMetadata
from olmo_hybrid.convert.metadata.generation_settings import used_vocab
from olmo_hybrid.convert.metadata.provenance import trace_lineage
from olmo_hybrid.convert.metadata.tokenizer import SourceTokenizer, own_tokenizer, read_tokenizer
from olmo_hybrid.convert.options import ExportOptions
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.convert.weights.transforms import Chain
from olmo_hybrid.parity.expected import Expected, expect, expect_like
from olmo_hybrid.parity.inputs import choose_input
from olmo_hybrid.parity.options import ParityOptions


class Source(ABC):
    """The model that the other is held to."""

    name: str
    architecture: Architecture
    family: Family
    unsupported_settings: list[Mismatch]
    notes: list[str]
    tensors: dict[str, StoredTensor]
    tokenizer: SourceTokenizer | None
    expected: Expected
    used_vocab: int
    input_ids: list[int]

    @abstractmethod
    def mappings(self, family: Family) -> list[WeightMapping]:
        """From its own tensors to those of an export of that family."""

    @abstractmethod
    def check_unchanged(self) -> None: ...


class NativeSource(Source):
    def __init__(
        self, checkpoint: Checkpoint, options: ParityOptions, export: HfFolder | None = None
    ) -> None:
        checkpoint.check_files()
        self.checkpoint, self.name = checkpoint, str(checkpoint.step)
        self.notes = checkpoint.config_notes
        support, self.tensors = assess_support(checkpoint.model), checkpoint.tensors
        self.architecture, self.unsupported_settings = (
            support.architecture,
            support.unsupported_settings,
        )
        self.family, vocab = support.nearest, support.architecture.vocab_size
        if export:
            self.expected = expect(checkpoint, vocab, export, options.export_options())
            tokenizer = self.expected.tokenizer
        else:
            tokenizer = read_options(options.export_options(), ExportMetadata())[1]
        if tokenizer is None:
            with suppress(Refusal):
                # The Hub is worth asking only if there is a prompt to encode.
                lineage, ask_hub = trace_lineage(checkpoint), options.prompt is not None
                tokenizer = own_tokenizer(checkpoint, lineage, ask_hub=ask_hub)
                if export and not tokenizer:
                    tokenizer = read_tokenizer(export.folder)
        self.tokenizer = tokenizer
        self.used_vocab = used_vocab(checkpoint, vocab, tokenizer) or vocab
        self.input_ids = choose_input(options, self.used_vocab, tokenizer)

    def provenance(self) -> dict[str, Any]:
        """Return what an export's receipt says of this checkpoint."""
        checkpoint, base = self.checkpoint, self.checkpoint.base
        record: dict[str, Any] = {
            "identity": checkpoint.identity,
            "step": checkpoint.step_number,
            "borrowed": base is not None,
        }
        if base and base.preset:
            record["preset"] = base.preset
        told, tokenizer = self.expected.told, self.expected.tokenizer
        is_chosen = told.chat_template or told.tokenizer_digest or told.no_tokenizer
        if tokenizer and tokenizer.templates and not is_chosen and checkpoint.has_base_tokenizer:
            record["base_chat_template"] = True
        if ingredients := read_manifest(checkpoint.step).get("ingredients"):
            record["ingredients"] = ingredients
        return record

    def mappings(self, family: Family) -> list[WeightMapping]:
        return family.mappings(self.architecture, self.architecture.vocab_size)

    def check_unchanged(self) -> None:
        self.checkpoint.check_files()


class ExportSource(Source):
    def __init__(self, model: HfModel, name: str, options: ParityOptions) -> None:
        if model.has_foreign_code:
            raise Refusal(f"{name} has code of its own, so it cannot come first. Swap the two.")
        if (
            options.config
            or options.kernels != "torch"
            or options.export_options() != ExportOptions()
        ):
            raise Refusal(
                f"{name} is an export, so --kernels and the options of convert do not apply. "
                "Drop them."
            )
        self.model, self.name, self.notes, self.unsupported_settings = model, name, [], []
        self.family, self.architecture = model.family, model.family.read(model.config)
        self.tensors, self.expected = model.tensors(), expect_like(model)
        self.tokenizer, vocab = self.expected.tokenizer, self.architecture.vocab_size
        self.used_vocab = min(vocab, self.tokenizer.size) if self.tokenizer else vocab
        self.input_ids = choose_input(options, self.used_vocab, self.tokenizer)

    def mappings(self, family: Family) -> list[WeightMapping]:
        arch = self.architecture
        own = {
            mapping.source: mapping.target
            for mapping in self.family.mappings(arch, arch.vocab_size)
        }
        return [
            replace(mapping, source=own[mapping.source], transform=Chain())
            for mapping in family.mappings(arch, arch.vocab_size)
            if mapping.source in own
        ]

    def check_unchanged(self) -> None:
        self.model.folder.check_unchanged()
