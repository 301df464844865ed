"""Write float32 exports, each with the original's activations, for other environments to load.

python -m tests.recorded_exports FOLDER
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from olmo_hybrid.convert import convert
from olmo_hybrid.parity import record
from tests import architectures
from tests.support import RECORDED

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
            record(step, export / TRACE, dtypes=["float32"])
