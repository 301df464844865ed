"""Convert between OLMo-core checkpoints and Hugging Face models, without torch."""

from .exporting import convert
from .importing import import_model
from .inspection import Inspection, inspect
from .options import ConvertOptions
from .weights.plan import Plan

__all__ = ["ConvertOptions", "Inspection", "Plan", "convert", "import_model", "inspect"]
