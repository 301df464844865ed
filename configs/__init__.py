"""Example OLMo-core experiment configs."""

import json
from importlib.resources import files
from typing import Any


def example_names() -> list[str]:
    files_here = (path.name for path in files(__name__).iterdir())
    return sorted(name.removesuffix(".json") for name in files_here if name.endswith(".json"))


def example_config(name: str) -> dict[str, Any]:
    """`hybrid-7b` and `olmo3.5-12b` are full recipes. Those named `-tiny` are for the demo."""
    return json.loads((files(__name__) / f"{name}.json").read_bytes())
