"""Open a model in either format. Every command gets its inputs from `open_model`."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, overload

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.tensors import Shape, StoredTensor
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.checkpoint.native.step import Checkpoint, require_shapes, step_number
from olmo_hybrid.checkpoint.storage.documents import read_object
from olmo_hybrid.checkpoint.storage.downloads import Snapshot, is_hub_id
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation
from olmo_hybrid.checkpoint.storage.opening import open_folder
from olmo_hybrid.convert.architecture import Architecture, Mismatch
from olmo_hybrid.convert.families.family import EMBEDDINGS, HEAD, Family, weight_mappings
from olmo_hybrid.convert.families.support import Support, assess_support
from olmo_hybrid.convert.hf.files import ADAPTER, GENERATION, read_optional_object
from olmo_hybrid.convert.hf.fusion import Fusion
from olmo_hybrid.convert.hf.model import (
    HfFolder,
    HfModel,
    download_weights,
    holds_native_weights,
    open_without_weights,
    read_any_model,
    stored_tensors,
    text_model,
)
from olmo_hybrid.convert.metadata.export_metadata import ExportMetadata
from olmo_hybrid.convert.metadata.generation_settings import (
    GenerationSettings,
    plan_generation_settings,
)
from olmo_hybrid.convert.metadata.provenance import Lineage, trace_lineage
from olmo_hybrid.convert.metadata.source_tokenizer import FILE, SourceTokenizer
from olmo_hybrid.convert.metadata.tokenizer import (
    own_tokenizer,
    read_tokenizer,
)
from olmo_hybrid.convert.native.base_model import NATIVE_HEAD
from olmo_hybrid.convert.native.opening import open_native
from olmo_hybrid.convert.weights.mapping import WeightMapping, source_shapes, target_shapes
from olmo_hybrid.convert.weights.transforms import Chain


class ModelSource(ABC):
    """A stored model, native or Hugging Face.

    Each property is read on first use. So a model that the converter does not know can be opened,
    and only `architecture`, `family` and what depends on them raise `Refusal`.
    """

    name: str
    """Its path, URL or Hub id, without any credentials."""

    @property
    @abstractmethod
    def architecture(self) -> Architecture:
        """The converter's description of what the model computes."""

    @property
    @abstractmethod
    def family(self) -> Family:
        """Its Hugging Face family. For a native model, this is the family that fits best."""

    @property
    @abstractmethod
    def tensors(self) -> dict[str, StoredTensor]:
        """The stored weights by name. No values are read yet."""

    @property
    @abstractmethod
    def tokenizer(self) -> SourceTokenizer | None:
        """The tokenizer that is stored with the model. The Hub is not searched for one."""

    @property
    @abstractmethod
    def max_position_embeddings(self) -> int | None:
        """The context length, if it is known."""

    @property
    @abstractmethod
    def generation_config(self) -> dict[str, Any]:
        """What its generation_config.json holds, or would hold in an export."""

    @property
    def unsupported_settings(self) -> list[Mismatch]:
        """The settings of the model that `architecture` cannot describe."""
        return []

    @property
    def notes(self) -> list[str]:
        """Where the config came from, if it is not simply the model's own."""
        return []

    @abstractmethod
    def mappings(self, family: Family) -> list[WeightMapping]:
        """Return the mappings from `tensors` to the tensors of an export in that family."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Refuse if the files are incomplete, or were saved again since they were opened."""


