"""Example OLMo-core experiment configs."""

import json
from importlib.resources import files
from typing import Any


def example_config(name: str) -> dict[str, Any]:
    """`hybrid-tiny`, which the demo builds, or `hybrid-7b`, the released model's recipe."""
    return json.loads((files(__name__) / f"{name}.json").read_bytes())
