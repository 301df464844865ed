"""A side that repeats the outputs of one forward pass, by OLMo-core's module names."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.parity.runners.base import (
    NO_OUTPUT,
    Batch,
    Embedded,
    Head,
    LayerOutput,
    LayerRunner,
    ModelRunner,
    Routing,
    Settings,
    run_layers,
)
from olmo_hybrid_ref.router_replay import RoutingOverride

FIRST_INPUT = "embeddings.scaled"
NORMED = "lm_head.norm"


class _Recorded(LayerRunner):
    def __init__(self, output: LayerOutput, settings: Settings | None) -> None:
        self._output, self.settings = output, settings

    def run(self, hidden: Tensor, routing_override: RoutingOverride | None = None) -> LayerOutput:
        return self._output


class Recording(ModelRunner):
    """Only the logits must be there."""

    def __init__(
        self,
        outputs: Mapping[str, Tensor],
        settings: Sequence[Settings | None],
        live: ModelRunner | None = None,
    ) -> None:
        self.outputs, self.settings, self._live = outputs, settings, live
        self.num_layers, self.vocab_size = len(settings), outputs["logits"].shape[-1]
        self.hidden_size = outputs.get("embeddings", outputs["logits"]).shape[-1]

    @classmethod
    def of(
        cls, side: ModelRunner, ids: Tensor, progress: Progress | None, label: str
    ) -> "Recording":
        rows, hidden = side.embed(Batch.from_ids(ids))
        outputs, settings = {"embeddings": rows, FIRST_INPUT: hidden}, []
        for index, (layer, output) in enumerate(run_layers(side, ids)):
            outputs |= {name: output.values[role] for role, name in output.names(index).items()}
            for name, value in zip(router_names(index), output.routing or (), strict=False):
                outputs[name] = None if value is None else value[None]
            settings.append(layer.settings)
            if progress:
                progress(label, index + 1, side.num_layers)
        normed = outputs[NORMED] = side.final_norm(output.values["layer"])
        row_chunks = [side.head(tokens).logits(normed) for tokens in side.row_chunks(ids.numel())]
        outputs["logits"] = torch.cat(row_chunks, dim=-1)
        return cls({n: value for n, value in outputs.items() if value is not None}, settings, side)

    @property
    def live(self) -> ModelRunner | None:
        return self._live

    def embed(self, batch: Batch) -> Embedded:
        return Embedded(self.outputs.get("embeddings", NO_OUTPUT), self.outputs.get(FIRST_INPUT))

    @contextmanager
    def layer(self, index: int) -> Iterator[LayerRunner]:
        routed = f"blocks.{index}.feed_forward_moe" in self.outputs
        chosen, scores = (self.outputs.get(name) for name in router_names(index))
        routing = None
        if chosen is not None:
            routing = Routing(chosen[0].long(), None if scores is None else scores[0])
        output = LayerOutput({}, routing, f"feed_forward{'_moe' * routed}")
        names = output.names(index).items()
        values = {role: self.outputs[name] for role, name in names if name in self.outputs}
        yield _Recorded(output._replace(values=values), self.settings[index])

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self.outputs.get(NORMED, NO_OUTPUT)

    def head(self, tokens: range) -> Head:
        return Head(lambda normed: self.outputs["logits"][..., tokens.start : tokens.stop])


def router_names(index: int) -> tuple[str, str]:
    router = f"blocks.{index}.feed_forward_moe.router"
    return router, f"{router}.scores"