class NativeSource(ModelSource):
    """An OLMo-core checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.name = str(checkpoint.step)

    @cached_property
    def support(self) -> Support:
        """Whether the model converts, and to which family."""
        return assess_support(current_model_config(self.checkpoint.experiment["model"]))

    @cached_property
    def lineage(self) -> Lineage:
        """The Hugging Face model that its training started from, if there is one."""
        return trace_lineage(self.checkpoint)

    @property
    def architecture(self) -> Architecture:
        return self.support.architecture

    @property
    def family(self) -> Family:
        return self.support.nearest

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return self.checkpoint.tensors

    @cached_property
    def tokenizer(self) -> SourceTokenizer | None:
        return own_tokenizer(self.checkpoint, self.lineage, ask_hub=False)

    @property
    def max_position_embeddings(self) -> int | None:
        return self._generation_settings.length

    @property
    def generation_config(self) -> dict[str, Any]:
        return self._generation_settings.generation

    @property
    def unsupported_settings(self) -> list[Mismatch]:
        return self.support.unsupported_settings

    @property
    def notes(self) -> list[str]:
        return self.checkpoint.config_notes

    def mappings(self, family: Family) -> list[WeightMapping]:
        return weight_mappings(family, self.architecture, self.architecture.vocab_size)

    def check_unchanged(self) -> None:
        self.checkpoint.check_files()

    def check_shapes(self, mappings: list[WeightMapping]) -> None:
        """Refuse unless the mappings use every stored tensor, in the shape that it has."""
        optional = [NATIVE_HEAD] if self.architecture.tie_word_embeddings else []
        require_shapes(self.tensors, source_shapes(mappings), optional)

    @cached_property
    def _generation_settings(self) -> GenerationSettings:
        metadata = ExportMetadata(origin=self.lineage.origin)
        vocab_size = self.architecture.vocab_size
        return plan_generation_settings(self.checkpoint, vocab_size, self.tokenizer, metadata)


class HfSource(ModelSource):
    """A Hugging Face model. The weights of a Hub model are downloaded when they are needed."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder = folder
        self.name = name
        self._has_weights = not isinstance(folder, Snapshot)

    @cached_property
    def model(self) -> HfModel:
        """Its config and family. Unlike `require_plain`, this accepts a model with an adapter."""
        config, family, wrapper = text_model(read_object(self.folder, CONFIG))
        if wrapper and "quantization_config" in wrapper:
            config = config | {"quantization_config": wrapper["quantization_config"]}
        return HfModel(self.folder, config, family, wrapper)  # type: ignore[arg-type]

    @cached_property
    def architecture(self) -> Architecture:
        return self.family.read(self.model.config)

    @property
    def family(self) -> Family:
        return self.model.family

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """The weights in the released layout, however transformers fused or named them."""
        architecture = self.architecture
        shapes = target_shapes(weight_mappings(self.family, architecture, architecture.vocab_size))
        self.download_weights()
        stored = stored_tensors(self.folder, self.family)
        return released_layout(stored, self.family, architecture, shapes)

    @cached_property
    def tokenizer(self) -> SourceTokenizer | None:
        return read_tokenizer(self.folder) if self.folder.has(FILE) else None

    @property
    def max_position_embeddings(self) -> int | None:
        return (self.family.defaults | self.model.config).get("max_position_embeddings")

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return read_optional_object(self.folder, GENERATION)

    def mappings(self, family: Family) -> list[WeightMapping]:
        # The native tensors connect the two families, since both map from them.
        architecture = self.architecture
        own_mappings = weight_mappings(self.family, architecture, architecture.vocab_size)
        stored_slices = {mapping.source: mapping.target for mapping in own_mappings}
        return [
            replace(mapping, source=stored_slices[mapping.source], transform=Chain())
            for mapping in weight_mappings(family, architecture, architecture.vocab_size)
            if mapping.source in stored_slices
        ]

    def check_unchanged(self) -> None:
        self.folder.check_unchanged()

    def require_plain(self) -> HfFolder:
        """Return the model, unless it is quantized or has an adapter.

        The result is an `HfModel`, unless the model is of an unknown type and has its own code.
        """
        assert isinstance(self.folder, LocalFolder), "only diff reads a model from a server"
        return read_any_model(self.folder)

    def download_weights(self) -> None:
        """Fetch the weights of a Hub model, if that has not been done yet."""
        if isinstance(self.folder, Snapshot) and not self._has_weights:
            download_weights(self.folder)
            self._has_weights = True


def released_layout(
    stored: dict[str, StoredTensor],
    family: Family,
    architecture: Architecture,
    shapes: dict[str, Shape],
) -> dict[str, StoredTensor]:
    """Return a Hugging Face model's stored tensors in the released layout, given as `shapes`."""
    tensors = Fusion.of(family, shapes, len(architecture.layers)).to_released_layout(stored)
    if architecture.tie_word_embeddings and HEAD in tensors:
        # The tied weight may be stored under either name, or under both.
        tensors.setdefault(EMBEDDINGS, tensors[HEAD])
    return tensors


@overload
def open_model(
    location: Location, *, only: Literal["native"], config: Location | None = None
) -> NativeSource: ...
@overload
def open_model(
    location: Location, *, only: Literal["hf"], revision: str | None = None
) -> HfSource: ...
@overload
def open_model(
    location: Location,
    *,
    config: Location | None = None,
    revision: str | None = None,
    allow_remote: bool = False,
) -> NativeSource | HfSource: ...
def open_model(
    location: Location,
    *,
    only: Literal["native", "hf"] | None = None,
    config: Location | None = None,
    revision: str | None = None,
    allow_remote: bool = False,
) -> NativeSource | HfSource:
    """Open a native checkpoint or a Hugging Face model. No weights are read or downloaded.

    Args:
        location: A path, a URL or a Hub id.
        only: The format to accept. Without it, the files decide.
        config: For a native checkpoint, a config to use in place of its own.
        revision: For a Hub model, its branch, tag or commit.
        allow_remote: Whether a Hugging Face model at a URL is read from there. transformers
            cannot load such a model. A native checkpoint may always be remote.
    """
    if only == "native" or (only is None and is_native(location, otherwise=True)):
        return NativeSource(open_native(location, config))
    parsed = ParsedLocation(location)
    if parsed.is_url and allow_remote:
        return HfSource(open_folder(location), str(parsed))
    return HfSource(open_without_weights(location, revision), str(parsed))


def is_native(location: Location, *, otherwise: bool) -> bool:
    """Return whether a location holds a native checkpoint rather than a Hugging Face model.

    Args:
        location: A path, a URL or a Hub id.
        otherwise: The answer if it holds neither. Choose the likelier format, so that its reader
            can say what is wrong.
    """
    if is_hub_id(location):
        # A mistyped path, such as run/step1000, looks like a Hub id too.
        looks_like_path = "/" not in str(location) or step_number(str(location)) is not None
        return otherwise and looks_like_path
    folder = open_folder(location)
    if holds_native_weights(folder):
        return True
    if folder.has(ADAPTER):
        return False
    with suppress(Refusal):
        config = read_object(folder, CONFIG)
        if "model_type" in config:
            return False
        if "model" in config or "d_model" in config:
            return True
    return otherwise or folder.name.endswith(".pt")
