"""The `demo` command: build, convert and check a small hybrid."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.native.platforms import require_olmo_core
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.checkpoint.storage.staging import local_output
from olmo_hybrid.configs import example_names
from olmo_hybrid.convert.export import export_destination, plan_export
from olmo_hybrid.convert.options import ExportOptions
from olmo_hybrid.convert.source import open_model
from olmo_hybrid.parity.check_parity import check_converted
from olmo_hybrid.parity.report.report import Report


def demo(
    out: Location | None = None, *, model: str = "hybrid-tiny", progress: Progress | None = None
) -> Report:
    """Build a small hybrid checkpoint through OLMo-core, convert it and check it, all offline.

    Args:
        out: A new or empty folder in which to keep the checkpoint and its export.
        model: Which of the tiny example configs to build.
        progress: Called as the work advances.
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

        # This imports torch, so it waits until the arguments are known to be good.
        from olmo_hybrid.parity.example import write_example

        source = open_model(write_example(folder, model), only="native")
        checkpoint = source.checkpoint
        destination = export_destination(folder / "export", checkpoint, overwrite=False)
        plan_export(source, ExportOptions()).write(destination, progress)
        return check_converted(checkpoint, destination.path, progress)
