"""Decide whether a native model converts, and to what."""

from dataclasses import dataclass
from typing import Any

from olmo_hybrid.checkpoint.errors import SEE_SUPPORTED_MODELS, Refusal
from olmo_hybrid.convert.architecture import Architecture, Mismatch, summarize_mismatches
from olmo_hybrid.convert.architecture.reader import read_native
from olmo_hybrid.convert.families import CUSTOM, FAMILIES, OlmoHybrid
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.runtime_limits import runtime_limits


@dataclass(frozen=True)
class Support:
    architecture: Architecture
    stock: Family
    """The family without objections, or else the nearest."""
    reasons: list[str]
    """What the stock family cannot express."""
    custom_code_helps: bool
    unsupported_settings: list[Mismatch]
    """What no family has a place for."""

    @property
    def nearest(self) -> Family:
        """The one whose names fit the model best, whether or not it can express all of it."""
        return CUSTOM if self.reasons and self.custom_code_helps else self.stock

    def notes(self, family: Family) -> list[str]:
        """What users of an export should know."""
        notes = [note for part in self.architecture.every_part for note in part.notes()]
        if family.bundle:
            notes.append("This export loads in transformers with trust_remote_code=True.")
        limits = runtime_limits(family.write(self.architecture))
        return [*dict.fromkeys(notes), *map(" ".join, limits.values())]

    def family(self, *, custom_code: bool) -> Family:
        """The stock family wherever it serves, since every runtime can load that."""
        if not self.reasons:
            return self.stock
        if custom_code and self.custom_code_helps:
            return CUSTOM
        advice = (
            "Pass --custom-code to bundle a small modeling file that can."
            if self.custom_code_helps
            else ("--custom-code does not cover all of this either. " + SEE_SUPPORTED_MODELS)
        )
        name = self.stock.model_type if self.stock.bundle else f"Stock {self.stock.model_type}"
        lines = [f"{name} cannot express this model, so an export would be wrong:"]
        raise Refusal(
            "needs_custom_code" if self.custom_code_helps else "unsupported_model",
            "\n".join([*lines, *(f"  {reason}" for reason in self.reasons)]),
            advice,
        )


def assess_support(model: dict[str, Any]) -> Support:
    arch, unsupported_settings = read_native(model)
    stock = {family: family.mismatches(arch) for family in FAMILIES if family.is_offered(arch)}

    def distance(family: Family) -> tuple[int, int, bool]:
        return (
            len(summarize_mismatches(family.misfits(arch))),
            len(summarize_mismatches(stock[family])),
            bool(family.bundle),
        )

    nearest = min(stock, key=distance)
    helps = not (unsupported_settings or CUSTOM.mismatches(arch))
    if helps and stock[nearest]:
        nearest = next(family for family in stock if type(family) is OlmoHybrid)
    return Support(
        arch,
        nearest,
        summarize_mismatches([*unsupported_settings, *stock[nearest]]),
        helps,
        unsupported_settings,
    )
