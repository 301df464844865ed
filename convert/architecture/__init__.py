"""The converter's description of a model, and its translation from and to OLMo-core's config."""

from olmo_hybrid.convert.architecture.spec import (
    Architecture,
    LayerSpec,
    Mismatch,
    Sublayer,
    architecture_mismatches,
    summarize_mismatches,
)

__all__ = [
    "Architecture",
    "LayerSpec",
    "Mismatch",
    "Sublayer",
    "architecture_mismatches",
    "summarize_mismatches",
]
