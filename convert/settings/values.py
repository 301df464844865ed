"""The types of value that config fields hold, with their limits."""

from collections.abc import Callable
from typing import Any, NamedTuple


class ValueType(NamedTuple):
    """The values that a config field may have."""

    wanted: str
    """Describes them in a message, for example "true or false"."""
    accepts: Callable[[Any], bool]


def whole(most: int, least: int = 1) -> ValueType:
    """Return the type of integers from `least` to `most`."""
    return ValueType(
        f"a whole number from {least} to {most:,}",
        lambda value: type(value) is int and least <= value <= most,
    )


def number(wanted: str, accepts: Callable[[float], bool]) -> ValueType:
    """Return the type of integers and floats for which `accepts` is true."""
    return ValueType(wanted, lambda value: type(value) in (int, float) and accepts(value))


def list_of(kind: ValueType) -> ValueType:
    """Return the type of lists with at least one item, all of type `kind`."""
    return ValueType(
        f"a list, each item {kind.wanted}",
        lambda value: isinstance(value, list) and bool(value) and all(map(kind.accepts, value)),
    )


def any_number_of(kind: ValueType) -> ValueType:
    """Return the type of lists of `kind` that may be empty."""
    return ValueType(
        list_of(kind).wanted, lambda value: value == [] or list_of(kind).accepts(value)
    )


def optional(kind: ValueType) -> ValueType:
    """Return a type that also accepts `None`."""
    return ValueType(f"{kind.wanted} or null", lambda value: value is None or kind.accepts(value))


def one_of(*names: str) -> ValueType:
    """Return the type of strings that are among `names`."""
    return ValueType(f"one of {', '.join(names)}", lambda value: value in names)


SIZE = whole(1 << 24)
LENGTH = whole(1 << 40)
HEADS = whole(1024)
HEAD_DIM = whole(4096)
EXPERTS = whole(1024)
TOKEN_ID = whole(1 << 24, least=0)
INDEX = whole(1 << 24, least=0)
FLAG = ValueType("true or false", lambda value: type(value) is bool)
TEXT = ValueType("text", lambda value: isinstance(value, str))
UNSET = ValueType("none", lambda value: not value)
OBJECT = ValueType("an object", lambda value: isinstance(value, dict))
POSITIVE = number("a positive number", lambda value: 1e-30 < value < 1e30)
THETA = number("a number above 1", lambda value: 1 < value < 1e30)
EPSILON = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
FRACTION = number("a number above 0, up to 1", lambda value: 1e-30 < value <= 1)
PROPORTION = number("a number from 0 to below 1", lambda value: 0 <= value < 1)
LOSS_WEIGHT = number("a number, 0 or more", lambda value: 0 <= value < 1e30)
WINDOW = ValueType("a window size or -1", lambda value: value == -1 or LENGTH.accepts(value))

HF_ACTIVATIONS = {"silu": ("silu", "swish"), "gelu_tanh": ("gelu_pytorch_tanh", "gelu_new")}
"""The names in transformers of each OLMo-core activation. Exports use the first name."""
ACTIVATION = one_of(*HF_ACTIVATIONS)
