"""Pin the newest versions that pyproject.toml allows in constraints.txt. Nothing is installed."""

import json
import subprocess
import sys
from pathlib import Path

from packaging.version import Version

ROOT = Path(__file__).parent.parent
HEADER = f"""\
# The versions that the tests and the benchmarks run on, with Python 3.{sys.version_info.minor}.
# Regenerate this file with `make constraints`.
"""

resolve = ["install", "--quiet", "--dry-run", "--ignore-installed", "--report", "-", ".[dev]"]
report = json.loads(subprocess.check_output([sys.executable, "-m", "pip", *resolve], cwd=ROOT))
pins = {}
for package in report["install"]:
    name = package["metadata"]["name"]
    if name != "olmo-hybrid":
        # A local tag, such as torch's +cpu, exists only on the index that served it.
        pins[name] = Version(package["metadata"]["version"]).public
lines = [f"{name}=={pins[name]}\n" for name in sorted(pins, key=str.lower)]
(ROOT / "constraints.txt").write_text(HEADER + "".join(lines))
