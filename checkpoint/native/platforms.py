"""Where OLMo-core itself runs."""

import sys

from ..errors import Fatal


def require_olmo_core() -> None:
    if sys.platform == "win32":
        raise Fatal(
            "Parity runs OLMo-core, which cannot be imported on Windows. Run this command in WSL. "
            "convert without --parity, inspect and import work here."
        )
