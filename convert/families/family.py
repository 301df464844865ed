"""What a Hugging Face model family declares, and what follows from that for any family.

To add a family, add a file to this folder with a subclass of `Family` and decorate it with
`@register`. `olmo2.py` is the shortest example.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.convert.architecture import Architecture, Mismatch, architecture_mismatches
from olmo_hybrid.convert.custom_code import ModelCode
from olmo_hybrid.convert.families.hf_config import Config
from olmo_hybrid.convert.families.modules import WeightTable
from olmo_hybrid.convert.families.router_losses import OLMOE_RECIPE
from olmo_hybrid.convert.parts.experts import RouterLosses
from olmo_hybrid.convert.weights.layout import Layout
from olmo_hybrid.convert.weights.mapping import TensorSlice, WeightMapping
from olmo_hybrid.convert.weights.rules import WeightRule
from olmo_hybrid.convert.weights.transforms import Chain

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
NORM_WEIGHT = "weight"
"""The `role` in the mappings of the norms that are outside the parts."""


@dataclass(frozen=True)
class Loading:
    """Where a family's stored files and loaded modules are not as usual.

    Attributes:
        wrapper_type: The type of a multimodal model that has this one as its `text_config`.
        renamed: Patterns in other tensor names that transformers loads, with their replacements.
        misnamed: The same for names that OLMo-core 3.0.0 wrote and transformers does not load.
        unused_tensors: Prefixes of stored tensors that are not part of the language model.
        eps_attributes: For each epsilon that its norm does not call `variance_epsilon`, the name.
        exact_buffers: Buffers that loading rounds, each with an attribute that has the exact value.
    """

    wrapper_type: str | None = None
    renamed: dict[str, str] = field(default_factory=dict)
    misnamed: dict[str, str] = field(default_factory=dict)
    unused_tensors: tuple[str, ...] = ()
    eps_attributes: dict[str, str] = field(default_factory=dict)
    exact_buffers: dict[str, str] = field(default_factory=dict)


class Family(ABC):
    """A Hugging Face model class. It needs the first four attributes, `write` and `read`."""

    model_type: ClassVar[str]
    class_name: ClassVar[str]
    defaults: ClassVar[Config]
    """The values that transformers assumes for absent keys."""
    weights: ClassVar[WeightTable]

    loading: ClassVar[Loading] = Loading()
    bundle: ClassVar[ModelCode | None] = None
    """The code that its exports contain, if transformers has no class for it."""
    free_keys: ClassVar[tuple[str, ...]] = ()
    """Keys for which several values describe the same model, so they are not compared as text."""
    loss_recipe: ClassVar[RouterLosses] = OLMOE_RECIPE
    """For a model with experts, the loss weights with which OLMo-core trains it."""

    @abstractmethod
    def write(self, arch: Architecture) -> Config:
        """Return the nearest config. Write every key, because runtimes disagree on defaults."""

    @abstractmethod
    def read(self, stored: Config) -> Architecture:
        """Return the model that transformers builds from a config."""

    def variant_for(self, auto_map: object) -> "Family":
        """Return the family of a stored model, if other code than ours has this model type too."""
        return self

    def unmet_requirements(self, arch: Architecture) -> list[str]:
        """Return reasons against this family that writing and reading a config would not show."""
        return []

    def resolve_config(self, stored: Config, rope_theta: str | None) -> tuple[Config, list[str]]:
        """Rewrite a published config that transformers does not read as its author meant.

        Args:
            stored: The config.
            rope_theta: The `--rope-theta` option, for a config that leaves RoPE open.

        Returns:
            The config to read, and a note for each change.
        """
        if rope_theta is not None:
            raise Refusal(
                "conflicting_options",
                "This model's config says what RoPE it has.",
                "Leave out --rope-theta.",
            )
        return stored, []


def missing_parts(family: Family, arch: Architecture) -> list[Mismatch]:
    """Return the kinds of part that only the model has, or that only the family requires."""
    table = family.weights
    mismatches = []
    for index, layer in enumerate(arch.layers):
        for sublayer in layer.sublayers:
            part = sublayer.part
            if part.kind not in table.modules:
                text = f"type is {part.kind}, which {family.model_type} does not have"
                mismatches.append(Mismatch(part.message_prefix + text, index))
    present = {part.kind for part in arch.every_part}
    for kind in sorted(table.modules):
        if kind not in present and kind not in table.optional_kinds:
            text = f"there is no {kind} layer, and {family.model_type} needs one"
            mismatches.append(Mismatch(text))
    return mismatches


def family_mismatches(family: Family, arch: Architecture) -> list[Mismatch]:
    """Return everything about the model that the family's config would lose or change."""
    mismatches = missing_parts(family, arch)
    if mismatches:
        return mismatches
    try:
        read_back = family.read(family.write(arch))
    except Refusal as refusal:
        return [Mismatch(refusal.cause)]
    mismatches += architecture_mismatches(arch, read_back, family.model_type)
    mismatches += [Mismatch(text) for text in family.unmet_requirements(arch)]
    return mismatches


