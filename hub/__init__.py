"""Push verified exports to the Hugging Face Hub, one or a whole run, and verify them there."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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


def __getattr__(name: str) -> Any:
    """Import a name on first use, so that `--help` can read the options without loading numpy."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
