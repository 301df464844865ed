"""A description of what a model computes that belongs to neither OLMo-core nor transformers.

Both config formats are read into an `Architecture`. A format can express a model exactly when
writing the model in that format and reading it back changes none of its settings.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from olmo_hybrid.checkpoint.errors import format_layers
from olmo_hybrid.convert.parts import Part
from olmo_hybrid.convert.settings.fields import Mismatch

PartT = TypeVar("PartT", bound=Part)

# A sublayer has a norm before its part ("pre"), after it ("post"), or both ("peri").
_NORM_POSITIONS = {"pre": ("before",), "post": ("after",), "peri": ("before", "after")}
_NORM_ORDER_NAMES = {
    "pre": "default (pre-norm)",
    "post": "reordered_norm (post-norm)",
    "peri": "peri_norm (a norm before and after)",
}


@dataclass(frozen=True)
class Sublayer:
    """A part with its norms. Its output is added to the residual stream."""

    part: Part
    norm_order: str
    """One of "pre", "post" and "peri"."""
    native_norms: tuple[str, ...] = ()
    """The names of its norms in OLMo-core's block, if it was read from an OLMo-core config."""
    parallel: bool = False
    """Whether it runs beside the previous sublayer, on the same input, and not after it."""

    @property
    def norm_names(self) -> tuple[str, ...]:
        """Return a unique name for each norm, in the order of the forward pass."""
        if self.native_norms:
            return self.native_norms
        positions = _NORM_POSITIONS[self.norm_order]
        return tuple(self.part.weight_prefix + position for position in positions)


@dataclass(frozen=True)
class LayerSpec:
    """One layer: any number of sublayers, in the order of the forward pass."""

    sublayers: tuple[Sublayer, ...]
    norm_eps: float

    def parts(self, part_class: type[PartT]) -> list[PartT]:
        """Return the layer's parts of one class."""
        parts = [sublayer.part for sublayer in self.sublayers]
        return [part for part in parts if isinstance(part, part_class)]

    @property
    def layer_type(self) -> str:
        """Return the layer's entry in the `layer_types` of a Hugging Face config."""
        return self.sublayers[0].part.layer_type

    @property
    def block_name(self) -> str:
        """Return a name for the layer's block in an OLMo-core config."""
        return self.sublayers[0].part.block_name

    @property
    def norm_orders(self) -> list[str]:
        """Return the distinct norm orders of the sublayers. Most layers have only one."""
        return list(dict.fromkeys(sublayer.norm_order for sublayer in self.sublayers))

    def describe(self) -> str:
        """Return a short description for `inspect` and the model card."""
        descriptions = []
        previous_order = None
        for sublayer in self.sublayers:
            text = sublayer.part.describe()
            if sublayer.norm_order != previous_order:
                text = f"{sublayer.norm_order}-norm {text}"
            if sublayer.parallel:
                text = f"in parallel, {text}"
            descriptions.append(text)
            previous_order = sublayer.norm_order
        return "; ".join(descriptions)


@dataclass(frozen=True)
class Architecture:
    """A whole language model."""

    hidden_size: int
    vocab_size: int
    layers: tuple[LayerSpec, ...]
    final_norm_eps: float
    tie_word_embeddings: bool
    embed_scale: float = 1.0
    embed_norm_eps: float | None = None
    """The epsilon of the norm after the scaled embeddings, or `None` if there is no such norm."""

    @property
    def every_part(self) -> list[Part]:
        return [sublayer.part for layer in self.layers for sublayer in layer.sublayers]

    def parts(self, part_class: type[PartT]) -> list[PartT]:
        """Return all parts of one class, in layer order."""
        return [part for part in self.every_part if isinstance(part, part_class)]

    def describe_layers(self) -> dict[str, str]:
        """Return a description for each group of equal layers, under a key such as 'layers 0-2'."""
        groups = defaultdict(list)
        for index, layer in enumerate(self.layers):
            groups[layer.describe()].append(index)
        return {format_layers(indices): text for text, indices in groups.items()}


def architecture_mismatches(
    expected: Architecture, actual: Architecture, actual_name: str
) -> Iterator[Mismatch]:
    """Yield every setting in which two architectures differ.

    Args:
        expected: The model that is wanted.
        actual: The model that is compared with it.
        actual_name: What the messages call `actual`.
    """
    for text in _differences("", _model_settings(expected), _model_settings(actual), actual_name):
        yield Mismatch(text)
    for index, layers in enumerate(zip(expected.layers, actual.layers, strict=False)):
        for text in _layer_differences(*layers, actual_name):
            yield Mismatch(text, index)


def summarize_mismatches(mismatches: Iterable[Mismatch]) -> list[str]:
    """Return one line for each distinct mismatch, which names all the layers that have it."""
    layers_by_text: dict[str, list[int]] = {}
    for text, layer in mismatches:
        layers = layers_by_text.setdefault(text, [])
        if layer is not None:
            layers.append(layer)
    return [
        f"{format_layers(layers)}: {text}" if layers else text
        for text, layers in layers_by_text.items()
    ]


def _layer_differences(expected: LayerSpec, actual: LayerSpec, actual_name: str) -> Iterator[str]:
    yield from _differences(
        "block.", _block_settings(expected), _block_settings(actual), actual_name
    )
    if _structure(expected) != _structure(actual):
        return
    for expected_sublayer, actual_sublayer in zip(
        expected.sublayers, actual.sublayers, strict=True
    ):
        part = expected_sublayer.part
        other = actual_sublayer.part
        if part.kind != other.kind:
            yield f"{part.message_prefix}type is {part.kind}, but {actual_name} has {other.kind}"
        else:
            yield from _differences(
                part.message_prefix,
                part.compared_settings(),
                other.compared_settings(),
                actual_name,
            )


def _differences(
    prefix: str, expected: dict[str, Any], actual: dict[str, Any], actual_name: str
) -> Iterator[str]:
    for name, value in expected.items():
        if name in actual and value != actual[name]:
            yield f"{prefix}{name} is {value}, but {actual_name} has {actual[name]}"


def _model_settings(arch: Architecture) -> dict[str, Any]:
    return {
        "d_model": arch.hidden_size,
        "n_layers": len(arch.layers),
        "lm_head.layer_norm.eps": arch.final_norm_eps,
        # The scale multiplies float32 values, so further digits have no effect.
        "model.embed_scale": f"{arch.embed_scale:.7g}",
        "model.embedding_norm.eps": "off" if arch.embed_norm_eps is None else arch.embed_norm_eps,
    }


def _block_settings(layer: LayerSpec) -> dict[str, Any]:
    orders = layer.norm_orders
    if len(orders) > 1:
        orders = [sublayer.norm_order for sublayer in layer.sublayers]
    return {
        "sublayers": _structure(layer),
        "name": ", then ".join(_NORM_ORDER_NAMES[order] for order in orders),
        "layer_norm.eps": layer.norm_eps,
    }


def _structure(layer: LayerSpec) -> str:
    """Return how the sublayers are connected, such as 'mixer, then mlp beside mlp'."""
    text = layer.sublayers[0].part.role
    for sublayer in layer.sublayers[1:]:
        text += " beside " if sublayer.parallel else ", then "
        text += sublayer.part.role
    return text
