"""Write the tables of runtimes in docs/support.md from their data.

python -m tests.runtime_tables
"""

import re
from pathlib import Path

from olmo_hybrid.convert.families.runtime_limits import LIMITS, RUNTIMES
from olmo_hybrid.hub.markdown import table

PAGE = Path(__file__).parent.parent / "docs" / "support.md"


def code_list(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def with_current_tables(page):
    tested = [
        (runtime.name, runtime.tested_version or "not tested", code_list(runtime.tested_types))
        for runtime in RUNTIMES
    ]
    limits = []
    for limit in LIMITS:
        reason = f"It {limit.reason} ({limit.evidence})."
        model_types = code_list(limit.model_types)
        limits.append((limit.runtime, limit.versions, model_types, limit.effect, reason))
    for new_table in (
        table(("Runtime", "Tested version", "Model types"), tested),
        table(("Runtime", "Versions", "Model types", "Result", "Reason"), limits),
    ):
        header = new_table.partition("\n")[0]
        (old_table,) = re.findall(re.escape(header) + r"(?:\n\|.*)*", page)
        page = page.replace(old_table, new_table)
    return page


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
