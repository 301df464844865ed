"""Decide whether a native model converts, and to what."""

from dataclasses import dataclass
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal

from .architecture import Architecture, summarise
from .families import CUSTOM, OlmoHybrid, family_for
from .family import Family
from .native_reader import read_native


@dataclass(frozen=True)
class Support:
    architecture: Architecture
    stock: Family
    reasons: list[str]
    """What the stock family cannot express."""
    custom_code_helps: bool

    def family(self, *, custom_code: bool) -> Family:
        """The stock family wherever it serves, since every runtime can load that."""
        if not self.reasons:
            return self.stock
        if custom_code and self.custom_code_helps:
            return CUSTOM
        advice = (
            "Pass --custom-code to bundle a small modeling file that can."
            if self.custom_code_helps
            else (
                "--custom-code does not cover all of this either. "
                "See docs/support.md for what converts."
            )
        )
        lines = [
            f"Stock {self.stock.model_type} cannot express this model, so an export would be wrong:"
        ]
        raise Refusal("\n".join([*lines, *(f"  {reason}" for reason in self.reasons), advice]))


def assess(model: dict[str, Any]) -> Support:
    arch, unplaceable = read_native(model)
    stock = family_for(arch)
    reasons = summarise([*unplaceable, *stock.objections(arch)])
    helps = isinstance(stock, OlmoHybrid) and not unplaceable and not CUSTOM.objections(arch)
    return Support(arch, stock, reasons, helps)
