"""Record the digests of the bundled model files under the version that is being developed."""

import json
import tomllib
from pathlib import Path

from olmo_hybrid.convert.custom_code import RELEASED, digests
from olmo_hybrid.convert.families import FAMILIES

ROOT = Path(__file__).parent.parent


def main() -> None:
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    path = ROOT / "convert" / "custom_code" / RELEASED
    releases = json.loads(path.read_text())
    releases[version] = {}
    for family in FAMILIES:
        if family.bundle and family.bundle.files:
            releases[version][family.bundle.auto_map["AutoConfig"]] = digests(family.bundle.files)
    path.write_text(json.dumps(releases, indent=2) + "\n")


if __name__ == "__main__":
    main()
