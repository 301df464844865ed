"""Check that OLMo-core can run on this platform."""

import sys

from olmo_hybrid.checkpoint.errors import FatalError


def require_olmo_core() -> None:
    """Raise an error on Windows, where OLMo-core cannot be imported."""
    if sys.platform == "win32":
        raise FatalError(
            "unsupported_platform",
            "Parity runs OLMo-core, which cannot be imported on Windows.",
            "Run this command in WSL. convert without --parity, inspect and import work here.",
        )
