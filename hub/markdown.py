"""Write Markdown for a model card."""

import re
from collections.abc import Iterable, Sequence


def escape(value: object) -> str:
    """Return a value so that it shows as plain text, whatever Markdown or HTML it holds."""
    return re.sub(r"[^\w .+/-]|(?<!\w)_|_(?!\w)", lambda found: f"&#{ord(found[0])};", str(value))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table. Its cells are Markdown, so users' text must be escaped first."""
    lines = [f"| {' | '.join(header)} |", "|" + "---|" * len(header)]
    for cells in rows:
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def python_block(lines: Iterable[str]) -> str:
    """Return a block of Python code."""
    return "\n".join(["```python", *lines, "```"])
