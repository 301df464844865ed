"""Router replay: keep float32 noise from sending a token to different experts in the two models."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from olmo_hybrid_ref.hooks import RoutingOverride

# Two scores whose relative difference is below this are a tie, which noise may break either way.
TIE = 1e-4


class Routing(NamedTuple):
    """What a router decided. Both tensors have one row for each token."""

    chosen: Tensor
    scores: Tensor | None


@dataclass
class RoutingRecorder:
    """A `RoutingOverride` that remembers the router's final choice, after `override` is applied."""

    override: RoutingOverride | None
    routing: Routing | None = None

    def __call__(self, scores: Tensor, chosen: Tensor) -> Tensor:
        if self.override:
            chosen = self.override(scores, chosen)
        self.routing = Routing(chosen, scores)
        return chosen


def replay_routing(routing: Routing | None) -> RoutingOverride | None:
    """Return an override that makes a router repeat `routing`, if it has those experts."""
    if routing is None:
        return None

    def override(scores: Tensor, chosen: Tensor) -> Tensor:
        fits = routing.chosen.shape == chosen.shape and routing.chosen.max() < scores.shape[-1]
        return routing.chosen if fits else chosen

    return override


def replay_ties(routing: Routing | None) -> RoutingOverride | None:
    """Return an override that repeats `routing` only where both models' scores show a tie."""
    if routing is None or routing.scores is None:
        return None
    recorded_choice = routing.chosen
    recorded_scores = routing.scores

    def override(scores: Tensor, chosen: Tensor) -> Tensor:
        if recorded_choice.shape != chosen.shape or recorded_scores.shape != scores.shape:
            return chosen
        tied_here = _is_tie(scores, chosen, recorded_choice)
        tied_there = _is_tie(recorded_scores, chosen, recorded_choice)
        return torch.where(tied_here & tied_there, recorded_choice, chosen)

    return override


def stack_overrides(*overrides: RoutingOverride | None) -> RoutingOverride:
    """Return an override for equally large inputs stacked in one batch, given one for each."""

    def stacked(scores: Tensor, chosen: Tensor) -> Tensor:
        count = len(overrides)
        choices = []
        for override, part_scores, part_chosen in zip(
            overrides, scores.chunk(count), chosen.chunk(count), strict=True
        ):
            choices.append(override(part_scores, part_chosen) if override else part_chosen)
        return torch.cat(choices)

    return stacked


def _is_tie(scores: Tensor, first_experts: Tensor, second_experts: Tensor) -> Tensor:
    first_scores = scores.gather(-1, first_experts).sort().values
    second_scores = scores.gather(-1, second_experts).sort().values
    return torch.isclose(first_scores, second_scores, rtol=TIE, atol=0).all(-1, keepdim=True)
