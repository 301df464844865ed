"""The two models of a parity run, as far as they can be read without torch.

The *original* is taken to be right, and the *candidate* is checked. Reading them here lets bad
input be refused before the slow import of torch.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation
from olmo_hybrid.checkpoint.storage.staging import read_manifest
from olmo_hybrid.convert.architecture import Architecture, Mismatch
from olmo_hybrid.convert.families.family import Family, weight_mappings
from olmo_hybrid.convert.hf.fusion import Fusion
from olmo_hybrid.convert.hf.model import HfFolder, HfModel
from olmo_hybrid.convert.metadata.export_metadata import ExportMetadata, read_options
from olmo_hybrid.convert.metadata.generation_settings import used_vocab
from olmo_hybrid.convert.metadata.tokenizer import SourceTokenizer, own_tokenizer, read_tokenizer
from olmo_hybrid.convert.options import SourceOptions
from olmo_hybrid.convert.source import HfSource, NativeSource, is_native, open_model
from olmo_hybrid.convert.weights.mapping import WeightMapping, target_shapes
from olmo_hybrid.parity.expected import Expected, expect, expect_like
from olmo_hybrid.parity.inputs import check_generation_length, choose_input
from olmo_hybrid.parity.options import ParityOptions, RunOptions

# A trace has fixed all of these when it was recorded.
_NOT_WITH_A_TRACE = (
    "prompt",
    "input_ids",
    "length",
    "rounding",
    "gradients",
    "packed",
    "kernels",
    "import_modules",
    "config",
    "tokenizer",
    "chat_template",
    "eos_tokens",
    "max_sequence_length",
    "trust_remote_code",
    "modules",
    "runtime",
)


@dataclass(frozen=True)
class ObjectSource:
    """An OLMo-core model in the caller's memory, as the original. It has no config."""

    name: str
    module: Any
    notes: tuple[str, ...] = ("A model object has no config, tokenizer or generation settings.",)

    def check_unchanged(self) -> None:
        """Do nothing, because it has no files that could change."""


@dataclass(frozen=True)
class ModelAndInput:
    """A native checkpoint, an export or an OLMo-core model object, with the input to run it on."""

    model: NativeSource | HfSource | ObjectSource
    tensors: dict[str, StoredTensor]
    tokenizer: SourceTokenizer | None
    used_vocab_size: int
    """The size of the vocabulary without its padding."""
    input_ids: list[int]
    expected: Expected | None
    """What the candidate's tokenizer and small files should say, if the candidate is a folder."""

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def notes(self) -> Sequence[str]:
        return self.model.notes

    @cached_property
    def architecture(self) -> Architecture | None:
        """The converter's description of the model, or None if the converter cannot read it."""
        if isinstance(self.model, ObjectSource):
            return None
        with suppress(Refusal):
            return self.model.architecture
        return None

    @property
    def family(self) -> Family | None:
        """The family that fits the model best, if its architecture is known."""
        if isinstance(self.model, ObjectSource) or self.architecture is None:
            return None
        return self.model.family

    @property
    def unsupported_settings(self) -> list[Mismatch]:
        """The settings of the model that `architecture` leaves out."""
        if isinstance(self.model, ObjectSource) or self.architecture is None:
            return []
        return self.model.unsupported_settings

    def mappings(self, family: Family | None) -> list[WeightMapping]:
        """Return the mappings to an export in that family. An unknown architecture has none."""
        if isinstance(self.model, ObjectSource) or self.architecture is None or family is None:
            return []
        return self.model.mappings(family)

    def check_unchanged(self) -> None:
        """Refuse if its files have changed since they were read."""
        self.model.check_unchanged()


@dataclass(frozen=True)
class TraceFile:
    """A file that `record` wrote."""

    name: str
    location: Location
    notes = ()
    architecture = None
    family = None

    def check_unchanged(self) -> None:
        """Do nothing, because no receipt depends on a trace."""


@dataclass(frozen=True)
class Export:
    """A Hugging Face folder of a known family."""

    name: str
    model: HfModel
    runtime: str | None = None
    """The key in `RUNTIMES` of what runs it, if that is not transformers."""

    def check_unchanged(self) -> None:
        """Refuse if its files have changed since they were read."""
        self.model.folder.check_unchanged()


