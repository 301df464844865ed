"""Convert between OLMo-core checkpoints and Hugging Face models, without torch."""

from typing import TYPE_CHECKING

from olmo_hybrid.checkpoint.options import lazy_imports

if TYPE_CHECKING:
    from olmo_hybrid.convert.average_checkpoints import Average, average
    from olmo_hybrid.convert.convert_checkpoint import convert
    from olmo_hybrid.convert.diff_models import Diff, diff
    from olmo_hybrid.convert.import_checkpoint import import_model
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

_MODULES = {
    "Average": "average_checkpoints",
    "ConvertOptions": "options",
    "Diff": "diff_models",
    "Inspection": "inspection",
    "Plan": "weights.plan",
    "average": "average_checkpoints",
    "convert": "convert_checkpoint",
    "diff": "diff_models",
    "import_model": "import_checkpoint",
    "inspect": "inspection",
}
__getattr__ = lazy_imports(__name__, _MODULES)


def __dir__() -> list[str]:
    return __all__
