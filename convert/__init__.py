"""Convert between OLMo-core checkpoints and Hugging Face models, without torch."""

from olmo_hybrid.convert.average import Average, average
from olmo_hybrid.convert.diff import Diff, diff
from olmo_hybrid.convert.export import convert
from olmo_hybrid.convert.import_model import import_model
from olmo_hybrid.convert.inspection import Inspection, inspect
from olmo_hybrid.convert.options import ConvertOptions
from olmo_hybrid.convert.weights.plan import Plan

__all__ = [
    "Average",
    "ConvertOptions",
    "Diff",
    "Inspection",
    "Plan",
    "average",
    "convert",
    "diff",
    "import_model",
    "inspect",
]
