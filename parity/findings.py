"""TEMPORARY: import from results.py."""

from dataclasses import dataclass
from typing import Any

from olmo_hybrid.parity.results import CONVERT_AGAIN as CONVERT_AGAIN
from olmo_hybrid.parity.results import OTHER_WEIGHTS as OTHER_WEIGHTS
from olmo_hybrid.parity.results import UNKNOWN as UNKNOWN
from olmo_hybrid.parity.results import Diagnosis as Diagnosis
from olmo_hybrid.parity.results import Finding as Finding
from olmo_hybrid.parity.results import Measure as Measure
from olmo_hybrid.parity.results import OutputComparison as OutputComparison


@dataclass(frozen=True)
class Unchecked:
    message: str


@dataclass(frozen=True)
class Note:
    message: str


@dataclass(frozen=True)
class Ran:
    check: str


@dataclass(frozen=True)
class Measured:
    field: str
    value: Any


Outcome = Finding | Diagnosis | Unchecked | Note | Ran | Measured
