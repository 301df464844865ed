"""What a model computes, in terms that neither library owns.

Both config formats are read into these records. A format can express a model just when
writing it and reading it back changes none of its settings.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from olmo_hybrid.checkpoint.errors import layer_list

from .rope import Rope

T = TypeVar("T")


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    bias: bool
    qk_norm: str
    """'off', 'over all heads' or 'per head'."""
    qk_eps: float
    gated: bool
    window: int | None
    rope: Rope | None
    packed: bool = False

    def settings(self) -> dict[str, Any]:
        return {
            "type": "attention",
            "n_heads": self.heads,
            "n_kv_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "bias": self.bias,
            "qk_norm (use_head_qk_norm)": self.qk_norm,
            **({} if self.qk_norm == "off" else {"qk_norm.eps": self.qk_eps}),
            "gate": "elementwise" if self.gated else "off",
            "sliding_window": self.window or "off",
            "rope": self.rope or "off",
        }


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    negative_eigenvalues: bool
    eps: float
    conv_activation: str = "silu"

    def settings(self) -> dict[str, Any]:
        return {
            "type": "gated_delta_net",
            "n_heads": self.key_heads,
            "n_v_heads": self.value_heads,
            "head_dim": self.key_dim,
            "head_dim * expand_v": self.value_dim,
            "conv_size": self.conv_size,
            "allow_neg_eigval": self.negative_eigenvalues,
            "norm_eps": self.eps,
            "convolution activation (hidden_act, shared with the MLP)": self.conv_activation,
        }


@dataclass(frozen=True)
class Mlp:
    width: int
    bias: bool
    activation: str

    def settings(self) -> dict[str, Any]:
        return {
            "type": "dense",
            "hidden_size": self.width,
            "bias": self.bias,
            "activation": self.activation,
        }


@dataclass(frozen=True)
class Experts:
    width: int
    count: int
    top_k: int
    normalize: float | None
    activation: str = "silu"
    has_capacity: bool = False

    def settings(self) -> dict[str, Any]:
        return {
            "type": "feed_forward_moe",
            "hidden_size": self.width,
            "num_experts": self.count,
            "router.top_k": self.top_k,
            "router.normalize_expert_weights": self.normalize or "off",
            "activation": self.activation,
        }


@dataclass(frozen=True)
class Layer:
    mixer: Attention | DeltaNet
    mlp: Mlp | Experts
    post_norm: bool
    eps: float


@dataclass(frozen=True)
class Architecture:
    width: int
    vocab: int
    layers: tuple[Layer, ...]
    final_eps: float
    tied: bool

    def parts(self, kind: type[T]) -> list[T]:
        """Every mixer or MLP of one kind, in layer order."""
        every = (part for layer in self.layers for part in (layer.mixer, layer.mlp))
        return [part for part in every if isinstance(part, kind)]


class Objection(NamedTuple):
    """A setting that cannot be carried over, and the layer that has it."""

    text: str
    layer: int | None = None


def differences(wanted: Architecture, got: Architecture, other: str) -> Iterator[Objection]:
    """Where `got`, the model that `other` would compute, departs from `wanted`."""

    def compare(prefix: str, ours: dict, theirs: dict, layer: int | None) -> Iterator[Objection]:
        same_type = ours.get("type") == theirs.get("type")
        for name in ours if same_type else ["type"]:
            if name in theirs and ours[name] != theirs[name]:
                yield Objection(
                    f"{prefix}{name} is {ours[name]}, but {other} has {theirs[name]}", layer
                )

    def model(arch: Architecture) -> dict[str, Any]:
        return {
            "d_model": arch.width,
            "n_layers": len(arch.layers),
            "lm_head.layer_norm.eps": arch.final_eps,
        }

    def block(layer: Layer) -> dict[str, Any]:
        order = "reordered_norm (post-norm)" if layer.post_norm else "default (pre-norm)"
        return {"name": order, "layer_norm.eps": layer.eps}

    yield from compare("", model(wanted), model(got), None)
    for index, (ours, theirs) in enumerate(zip(wanted.layers, got.layers, strict=False)):
        yield from compare("block.", block(ours), block(theirs), index)
        yield from compare("sequence_mixer.", ours.mixer.settings(), theirs.mixer.settings(), index)
        yield from compare("feed_forward.", ours.mlp.settings(), theirs.mlp.settings(), index)


def summarise(objections: Iterable[Objection]) -> list[str]:
    """One line for each distinct objection, with all the layers that it concerns."""
    layers: dict[str, list[int]] = defaultdict(list)
    for text, layer in objections:
        layers[text] += [] if layer is None else [layer]
    return [f"{layer_list(found)}: {text}" if found else text for text, found in layers.items()]
