"""What a model computes, in terms that neither library owns.

Both config formats are read into these records. A format can express a model just when
writing it and reading it back changes none of its settings.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

from olmo_hybrid.checkpoint.errors import format_layers
from olmo_hybrid.convert.parts import Mixer, Part

T = TypeVar("T")

ORDERS = {"pre": ("before",), "post": ("after",), "peri": ("before", "after")}
"""Where the norms of each sublayer stand."""
FIELD_PREFIXES = ("sequence_mixer.", "feed_forward.")
"""How messages name the settings of each sublayer."""
_ORDER_WORDS = {
    "pre": "default (pre-norm)",
    "post": "reordered_norm (post-norm)",
    "peri": "peri_norm (a norm before and after)",
}


class Norm(NamedTuple):
    place: str
    module: str
    """Its name in OLMo-core's block."""


class Sublayer(NamedTuple):
    part: Part
    norms: tuple[Norm, ...]


@dataclass(frozen=True)
class LayerSpec:
    sublayers: tuple[Sublayer, ...]
    eps: float

    @classmethod
    def of(
        cls, mixer: Part, mlp: Part, order: str, eps: float, norms: Iterable[str] = ()
    ) -> "LayerSpec":
        """`norms` names them in the order of the forward pass, where OLMo-core's names matter."""
        names = iter(norms)
        sublayers = (
            Sublayer(
                part,
                tuple(Norm(place, next(names, f"{part.module}{place}")) for place in ORDERS[order]),
            )
            for part in (mixer, mlp)
        )
        return cls(tuple(sublayers), eps)

    @property
    def mixer(self) -> Mixer:
        return cast(Mixer, self.sublayers[0].part)

    @property
    def mlp(self) -> Part:
        return self.sublayers[-1].part

    @property
    def norms(self) -> list[Norm]:
        return [norm for sublayer in self.sublayers for norm in sublayer.norms]

    @property
    def order(self) -> str:
        places = tuple(norm.place for norm in self.sublayers[0].norms)
        return next(order for order in ORDERS if ORDERS[order] == places)

    def describe(self) -> str:
        return f"{self.order}-norm " + "; ".join(part.describe() for part, _ in self.sublayers)


@dataclass(frozen=True)
class Architecture:
    hidden_size: int
    vocab_size: int
    layers: tuple[LayerSpec, ...]
    final_eps: float
    tie_word_embeddings: bool
    embed_scale: float = 1.0
    embed_eps: float | None = None
    """Of the norm that follows the scaling, if there is one."""

    @property
    def every_part(self) -> list[Part]:
        return [part for layer in self.layers for part, _ in layer.sublayers]

    def parts(self, kind: type[T]) -> list[T]:
        """Every mixer or MLP of one class, in layer order."""
        return [part for part in self.every_part if isinstance(part, kind)]

    def describe_layers(self) -> dict[str, str]:
        """Groups of like layers, such as 'layers 0-2', each with its description."""
        groups = defaultdict(list)
        for index, layer in enumerate(self.layers):
            groups[layer.describe()].append(index)
        return {format_layers(indices): text for text, indices in groups.items()}


class Mismatch(NamedTuple):
    """A setting that cannot be carried over, and the layer that has it."""

    text: str
    layer: int | None = None


def architecture_mismatches(
    wanted: Architecture, got: Architecture, other: str
) -> Iterator[Mismatch]:
    """Where `got`, the model that `other` would compute, departs from `wanted`."""

    def compare(prefix: str, ours: dict, theirs: dict, layer: int | None) -> Iterator[Mismatch]:
        same_type = ours.get("type") == theirs.get("type")
        for name in ours if same_type else ["type"]:
            if name in theirs and ours[name] != theirs[name]:
                yield Mismatch(
                    f"{prefix}{name} is {ours[name]}, but {other} has {theirs[name]}", layer
                )

    def model(arch: Architecture) -> dict[str, Any]:
        return {
            "d_model": arch.hidden_size,
            "n_layers": len(arch.layers),
            "lm_head.layer_norm.eps": arch.final_eps,
            # It multiplies float32 values, so finer differences are none.
            "model.embed_scale": f"{arch.embed_scale:.7g}",
            "model.embedding_norm.eps": "off" if arch.embed_eps is None else arch.embed_eps,
        }

    def block(layer: LayerSpec) -> dict[str, Any]:
        return {"name": _ORDER_WORDS[layer.order], "layer_norm.eps": layer.eps}

    yield from compare("", model(wanted), model(got), None)
    for index, layers in enumerate(zip(wanted.layers, got.layers, strict=False)):
        yield from compare("block.", block(layers[0]), block(layers[1]), index)
        for prefix, *sublayers in zip(
            FIELD_PREFIXES,
            *(layer.sublayers for layer in layers),
            strict=True,
        ):
            ours, theirs = ({"type": part.kind} | part.settings() for part, _ in sublayers)
            yield from compare(prefix, ours, theirs, index)


def summarize_mismatches(mismatches: Iterable[Mismatch]) -> list[str]:
    """One line for each distinct objection, with all the layers that it concerns."""
    layers: dict[str, list[int]] = defaultdict(list)
    for text, layer in mismatches:
        layers[text] += [] if layer is None else [layer]
    return [f"{format_layers(found)}: {text}" if found else text for text, found in layers.items()]
