"""`demo`: build, convert and check a small hybrid."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.native.platforms import require_olmo_core
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.checkpoint.storage.staging import local_output
from olmo_hybrid.configs import example_names
from olmo_hybrid.convert import convert
from olmo_hybrid.parity.report.report import Report


def demo(
    out: Location | None = None, *, model: str = "hybrid-tiny", progress: Progress | None = None
) -> Report:
    """Build a small hybrid checkpoint through OLMo-core, convert it and check it, all offline.

    The checkpoint and its export are kept in `out`, if that is given.
    """
    require_olmo_core()
    tiny = [name for name in example_names() if name.endswith("-tiny")]
    if model not in tiny:
        raise Refusal(
            "invalid_option",
            f"There is no demo model '{shorten(model)}'.",
            f"Choose {' or '.join(tiny)}.",
        )
    with TemporaryDirectory(prefix="olmo-hybrid-demo-") as scratch:
        folder = Path(scratch) if out is None else local_output(out)
        if folder.exists() and (not folder.is_dir() or os.listdir(folder)):
            raise Refusal(
                "output_exists", f"{folder} is not empty.", "Choose a new folder for the demo."
            )

        from olmo_hybrid.parity.example import write_example

        report = convert(
            write_example(folder, model), folder / "export", parity=True, progress=progress
        ).report
        assert report is not None
        return report
