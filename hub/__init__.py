"""Push verified exports to the Hugging Face Hub, one or a whole run, and verify them there."""

from typing import TYPE_CHECKING

from olmo_hybrid.checkpoint.options import lazy_imports

if TYPE_CHECKING:
    from olmo_hybrid.hub.push_export import Pushed, push
    from olmo_hybrid.hub.run.summary import SeriesResult, StepResult
    from olmo_hybrid.hub.series_runner import series
    from olmo_hybrid.hub.verify_model import Verified, verify

__all__ = ["Pushed", "SeriesResult", "StepResult", "Verified", "push", "series", "verify"]

_MODULES = {
    "Pushed": "push_export",
    "SeriesResult": "run.summary",
    "StepResult": "run.summary",
    "Verified": "verify_model",
    "push": "push_export",
    "series": "series_runner",
    "verify": "verify_model",
}
__getattr__ = lazy_imports(__name__, _MODULES)


def __dir__() -> list[str]:
    return __all__
