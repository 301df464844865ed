"""What the Hugging Face model families have in common. Each overrides only what is its own."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.model_config import MAX_LAYERS

from . import values as v
from .architecture import (
    Architecture,
    Attention,
    DeltaNet,
    Experts,
    Layer,
    Mlp,
    Objection,
    differences,
)
from .hf_config import ACTIVATIONS, HfConfig
from .links import Change, Link, Span
from .native_layout import layer_parts
from .rope import Rope
from .rules import ATTENTION, MLP, POST_NORMS, PRE_NORMS, Rules

Config = dict[str, Any]

EMBEDDINGS = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"

_COMMON_DEFAULTS = {"hidden_act": "silu", "tie_word_embeddings": False, "attention_bias": False}


class Family(ABC):
    model_type: ClassVar[str]
    class_name: ClassVar[str]
    defaults: ClassVar[Config]
    """What transformers assumes for absent keys. Sizes have none here: they must be given."""
    post_norm: ClassVar[bool] = False
    qk_norm: ClassVar[str] = "over all heads"
    final_norm_shift: ClassVar[float] = 0.0
    auto_map: ClassVar[Config] = {}
    wrapper_type: ClassVar[str | None] = None
    """The type of a multimodal model that holds this one as its `text_config`."""
    unused_tensors: ClassVar[tuple[str, ...]] = ()
    """Prefixes of stored tensors that transformers leaves out of the language model."""

    @abstractmethod
    def claims(self, arch: Architecture) -> bool:
        """Whether this is the family to try, given that none before it in the list was."""

    def rules(self, layer: Layer) -> Rules:
        return (*ATTENTION, *MLP, *(POST_NORMS if self.post_norm else PRE_NORMS))

    def links(self, arch: Architecture, hf_vocab: int) -> list[Link]:
        """Native to Hugging Face, in the order of the forward pass."""

        def table(native: str, hf: str) -> Link:
            rows = min(arch.vocab, hf_vocab)
            spans = (
                Span(native, (arch.vocab, arch.width), 0, rows),
                Span(hf, (hf_vocab, arch.width), 0, rows),
            )
            return Link(*spans, Change(), None)

        links = [table("embeddings.weight", EMBEDDINGS)]
        for index, layer in enumerate(arch.layers):
            parts = layer_parts(layer, index, arch.width)
            links += [
                link for rule in self.rules(layer) for link in rule.links(parts, layer, index)
            ]
        norms = Span.whole("lm_head.norm.weight", arch.width), Span.whole(FINAL_NORM, arch.width)
        links.append(Link(*norms, Change(shift=self.final_norm_shift), None))
        return [*links, table("lm_head.w_out.weight", EMBEDDINGS if arch.tied else HEAD)]

    def objections(self, arch: Architecture) -> list[Objection]:
        """What this family's config would lose or change."""
        if not arch.parts(Attention):
            return [Objection(f"there is no attention layer, and {self.model_type} needs one")]
        try:
            echoed = self.read(self.write(arch))
        except Refusal as refusal:
            return [Objection(str(refusal))]
        return list(differences(arch, echoed, self.model_type))

    def notes(self, arch: Architecture) -> list[str]:
        """Settings that are right for transformers but that another runtime would ignore."""
        if any(
            part.rope and part.rope.parameters["rope_type"] == "longrope"
            for part in arch.parts(Attention)
        ):
            return [
                "attention_rescale_factor is written as a static longrope with an "
                "attention_factor. "
                "transformers computes it exactly; do not assume that vLLM or mlx-lm will."
            ]
        return []

    def code_files(self) -> dict[str, bytes]:
        return {}

    def write(self, arch: Architecture) -> Config:
        """Every key is explicit, because runtimes disagree on the defaults."""
        attention, mlp = arch.parts(Attention)[0], arch.layers[0].mlp
        return {
            "model_type": self.model_type,
            "architectures": [self.class_name],
            "vocab_size": arch.vocab,
            "hidden_size": arch.width,
            "intermediate_size": mlp.width,
            "num_hidden_layers": len(arch.layers),
            "num_attention_heads": attention.heads,
            "num_key_value_heads": attention.kv_heads,
            "head_dim": attention.head_dim,
            "hidden_act": next(name for name, own in ACTIVATIONS.items() if own == mlp.activation),
            "rms_norm_eps": float(arch.layers[0].eps),
            "tie_word_embeddings": arch.tied,
            "attention_bias": attention.bias,
            "attention_dropout": 0.0,
            "use_cache": True,
            **self.write_rope(arch),
        }

    def write_rope(self, arch: Architecture) -> Config:
        return rope_in_both_spellings(rope_parameters(arch.parts(Attention)))

    def as_meant(self, stored: Config, rope_theta: str | None) -> tuple[Config, list[str]]:
        """A config in which transformers reads what its author meant, and notes on any change.

        `rope_theta` is the option that settles what a config leaves open.
        """
        if rope_theta is not None:
            raise Refusal("This model's config says what RoPE it has. Leave out --rope-theta.")
        return stored, []

    def view(self, stored: Config) -> HfConfig:
        return HfConfig(stored, _COMMON_DEFAULTS | self.defaults)

    def read(self, stored: Config) -> Architecture:
        """The model that transformers builds from a config."""
        config = self.view(stored)
        config.get("is_causal", v.Kind("true", lambda value: value is True), True)
        config.get("per_layer_config", v.Kind("none", lambda value: not value), None)
        layers = self.read_layers(config, config.get("num_hidden_layers", v.whole(MAX_LAYERS)))
        return Architecture(
            config.get("hidden_size", v.SIZE),
            config.get("vocab_size", v.SIZE),
            tuple(layers),
            config.get("rms_norm_eps", v.EPSILON),
            config.get("tie_word_embeddings", v.FLAG, False),
        )

    def read_layers(self, config: HfConfig, count: int) -> list[Layer]:
        return [self.layer(config, self.read_attention(config))] * count

    def windowed_layers(self, config: HfConfig, types: list[str]) -> list[Layer]:
        window = config.get("sliding_window", v.LENGTH) if "sliding_attention" in types else None
        windows = {"sliding_attention": window, "full_attention": None}
        layers = {
            kind: self.layer(config, self.read_attention(config, windows[kind]))
            for kind in set(types)
        }
        return [layers[kind] for kind in types]

    def layer(
        self, config: HfConfig, mixer: Attention | DeltaNet, post_norm: bool | None = None
    ) -> Layer:
        order = self.post_norm if post_norm is None else post_norm
        return Layer(mixer, self.read_mlp(config), order, config.get("rms_norm_eps", v.EPSILON))

    def read_mlp(self, config: HfConfig) -> Mlp | Experts:
        return Mlp(config.get("intermediate_size", v.SIZE), False, config.activation())

    def read_attention(self, config: HfConfig, window: int | None = None) -> Attention:
        heads = config.get("num_attention_heads", v.HEADS)
        head_dim = config.get("head_dim", v.HEAD_DIM, config.get("hidden_size", v.SIZE) // heads)
        return Attention(
            heads,
            config.get("num_key_value_heads", v.HEADS, heads),
            head_dim,
            bias=config.get("attention_bias", v.FLAG),
            qk_norm=self.qk_norm,
            qk_eps=config.get("rms_norm_eps", v.EPSILON),
            gated=False,
            window=window,
            rope=self.read_rope(config, head_dim, sliding=window is not None),
        )

    def read_rope(self, config: HfConfig, head_dim: int, sliding: bool) -> Rope | None:
        return config.rope(config.flat_rope_parameters(), head_dim)


def rope_parameters(layers: list[Attention]) -> Config:
    """Those of the first layer with RoPE. Where none has it, reading back shows the difference."""
    ropes = (attention.rope.parameters for attention in layers if attention.rope)
    return next(ropes, {"rope_type": "default", "rope_theta": 10_000.0})


def rope_in_both_spellings(parameters: Config) -> Config:
    """vLLM and mlx-lm look for the older, top-level keys."""
    config = {"rope_parameters": parameters, "rope_theta": parameters["rope_theta"]}
    if parameters["rope_type"] != "default":
        config["rope_scaling"] = {
            key: value for key, value in parameters.items() if key != "rope_theta"
        }
    return config


def layer_types(arch: Architecture, *, windows: bool) -> list[str]:
    def name(mixer: Attention | DeltaNet) -> str:
        if isinstance(mixer, DeltaNet):
            return "linear_attention"
        return "sliding_attention" if windows and mixer.window else "full_attention"

    return [name(layer.mixer) for layer in arch.layers]


def first_window(arch: Architecture) -> int | None:
    return next((part.window for part in arch.parts(Attention) if part.window), None)


def full_every(period: int, count: int, others: str) -> list[str]:
    return [others if (index + 1) % period else "full_attention" for index in range(count)]


def write_delta_net(mixer: DeltaNet) -> Config:
    return {
        "linear_num_key_heads": mixer.key_heads,
        "linear_num_value_heads": mixer.value_heads,
        "linear_key_head_dim": mixer.key_dim,
        "linear_value_head_dim": mixer.value_dim,
        "linear_conv_kernel_dim": mixer.conv_size,
    }


def read_delta_net(config: HfConfig, *, negative_eigenvalues: bool, eps: float) -> DeltaNet:
    return DeltaNet(
        config.get("linear_num_key_heads", v.HEADS),
        config.get("linear_num_value_heads", v.HEADS),
        config.get("linear_key_head_dim", v.HEAD_DIM),
        config.get("linear_value_head_dim", v.SIZE),
        config.get("linear_conv_kernel_dim", v.HEAD_DIM, 4),
        negative_eigenvalues,
        eps,
        config.activation(),
    )
