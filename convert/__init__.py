"""Convert between OLMo-core checkpoints and Hugging Face models, without torch."""

from .averaging import Average, average
from .diffing import Diff, diff
from .exporting import convert
from .importing import import_model
from .inspection import Inspection, inspect
from .options import ConvertOptions
from .weights.plan import Plan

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
