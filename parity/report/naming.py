"""Give each tensor in a finding under OLMo-core's name as well as Hugging Face's."""

import re
from collections import defaultdict
from dataclasses import replace

from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.parity.findings import Finding


def with_native_names(findings: list[Finding], mappings: list[WeightMapping]) -> list[Finding]:
    sources: dict[str, dict[str, None]] = defaultdict(dict)
    for mapping in mappings:
        sources[mapping.target.name][mapping.source.name] = None

    def named(finding: Finding) -> Finding:
        if finding.name not in sources:
            return finding
        native = " and ".join(sources[finding.name])
        both = f"{finding.name} (OLMo-core's {native})"
        message = re.sub(f"^{re.escape(finding.name)}", lambda _: both, finding.message)
        return replace(finding, message=message, native_name=native)

    return list(map(named, findings))