@dataclass(frozen=True)
class Port:
    """A Hugging Face folder with modeling code of the user's own."""

    name: str
    model: HfFolder

    def check_unchanged(self) -> None:
        """Refuse if its files have changed since they were read."""
        self.model.folder.check_unchanged()


@dataclass(frozen=True)
class ModelObject:
    """A torch module in the caller's memory."""

    name: str
    module: Any

    def check_unchanged(self) -> None:
        """Do nothing, because it has no files that could change."""


@dataclass(frozen=True)
class SecondCheckpoint:
    """A native checkpoint that is checked against another."""

    name: str
    model: ModelAndInput

    def check_unchanged(self) -> None:
        """Refuse if its files have changed since they were read."""
        self.model.check_unchanged()


Original = ModelAndInput | TraceFile
Candidate = Export | Port | ModelObject | SecondCheckpoint


def read_models(source: Any, export: Any, options: ParityOptions) -> tuple[Original, Candidate]:
    """Decide what kind of model each argument of `parity` is, and read its metadata."""
    if (source is None) == (options.trace is None):
        raise Refusal(
            "invalid_usage",
            "parity needs exactly one original to compare with.",
            "Give SOURCE and HF_DIR, or --trace TRACE and HF_DIR.",
        )
    is_location = isinstance(export, str | os.PathLike)
    if not is_location and (source is None or not hasattr(export, "named_modules")):
        raise Refusal(
            "invalid_usage",
            "These two arguments cannot be compared.",
            "Give a source, and a folder, a Hub id or a torch module to check.",
        )

    if source is None:
        assert options.trace is not None
        options.reject(_NOT_WITH_A_TRACE, "a trace")
        model = _download_export(open_model(export, only="hf", revision=options.revision))
        trace = TraceFile(str(ParsedLocation(options.trace)), options.trace)
        return trace, Export(str(ParsedLocation(export)), model)

    candidate: Candidate
    if not is_location:
        options.reject(["runtime", "rounding"], "a model object")
        original = _read_source(source, options, None)
        candidate = ModelObject(type(export).__name__, export)
    elif is_native(export, otherwise=False) and _is_olmo_core(source):
        options.reject(
            ["generation", "packed", "rounding", "runtime", "modules"], "two native checkpoints"
        )
        original = _read_source(source, options, None)
        other = _read_source(export, options, None)
        candidate = SecondCheckpoint(other.name, other)
    else:
        candidate = _read_folder(export, options)
        original = _read_source(source, options, candidate.model)
    if original.architecture is None:
        options.reject(["runtime"], "a source that convert does not know")
    check_generation_length(options, len(original.input_ids))
    return original, candidate


def _read_folder(location: Location, options: ParityOptions) -> Export | Port:
    source = open_model(location, only="hf", revision=options.revision)
    model = source.require_plain()
    candidate: Export | Port
    if options.trust_remote_code and model.has_foreign_code:
        options.reject(["runtime", "rounding"], "a model with its own code")
        candidate = Port(source.name, model)
    elif isinstance(model, HfModel):
        options.reject(["modules"], "a model without code of its own")
        if options.runtime:
            options.reject(["rounding", "gradients"], "another runtime")
        candidate = Export(source.name, model, options.runtime)
    else:
        raise Refusal(
            "untrusted_code",
            f"{model.folder} is of no supported type, and has modeling code of its own.",
            "If you trust that code, pass --trust-remote-code to have it run.",
        )
    source.download_weights()
    return candidate


def _download_export(source: HfSource) -> HfModel:
    """Return a model of a known family, with its weights on this machine."""
    source.require_plain()
    model = source.model
    source.download_weights()
    return model


def _is_olmo_core(source: Any) -> bool:
    return not isinstance(source, str | os.PathLike) or is_native(source, otherwise=True)


def _read_object(module: Any, options: ParityOptions) -> ModelAndInput:
    # Whoever has a model object has imported torch already.
    from olmo_hybrid_ref.objects import object_tensors

    unused = ["config", "chat_template", "eos_tokens", "max_sequence_length", "runtime"]
    options.reject(unused, "a model object as the original")
    tensors = object_tensors(module)
    _, tokenizer = read_options(options, ExportMetadata())
    vocab_size = min(module.vocab_size, tokenizer.size) if tokenizer else module.vocab_size
    input_ids = choose_input(options, vocab_size, tokenizer)
    source = ObjectSource(type(module).__name__, module)
    return ModelAndInput(source, tensors, tokenizer, vocab_size, input_ids, None)


