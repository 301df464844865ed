"""Compare the projections, convolutions, norms and gate within one failing layer."""

import sys
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from olmo_hybrid.convert.links import Link, Span
from olmo_hybrid_ref.hooks import recording

from .export_model import LayerCall
from .measure import Difference, Judge
from .original import OriginalLayer
from .report import Point
from .weights import changed


def compare_inside(
    call: LayerCall, original: OriginalLayer, links: list[Link], judge: Judge
) -> list[Point]:
    """A module's output channels are its weight's rows, so the links pair the outputs too."""
    if original.inside is None:
        return []
    expected, actual = original.inside(), _export_outputs(call, original.hidden)
    tokens = original.hidden.shape[1]
    pairs: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for link in links:
        native, hf = (span.name.removesuffix(".weight") for span in (link.source, link.target))
        if (
            isinstance(expected.get(native), Tensor)
            and expected[native].is_floating_point()
            and hf in actual
        ):
            ours = _channels(expected[native], link.source, tokens)
            ours = changed(replace(link.change, shift=0.0), ours.T).T
            theirs = _channels(actual[hf], link.target, tokens)
            if ours.shape == theirs.shape:
                pairs[native].append((ours, theirs))
    points = []
    # In the order in which the original computes them.
    for name in filter(pairs.__contains__, expected):
        ours, theirs = (torch.cat(side, dim=-1) for side in zip(*pairs[name], strict=True))
        points.append(judge.point(name, call.index, Difference.of(ours, theirs)))
    return points


def _channels(output: Tensor, span: Span, tokens: int) -> Tensor:
    output = output.reshape(tokens, -1)
    # A norm for each head has more output channels than gains.
    return output[:, span.start : span.stop] if output.shape[1] == span.shape[0] else output


def _export_outputs(call: LayerCall, hidden: Tensor) -> dict[str, Tensor]:
    path = f"model.layers.{call.index}"
    with ExitStack() as stack:
        outputs = stack.enter_context(recording(dict(call.layer.named_modules(prefix=path))))
        modeling = sys.modules[type(call.mixer).__module__]
        if call.is_linear and hasattr(modeling, "causal_conv1d_fn"):
            convolve, mixer = modeling.causal_conv1d_fn, call.mixer

            # The fused convolution is applied by a function, which no hook sees.
            def recorded(*args: Any, **kwargs: Any) -> Tensor:
                fused = convolve(*args, **kwargs)
                parts = fused.mT.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], dim=-1)
                names = (f"{path}.linear_attn.{part}conv1d" for part in ("q_", "k_", "v_", ""))
                outputs.update(zip(names, (*parts, fused.mT), strict=True))
                return fused

            stack.enter_context(patch.object(modeling, "causal_conv1d_fn", recorded))
        call.run(hidden)
    return {name: output for name, output in outputs.items() if isinstance(output, Tensor)}
