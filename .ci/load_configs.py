"""Load the config of each export that has bundled code, and check that it keeps every value."""

import json
import sys
from pathlib import Path

import transformers

exports = sorted({path.parent for path in Path(sys.argv[1]).glob("*/configuration_*.py")})
if not exports:
    sys.exit("No export has a configuration file.")
failures = 0
for export in exports:
    stored = json.loads((export / "config.json").read_text())
    # transformers replaces some nulls, such as `rope_parameters`, with what they stand for.
    stored = {key: value for key, value in stored.items() if value is not None}
    config = transformers.AutoConfig.from_pretrained(export, trust_remote_code=True)
    loaded = json.loads(config.to_json_string(use_diff=False))
    changed = [key for key, value in stored.items() if loaded.get(key) != value]
    failures += bool(changed)
    verdict = f"WRONG in {changed}" if changed else "ok"
    print(f"transformers {transformers.__version__}, config of {export.name}: {verdict}")
sys.exit(1 if failures else 0)
