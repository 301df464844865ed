"""A Hugging Face model family: declarations, and two methods, `write` and `read_layers`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.native.schema import MAX_LAYERS
from olmo_hybrid.convert.architecture.spec import (
    FIELD_PREFIXES,
    Architecture,
    LayerSpec,
    Mismatch,
    architecture_mismatches,
)
from olmo_hybrid.convert.custom_code import Bundle
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.families.keys import Config
from olmo_hybrid.convert.families.modules import ModuleSpec
from olmo_hybrid.convert.families.router_losses import OLMOE_RECIPE, write_router_losses
from olmo_hybrid.convert.parts import Attention, Experts
from olmo_hybrid.convert.parts.experts import RouterLosses
from olmo_hybrid.convert.settings import values as v
from olmo_hybrid.convert.weights.layout import Layout
from olmo_hybrid.convert.weights.mapping import TensorSlice, WeightMapping
from olmo_hybrid.convert.weights.rules import WeightRule
from olmo_hybrid.convert.weights.transforms import Chain

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
NORM_GAIN = "weight"
"""The role of the links of norms that stand outside the parts."""

_COMMON_DEFAULTS = {"hidden_act": "silu", "tie_word_embeddings": False, "attention_bias": False}


class Family(ABC):
    model_type: ClassVar[str]
    class_name: ClassVar[str]
    defaults: ClassVar[Config]
    """What transformers assumes for absent keys."""
    free_keys: ClassVar[tuple[str, ...]] = ()
    """Written keys that have several right values, so that only reading can judge them."""
    modules: ClassVar[dict[str, ModuleSpec]]
    """For each kind of part that it can hold."""
    optional: ClassVar[tuple[str, ...]] = ()
    """The kinds that a model need not have."""
    norms: ClassVar[dict[str, tuple[str, ...]]]
    """For each norm order, a layer's norms in the order of the forward pass."""
    embed_norm: ClassVar[str | None] = None
    """The path of the norm on the embeddings, where it can have one."""
    norm_shift: ClassVar[float] = 0.0
    """Added to the gains of the layers' norms and the final one."""
    eps_attributes: ClassVar[dict[str, str]] = {}
    """For each setting whose norms do not call it `variance_epsilon`, what they call it."""
    exact_buffers: ClassVar[dict[str, str]] = {}
    """Buffers that loading rounds to the weights' dtype, each with an attribute that is exact."""
    bundle: ClassVar[Bundle | None] = None
    """The modeling file that its exports carry, where transformers has no class."""
    wrapper_type: ClassVar[str | None] = None
    """The type of a multimodal model that holds this one as its `text_config`."""
    renamed: ClassVar[dict[str, str]] = {}
    """Patterns in other stored names that transformers loads, each with what it stands for."""
    misnamed: ClassVar[dict[str, str]] = {}
    """The same for names that OLMo-core 3.0.0's converter wrote and transformers does not load."""
    unused_tensors: ClassVar[tuple[str, ...]] = ()
    """Prefixes of stored tensors that are no part of the language model."""
    loss_recipe: ClassVar[RouterLosses] = OLMOE_RECIPE
    """For a model with experts, the loss weights that OLMo-core trains it with."""

    @abstractmethod
    def write(self, arch: Architecture) -> Config:
        """The config. Every key is explicit, because runtimes disagree on the defaults."""
        attention = arch.parts(Attention)[0]
        config = {
            "model_type": self.model_type,
            "architectures": [self.class_name],
            "vocab_size": arch.vocab_size,
            "hidden_size": arch.hidden_size,
            "num_hidden_layers": len(arch.layers),
            "num_attention_heads": attention.heads,
            "num_key_value_heads": attention.kv_heads,
            "head_dim": attention.head_dim,
            "rms_norm_eps": float(arch.layers[0].eps),
            "tie_word_embeddings": arch.tie_word_embeddings,
            "attention_bias": attention.bias,
            "attention_dropout": 0.0,
            "use_cache": True,
        }
        if self.bundle:
            config["auto_map"] = self.bundle.auto_map
        if arch.parts(Experts):
            config |= write_router_losses(arch, self.loss_recipe)
        return config

    @abstractmethod
    def read_layers(self, config: HfConfig, count: int) -> list[LayerSpec]:
        """The layers that transformers builds from a config."""

    def is_offered(self, arch: Architecture) -> bool:
        """Whether `convert` may choose it with no option."""
        return True

    def limits(self, arch: Architecture) -> Iterator[str]:
        """Reasons against this family that writing and reading its config would not show."""
        return iter(())

    def as_meant(self, stored: Config, rope_theta: str | None) -> tuple[Config, list[str]]:
        """A config in which transformers reads what its author meant, and notes on any change.

        `rope_theta` is the option that settles what a config leaves open.
        """
        if rope_theta is not None:
            raise Refusal(
                "conflicting_options",
                "This model's config says what RoPE it has.",
                "Leave out --rope-theta.",
            )
        return stored, []

    def view(self, stored: Config) -> HfConfig:
        return HfConfig(stored, _COMMON_DEFAULTS | self.defaults)

    def read(self, stored: Config) -> Architecture:
        config = self.view(stored)
        config.get("is_causal", v.ValueType("true", lambda value: value is True), True)
        config.get("per_layer_config", v.UNSET, None)
        layers = self.read_layers(config, config.get("num_hidden_layers", v.whole(MAX_LAYERS)))
        return Architecture(
            config.get("hidden_size", v.SIZE),
            config.get("vocab_size", v.SIZE),
            tuple(layers),
            config.get("rms_norm_eps", v.EPSILON),
            config.get("tie_word_embeddings", v.FLAG, False),
        )

    def misfits(self, arch: Architecture) -> list[Mismatch]:
        """Kinds of part that the model has and the family has not, and the other way round."""
        lacking = self.modules.keys() - {part.kind for part in arch.every_part} - {*self.optional}
        return [
            Mismatch(f"{prefix}type is {part.kind}, which {self.model_type} does not have", index)
            for index, layer in enumerate(arch.layers)
            for prefix, (part, _) in zip(FIELD_PREFIXES, layer.sublayers, strict=True)
            if part.kind not in self.modules
        ] + [
            Mismatch(f"there is no {kind} layer, and {self.model_type} needs one")
            for kind in sorted(lacking)
        ]

    def mismatches(self, arch: Architecture) -> list[Mismatch]:
        """What this family's config would lose or change."""
        if misfits := self.misfits(arch):
            return misfits
        try:
            echoed = self.read(self.write(arch))
        except Refusal as refusal:
            return [Mismatch(str(refusal))]
        return [
            *architecture_mismatches(arch, echoed, self.model_type),
            *map(Mismatch, self.limits(arch)),
        ]

    def mappings(self, arch: Architecture, hf_vocab: int) -> list[WeightMapping]:
        """Native to Hugging Face, in the order of the forward pass.

        A part that the family cannot hold gets none.
        """

        def table(native: str, hf: str) -> WeightMapping:
            rows = min(arch.vocab_size, hf_vocab)
            source = TensorSlice(native, (arch.vocab_size, arch.hidden_size), 0, rows)
            return WeightMapping(
                source, TensorSlice(hf, (hf_vocab, arch.hidden_size), 0, rows), Chain(), None
            )

        def norm(native: str, hf: str, index: int | None) -> Iterator[WeightMapping]:
            layout = Layout(f"{native}.", arch.hidden_size)
            layout.add(NORM_GAIN, arch.hidden_size)
            return WeightRule(NORM_GAIN, "weight", self.norm_shift).mappings(
                layout.pieces, f"{hf}.", index
            )

        mappings = [table("embeddings.weight", EMBEDDINGS)]
        if self.embed_norm and arch.embed_eps is not None:
            mappings += norm("embedding_norm", self.embed_norm, None)
        for index, layer in enumerate(arch.layers):
            native, hf = f"blocks.{index}.", f"model.layers.{index}."
            for part, _ in layer.sublayers:
                if module := self.modules.get(part.kind):
                    part.lay_out(layout := Layout(native + part.module, arch.hidden_size))
                    for rule in module.rules:
                        mappings += rule.mappings(layout.pieces, f"{hf}{module.path}.", index)
            for own, name in zip(layer.norms, self.norm_names(layer), strict=False):
                mappings += norm(native + own.module, hf + name, index)
        mappings += norm("lm_head.norm", "model.norm", None)
        return [
            *mappings,
            table("lm_head.w_out.weight", EMBEDDINGS if arch.tie_word_embeddings else HEAD),
        ]

    def norm_names(self, layer: LayerSpec) -> tuple[str, ...]:
        return self.norms.get(layer.order) or next(iter(self.norms.values()))
