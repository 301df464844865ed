"""Check the bundled model files with transformers' own linter.

Its command line cannot turn a rule off, so this script calls it as a library.
"""

import sys
from pathlib import Path

import mlinter

MODEL_FILES = Path(__file__).parent.parent / "convert" / "custom_code"
# These rules concern transformers' own repository.
DISABLED_RULES = {
    "TRF028": "It asks for the license header of transformers' files. Our license is in LICENSE.",
    "TRF038": "It looks for a test file at a path in transformers' tree.",
    "TRF041": "It asks which of transformers' published checkpoints take each branch.",
    "TRF057": "`auto_docstring` finds a model by its folder in transformers, for that manual.",
    "TRF060": "It asks for relative imports of transformers, which only work inside it.",
}

rules = mlinter.DEFAULT_ENABLED_TRF_RULES - DISABLED_RULES.keys()
paths = list(mlinter.iter_modeling_files(search_paths=[MODEL_FILES]))
if not paths:
    sys.exit(f"There are no model files in {MODEL_FILES}.")
violations = []
for path in paths:
    violations += mlinter.analyze_file(path, path.read_text(), enabled_rules=rules)
for violation in violations:
    print(f"{violation.file_path}:{violation.line_number}: {violation.message}")
print(f"mlinter: {len(violations)} violations of {len(rules)} rules in {len(paths)} files")
sys.exit(1 if violations else 0)
