"""Check that a Hugging Face model computes what its OLMo-core source does, or say why not.

torch is imported only when one of the functions is called.
"""

from typing import TYPE_CHECKING

from olmo_hybrid.checkpoint.options import lazy_imports

if TYPE_CHECKING:
    from olmo_hybrid.parity.check_parity import parity
    from olmo_hybrid.parity.extract_weights import extract
    from olmo_hybrid.parity.options import ParityOptions
    from olmo_hybrid.parity.record_trace import record
    from olmo_hybrid.parity.report.report import Report
    from olmo_hybrid.parity.run_demo import demo

__all__ = ["ParityOptions", "Report", "demo", "extract", "parity", "record"]

_MODULES = {
    "ParityOptions": "options",
    "Report": "report.report",
    "demo": "run_demo",
    "extract": "extract_weights",
    "parity": "check_parity",
    "record": "record_trace",
}
__getattr__ = lazy_imports(__name__, _MODULES)


def __dir__() -> list[str]:
    return __all__
