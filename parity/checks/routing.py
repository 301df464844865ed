"""Keep float32 noise from sending a token to another expert on one side than on the other."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from olmo_hybrid.parity.findings import Measured, Outcome
from olmo_hybrid.parity.runners.base import LayerOutput, Routing
from olmo_hybrid_ref.router_replay import RoutingOverride

# Scores this close, relatively, are a tie that rounding noise may break either way.
TIE = 1e-4


def following(routing: Routing | None) -> RoutingOverride | None:
    """Take the given choice, wherever it names experts that this router has."""
    if routing is None:
        return None

    def steer(scores: Tensor, chosen: Tensor) -> Tensor:
        fits = routing.chosen.shape == chosen.shape and routing.chosen.max() < scores.shape[-1]
        return routing.chosen if fits else chosen

    return steer


def breaking_ties(routing: Routing | None) -> RoutingOverride | None:
    """Take the given choice only where the scores of both sides call it a tie."""
    if routing is None or routing.scores is None:
        return None
    given, given_scores = routing.chosen, routing.scores

    def steer(scores: Tensor, chosen: Tensor) -> Tensor:
        if (given.shape, given_scores.shape) != (chosen.shape, scores.shape):
            return chosen
        tied = _tied(scores, chosen, given) & _tied(given_scores, chosen, given)
        return torch.where(tied, given, chosen)

    return steer


def side_by_side(*steers: RoutingOverride | None) -> RoutingOverride:
    """For a batch with one sequence for each."""

    def steer(scores: Tensor, chosen: Tensor) -> Tensor:
        parts = zip(steers, scores.chunk(len(steers)), chosen.chunk(len(steers)), strict=True)
        return torch.cat([own(some, choice) if own else choice for own, some, choice in parts])

    return steer


def _tied(scores: Tensor, first: Tensor, second: Tensor) -> Tensor:
    ours, theirs = (scores.gather(-1, experts).sort().values for experts in (first, second))
    return torch.isclose(ours, theirs, rtol=TIE, atol=0).all(-1, keepdim=True)


def capacity_figures(outputs: Iterable[LayerOutput]) -> Iterator[Outcome]:
    """How many (token, expert) pairs a capacity limit would have dropped, and of how many."""
    dropped = routed = 0
    for output in outputs:
        if output.routing and output.capacity is not None:
            loads = torch.bincount(output.routing.chosen.flatten())
            dropped += int((loads - output.capacity).clamp(min=0).sum())
            routed += int(loads.sum())
    if routed:
        yield Measured("capacity", {"dropped": dropped, "routed": routed})
