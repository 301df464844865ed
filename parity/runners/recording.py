"""A runner that repeats the outputs of one earlier forward pass."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.parity.runners.base import (
    FIRST_INPUT,
    NO_OUTPUT,
    NORMED,
    Batch,
    Embedded,
    Head,
    LayerOutput,
    LayerRunner,
    ModelRunner,
    Settings,
    output_names,
    run_layers,
    sublayer_modules,
)
from olmo_hybrid.parity.runners.routing import Routing
from olmo_hybrid_ref.hooks import RoutingOverride

_MOE = "feed_forward_moe"


class _RecordedLayer(LayerRunner):
    def __init__(self, output: LayerOutput, settings: Settings | None) -> None:
        self._output = output
        self.settings = settings

    def run(self, hidden: Tensor, routing_override: RoutingOverride | None = None) -> LayerOutput:
        return self._output


class Recording(ModelRunner):
    """The outputs of a forward pass. It ignores the inputs that it is given.

    Args:
        outputs: By OLMo-core's module names. Any but "logits" may be absent.
        settings: One entry for each layer, or None where they are not known.
        live: The runner that made the recording, if it can still be run.
    """

    def __init__(
        self,
        outputs: Mapping[str, Tensor],
        settings: Sequence[Settings | None],
        live: ModelRunner | None = None,
    ) -> None:
        self.outputs = outputs
        self.settings = settings
        self._live = live
        self.num_layers = len(settings)
        self.vocab_size = outputs["logits"].shape[-1]
        self.hidden_size = outputs.get("embeddings", outputs["logits"]).shape[-1]

    @property
    def live(self) -> ModelRunner | None:
        return self._live

    def embed(self, batch: Batch) -> Embedded:
        return Embedded(self.outputs.get("embeddings", NO_OUTPUT), self.outputs.get(FIRST_INPUT))

    @contextmanager
    def layer(self, index: int) -> Iterator[LayerRunner]:
        modules = sublayer_modules(index, self.outputs)
        outputs = {
            role: self.outputs[name]
            for role, name in output_names(index, modules).items()
            if name in self.outputs
        }
        output = LayerOutput.from_roles(outputs, self._routing(index), modules)
        yield _RecordedLayer(output, self.settings[index])

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self.outputs.get(NORMED, NO_OUTPUT)

    def head(self, tokens: range) -> Head:
        return Head(lambda normed: self.outputs["logits"][..., tokens.start : tokens.stop])

    def _routing(self, index: int) -> Routing | None:
        chosen = self.outputs.get(_router_name(index))
        if chosen is None:
            return None
        scores = self.outputs.get(f"{_router_name(index)}.scores")
        return Routing(chosen[0].long(), None if scores is None else scores[0])


def record_pass(
    runner: ModelRunner, batch: Batch, progress: Progress | None, label: str
) -> Recording:
    """Run a model on a batch, and keep every output. `label` names the progress bar."""
    embedded = runner.embed(batch)
    outputs = {"embeddings": embedded.rows}
    if embedded.hidden is not None:
        outputs[FIRST_INPUT] = embedded.hidden
    settings = []
    for index, (layer, output) in enumerate(run_layers(runner, batch)):
        names = output.names(index)
        for role, value in output.by_role().items():
            outputs[names[role]] = value
        if output.routing:
            outputs[_router_name(index)] = output.routing.chosen[None]
            if output.routing.scores is not None:
                outputs[f"{_router_name(index)}.scores"] = output.routing.scores[None]
        settings.append(layer.settings)
        if progress:
            progress(label, index + 1, runner.num_layers)
    normed = runner.final_norm(output.hidden)
    outputs[NORMED] = normed
    logits = [runner.head(tokens).logits(normed) for tokens in runner.row_chunks(batch.num_tokens)]
    outputs["logits"] = torch.cat(logits, dim=-1)
    return Recording(outputs, settings, runner)


def _router_name(index: int) -> str:
    return f"blocks.{index}.{_MOE}.router"
