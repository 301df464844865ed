"""Where OLMo-core itself runs."""

import sys

from olmo_hybrid.checkpoint.errors import FatalError


def require_olmo_core() -> None:
    if sys.platform == "win32":
        raise FatalError(
            "unsupported_platform",
            "Parity runs OLMo-core, which cannot be imported on Windows. Run this command in WSL. "
            "convert without --parity, inspect and import work here.",
        )
