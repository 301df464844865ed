"""Check that a port lays out all its experts alike, and keeps them in order.

The outputs show whether a dense weight is in its right place. They do not show it for an expert
that the input never reaches, so two such experts could be swapped although every value has a match.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from olmo_hybrid.parity.matching.lines import Match

# These are the source's names: OLMo-core's, or those of a supported Hugging Face family.
_ROUTER = re.compile(r"(moe\.router|routed_experts_router|mlp\.gate|mlp\.router)\.weight$")
_ROUTED = re.compile(r"\.(experts|routed_experts|router|routed_experts_router|mlp\.gate)\.")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")


def count_experts(source: Mapping[str, Any], hidden_size: int) -> int:
    """Return the number of routed experts in a layer with these weights, or 1 if it is dense."""
    for name in source:
        if _ROUTER.search(name):
            return max(1, math.prod(source[name].shape) // hidden_size)
    return 1


def experts_in(name: str, num_experts: int) -> int:
    """Return how many of a layer's experts are stacked in the source's tensor of this name."""
    return num_experts if _ROUTED.search(name) and not _EXPERT_NUMBER.search(name) else 1


def misplaced_experts(matches: list[Match], num_experts: int) -> list[str]:
    """Return the source's weights of experts that the port does not lay out alike and in order."""
    groups = defaultdict(list)
    for match in matches:
        name = match.source.name
        # A line that runs through all the experts has them in order.
        is_cut_by_expert = match.source.blocks % experts_in(name, num_experts) == 0
        if num_experts > 1 and _ROUTED.search(name) and is_cut_by_expert:
            groups[_EXPERT_NUMBER.sub("*", name)].append(match)
    port_starts = _start_of_each({match.port.name: match.port.shape for match in matches})
    return [
        name for name, group in groups.items() if not _is_regular(group, port_starts, num_experts)
    ]


def _is_regular(matches: list[Match], port_starts: dict[str, int], num_experts: int) -> bool:
    """Return whether each line is one fixed step after the same line of the expert before it."""
    source_starts = _start_of_each({match.source.name: match.source.shape for match in matches})
    source_offsets = []
    port_places = []
    for match in matches:
        source_start = source_starts[match.source.name]
        source_offsets.append(source_start + match.source.offsets(match.source_indices))
        offsets = port_starts[match.port.name] + match.port.offsets(match.port_indices)
        # The layout is the same only if the lines also run in the same direction.
        is_transposed = (match.source.stride > 1) != (match.port.stride > 1)
        port_places.append(np.stack([offsets, np.full_like(offsets, is_transposed)]))

    order = np.argsort(np.concatenate(source_offsets), kind="stable")
    if len(order) % num_experts:
        return False
    places = np.concatenate(port_places, axis=1)[:, order].reshape(2, num_experts, -1)
    steps, turns = np.diff(places, axis=1)
    return bool((steps > 0).all() and (steps == steps[0]).all() and not turns.any())


def _start_of_each(shapes: dict[str, tuple[int, ...]]) -> dict[str, int]:
    """Return where each tensor would start if all were concatenated in the order of their names."""
    starts = {}
    total = 0
    for name in sorted(shapes, key=natural_order):
        starts[name] = total
        total += math.prod(shapes[name])
    return starts


def natural_order(name: str) -> str:
    """Return a key that sorts `experts.2` before `experts.10`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)