def weight_mappings(family: Family, arch: Architecture, hf_vocab_size: int) -> list[WeightMapping]:
    """Return the mappings from OLMo-core's weights to the family's, in forward order.

    Args:
        family: The Hugging Face family. Parts that it does not have get no mappings.
        arch: The model.
        hf_vocab_size: The number of rows in the Hugging Face embedding matrix.
    """
    table = family.weights
    mappings = [_vocabulary_mapping("embeddings.weight", EMBEDDINGS, arch, hf_vocab_size)]

    def add_norm(native_path: str, hf_path: str, layer_index: int | None) -> None:
        layout = Layout(f"{native_path}.", arch.hidden_size)
        layout.add(NORM_WEIGHT, arch.hidden_size)
        rule = WeightRule(NORM_WEIGHT, "weight", table.norm_shift)
        mappings.extend(rule.mappings(layout.pieces, f"{hf_path}.", layer_index))

    if table.embed_norm and arch.embed_norm_eps is not None:
        add_norm("embedding_norm", table.embed_norm, None)
    for index, layer in enumerate(arch.layers):
        native_prefix = f"blocks.{index}."
        hf_prefix = f"model.layers.{index}."
        for sublayer in layer.sublayers:
            module = table.modules.get(sublayer.part.kind)
            if module is None:
                continue
            layout = Layout(native_prefix + sublayer.part.weight_prefix, arch.hidden_size)
            sublayer.part.add_weights(layout)
            for rule in module.rules:
                mappings += rule.mappings(layout.pieces, f"{hf_prefix}{module.path}.", index)
        native_norms = [name for sublayer in layer.sublayers for name in sublayer.norm_names]
        # The two lists differ in length only for a model that the family cannot express.
        for native_name, hf_name in zip(native_norms, table.norm_names(layer), strict=False):
            add_norm(native_prefix + native_name, hf_prefix + hf_name, index)
    add_norm("lm_head.norm", "model.norm", None)
    hf_head = EMBEDDINGS if arch.tie_word_embeddings else HEAD
    mappings.append(_vocabulary_mapping("lm_head.w_out.weight", hf_head, arch, hf_vocab_size))
    return mappings


def _vocabulary_mapping(
    native_name: str, hf_name: str, arch: Architecture, hf_vocab_size: int
) -> WeightMapping:
    """Map the rows that both vocabularies have. The other rows are padding."""
    rows = min(arch.vocab_size, hf_vocab_size)
    source = TensorSlice(native_name, (arch.vocab_size, arch.hidden_size), 0, rows)
    target = TensorSlice(hf_name, (hf_vocab_size, arch.hidden_size), 0, rows)
    return WeightMapping(source, target, Chain(), None)