def _read_source(location: Any, options: ParityOptions, export: HfFolder | None) -> ModelAndInput:
    if not isinstance(location, str | os.PathLike):
        return _read_object(location, options)
    source = open_model(location, config=options.config)
    if isinstance(source, NativeSource):
        return read_checkpoint(source, options, export)

    model = _download_export(source)
    if model.has_foreign_code:
        raise Refusal(
            "invalid_original",
            f"{source.name} has code of its own, so it cannot be the original.",
            "Swap the two models.",
        )
    has_convert_options = any(getattr(options, field.name) for field in fields(SourceOptions))
    if has_convert_options or options.kernels != "torch":
        raise Refusal(
            "conflicting_options",
            f"{source.name} is an export, so --kernels and the options of convert do not apply.",
            "Drop them.",
        )
    vocab_size = source.architecture.vocab_size
    tensors = model.tensors()
    expected = expect_like(model)
    if expected.tokenizer:
        vocab_size = min(vocab_size, expected.tokenizer.size)
    input_ids = choose_input(options, vocab_size, expected.tokenizer)
    return ModelAndInput(source, tensors, expected.tokenizer, vocab_size, input_ids, expected)


def read_checkpoint(
    source: NativeSource, options: RunOptions, export: HfFolder | None
) -> ModelAndInput:
    """Find a checkpoint's tokenizer and choose its input. `export` is the folder to be checked."""
    source.check_unchanged()
    checkpoint = source.checkpoint
    checkpoint.check_required_fields()
    vocab_size = checkpoint.vocab_size
    tensors = source.tensors
    # Of the options of convert that matter here, `record` has only the tokenizer.
    convert_options = SourceOptions(tokenizer=options.tokenizer)
    if isinstance(options, SourceOptions):
        convert_options = options
    expected = None
    if export:
        expected = expect(checkpoint, vocab_size, export, convert_options)
        tokenizer = expected.tokenizer
    else:
        _, tokenizer = read_options(convert_options, ExportMetadata())
    if tokenizer is None:
        with suppress(Refusal):
            # The Hub is worth asking only if there is a prompt to encode.
            ask_hub = options.prompt is not None
            tokenizer = own_tokenizer(checkpoint, source.lineage, ask_hub=ask_hub)
            if export and not tokenizer:
                tokenizer = read_tokenizer(export.folder)
    used_vocab_size = used_vocab(checkpoint, vocab_size, tokenizer) or vocab_size
    input_ids = choose_input(options, used_vocab_size, tokenizer)
    return ModelAndInput(source, tensors, tokenizer, used_vocab_size, input_ids, expected)


def receipt_source(source: NativeSource, expected: Expected) -> dict[str, Any]:
    """Return what an export's receipt says about the checkpoint that it was compared with."""
    checkpoint = source.checkpoint
    record: dict[str, Any] = {
        "identity": checkpoint.identity,
        "step": checkpoint.step_number,
        "borrowed": checkpoint.base is not None,
    }
    if checkpoint.base and checkpoint.base.preset:
        record["preset"] = checkpoint.base.preset
    metadata = expected.metadata
    user_chose = metadata.chat_template or metadata.tokenizer_digest or metadata.no_tokenizer
    has_template = expected.tokenizer and expected.tokenizer.templates
    if has_template and not user_chose and checkpoint.has_base_tokenizer:
        record["base_chat_template"] = True
    ingredients = read_manifest(checkpoint.step).ingredients
    if ingredients:
        record["ingredients"] = ingredients
    return record


def read_architecture(export: HfModel) -> Architecture | None:
    """Return the architecture that an export's config describes, or None if it is not valid."""
    with suppress(Refusal):
        return export.family.read(export.config)
    return None


def export_layout(export: HfModel, original: Original | None) -> tuple[list[WeightMapping], Fusion]:
    """Return the tensors that an export should have: by its source, or else by its own config."""
    if isinstance(original, ModelAndInput) and original.architecture:
        architecture: Architecture | None = original.architecture
        mappings = original.mappings(export.family)
    else:
        architecture = read_architecture(export)
        mappings = []
        if architecture:
            mappings = weight_mappings(export.family, architecture, architecture.vocab_size)
    num_layers = len(architecture.layers) if architecture else 0
    return mappings, Fusion.of(export.family, target_shapes(mappings), num_layers)
