"""Write float32 exports, each with the original's activations, for other environments to load.

python -m tests.recorded_exports FOLDER
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from olmo_hybrid.convert import convert
from olmo_hybrid.convert.families.runtime_status import needed_transformers
from olmo_hybrid.parity import record
from tests import architectures
from tests.support import RECORDED, read_json

TRACE = "activations.safetensors"

if __name__ == "__main__":
    exports = Path(sys.argv[1])
    for folder in RECORDED:
        convert(
            folder / "step300",
            exports / folder.name,
            dtype="float32",
            custom_code=True,
            overwrite=True,
        )
        shutil.copyfile(folder / TRACE, exports / folder.name / TRACE)
    for name, config in architectures.PLAIN.items():
        with TemporaryDirectory() as run:
            step = architectures.save(config, Path(run))
            export = exports / name.replace("/", "-")
            convert(step, export, dtype="float32", custom_code=True)
            # `record` refuses to write into a model's folder.
            record(step, Path(run) / TRACE, dtypes=["float32"])
            shutil.copyfile(Path(run) / TRACE, export / TRACE)
    for export in exports.iterdir():
        needed = needed_transformers(read_json(export / "config.json"))
        (export / "needed_transformers.txt").write_text(needed)
