"""Decide whether an OLMo-core model can be converted, and to which family."""

from dataclasses import dataclass
from typing import Any

from olmo_hybrid.checkpoint.errors import SEE_SUPPORTED_MODELS, Refusal
from olmo_hybrid.convert.architecture import Architecture, Mismatch, summarize_mismatches
from olmo_hybrid.convert.architecture.reader import read_native
from olmo_hybrid.convert.families.family import Family, family_mismatches, missing_parts
from olmo_hybrid.convert.families.registry import FAMILIES, family_named
from olmo_hybrid.convert.families.runtime_status import runtime_warnings
from olmo_hybrid.convert.parts import Attention, FusedExperts, FusedMlp, Kda
from olmo_hybrid.convert.parts.attention import OVER_ALL_HEADS

_CUSTOM_CODE_TYPE = "olmo_core"
"""The family that `--custom-code` allows."""


@dataclass(frozen=True)
class Support:
    """How well the families can express one model.

    Attributes:
        architecture: The model.
        stock: The family that needs no option and can express it, or else the nearest one.
        reasons: What that family cannot express. It is empty if the model converts.
        custom_code_helps: Whether the family that `--custom-code` allows can express it.
        unsupported_settings: The settings that no family can express.
    """

    architecture: Architecture
    stock: Family
    reasons: list[str]
    custom_code_helps: bool
    unsupported_settings: list[Mismatch]

    @property
    def nearest(self) -> Family:
        """Return the family that fits the model best, even if it cannot express all of it."""
        if self.reasons and self.custom_code_helps:
            return family_named(_CUSTOM_CODE_TYPE)
        return self.stock

    def family(self, *, custom_code: bool) -> Family:
        """Return the family to export to, or refuse the model.

        Args:
            custom_code: The `--custom-code` option. A stock family that fits is still preferred,
                because more runtimes can load it.
        """
        if not self.reasons or (custom_code and self.custom_code_helps):
            return self.nearest
        name = self.stock.model_type if self.stock.bundle else f"Stock {self.stock.model_type}"
        heading = f"{name} cannot express this model, so an export would be wrong:"
        cause = "\n  ".join([heading, *self.reasons])
        if self.custom_code_helps:
            next_step = "Pass --custom-code to bundle modeling code that can."
            raise Refusal("needs_custom_code", cause, next_step)
        next_step = f"--custom-code does not cover all of this either. {SEE_SUPPORTED_MODELS}"
        raise Refusal("unsupported_model", cause, next_step)

    def notes(self, family: Family) -> list[str]:
        """Return what the users of an export to this family should know."""
        notes: list[str] = []
        for part in self.architecture.every_part:
            notes += [note for note in part.notes() if note not in notes]
        if family.bundle:
            notes.append("This export loads in transformers with trust_remote_code=True.")
        return notes + runtime_warnings(family.write(self.architecture))


def assess_support(model: dict[str, Any]) -> Support:
    """Try every family on a model.

    Args:
        model: The model's config, as `current_model_config` returns it.
    """
    arch, unsupported_settings = read_native(model)
    mismatches = {
        family: family_mismatches(family, arch) for family in FAMILIES if _is_offered(family, arch)
    }

    def distance(family: Family) -> tuple[int, int, bool]:
        return (
            len(summarize_mismatches(missing_parts(family, arch))),
            len(summarize_mismatches(mismatches[family])),
            family.bundle is not None,
        )

    stock = min(mismatches, key=distance)
    custom_code_helps = not unsupported_settings and not family_mismatches(
        family_named(_CUSTOM_CODE_TYPE), arch
    )
    if mismatches[stock] and _is_olmo_hybrid(arch):
        stock = family_named("olmo_hybrid")
    return Support(
        architecture=arch,
        stock=stock,
        reasons=summarize_mismatches(unsupported_settings + mismatches[stock]),
        custom_code_helps=custom_code_helps,
        unsupported_settings=unsupported_settings,
    )


def _is_olmo_hybrid(arch: Architecture) -> bool:
    """Return whether a model is best explained by how it differs from the released hybrid."""
    has_its_parts = not missing_parts(family_named("olmo_hybrid"), arch)
    return has_its_parts and all(mixer.qk_norm == OVER_ALL_HEADS for mixer in arch.parts(Attention))


def _is_offered(family: Family, arch: Architecture) -> bool:
    """Return whether `convert` may choose this family without an option."""
    if family.model_type == "olmo3moe":
        # It could express some other models, but their users expect a stock class or a refusal.
        return any(isinstance(part, Kda | FusedExperts | FusedMlp) for part in arch.every_part)
    return family.bundle is None
