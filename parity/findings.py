"""What a check can find."""

from dataclasses import dataclass

UNKNOWN = "unknown"
CONVERT_AGAIN = "Convert the source again."


@dataclass(frozen=True)
class Finding:
    """The export is wrong."""

    check: str
    layer: int | None
    name: str
    message: str


@dataclass(frozen=True)
class Diagnosis:
    layer: int | None
    cause: str
    detail: str
    fix: str
    restores_agreement: bool = False
    """Whether undoing the cause was seen to make a failing layer agree."""


@dataclass(frozen=True)
class Unchecked:
    """The export may be right, but nothing shows it, so `push` will not call it verified."""

    message: str


@dataclass(frozen=True)
class Note:
    message: str


Outcome = Finding | Diagnosis | Unchecked | Note
