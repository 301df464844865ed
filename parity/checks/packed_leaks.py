"""Find out what passes from one packed document into another.

The layer is run again with the other documents changed. If the document's output moves, something
leaks, and the distance over which it does so tells a convolution from a recurrent state.
"""

from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.difference import Difference
from olmo_hybrid.parity.results import UNKNOWN, Diagnosis, Packing
from olmo_hybrid.parity.runners.base import LayerRunner
from olmo_hybrid_ref.hooks import RoutingOverride

ATTENTION_MASK = "attention mask"
CONVOLUTION = "convolution"
RECURRENT_STATE = "recurrent state"
POSITIONS = "positions"

_DETAILS = {
    ATTENTION_MASK: "tokens attend to other documents in the row",
    CONVOLUTION: "the convolution reads the last tokens of the document before",
    RECURRENT_STATE: "the state is carried from one document into the next",
    POSITIONS: "no other document leaks in, but the output depends on the place in the row",
    UNKNOWN: "no other document leaks in, but the output is not that of the document alone",
}
_FIXES = {
    ATTENTION_MASK: "Build the mask from position_ids, as transformers' create_causal_mask does.",
    CONVOLUTION: "Give the convolution zeros in place of the tokens before a document's start.",
    RECURRENT_STATE: "Reset the state wherever position_ids is 0.",
    POSITIONS: "Take every position from position_ids, which starts at 0 in each document.",
    UNKNOWN: "Check that documents are cut exactly where position_ids is 0.",
}
_STOCK_FIX = (
    "This is a fault in transformers' own class, as it runs without GPU kernels, and not in the "
    "export. Train it on padded rows of one document each."
)


@dataclass(frozen=True)
class MixerKind:
    """What the original's mixer has that could reach into another document."""

    is_attention: bool
    kernel_size: int
    """The size of its convolution's kernel, or 1 if it has none."""

    @classmethod
    def of(cls, original: LayerRunner) -> "MixerKind":
        weights = original.weights or {}
        sizes = [
            weights[name].shape[-1] for name in weights if "conv" in name and "bias" not in name
        ]
        return cls("window" in (original.settings or {}), max(sizes, default=1))


@dataclass
class LeakFinder:
    """Experiments on one of the candidate's layers, which is wrong on a packed row."""

    index: int
    layer: LayerRunner
    hidden: Tensor
    """The original's input to the layer."""
    routing_override: RoutingOverride | None
    tolerances: Tolerances

    def diagnose(self, mixer: MixerKind, packing: Packing, wrong_token: int) -> list[Diagnosis]:
        """Return the causes of the error in the document that has the token `wrong_token`."""
        lengths = packing.documents
        stops = list(accumulate(lengths))
        number = next(number for number, stop in enumerate(stops) if wrong_token < stop)
        document = slice(stops[number] - lengths[number], stops[number])
        diagnoses = []
        for cause in self._causes(mixer, document):
            fix = _STOCK_FIX if packing.stock_class else _FIXES[cause]
            diagnoses.append(Diagnosis(self.index, cause, _DETAILS[cause], fix))
        return diagnoses

    def _causes(self, mixer: MixerKind, document: slice) -> list[str]:
        if not self._leaks_into(document, kept=document):
            return [POSITIONS if mixer.is_attention else UNKNOWN]
        within_kernel = slice(max(0, document.start - mixer.kernel_size + 1), document.stop)
        if not self._leaks_into(document, kept=within_kernel):
            return [CONVOLUTION]
        causes = [ATTENTION_MASK if mixer.is_attention else RECURRENT_STATE]
        if mixer.kernel_size > 1 and self._convolution_leaks_into(document):
            causes.append(CONVOLUTION)
        return causes

    def _leaks_into(self, document: slice, *, kept: slice) -> bool:
        """Return whether a document's output moves when the tokens outside `kept` are changed."""
        before = self.layer.run(self.hidden, self.routing_override).by_role()
        after = self.layer.run(self._changed_outside(kept), self.routing_override).by_role()
        return any(self._differs(before[role], after[role], document) for role in before)

    def _convolution_leaks_into(self, document: slice) -> bool:
        """Look at the convolution's own output, since a longer leak hides it in the layer's."""
        before = self.layer.parts(self.hidden, self.routing_override)
        after = self.layer.parts(self._changed_outside(document), self.routing_override)
        for name, output in before.items():
            has_token_rows = output.ndim == 3 and output.shape[1] == self.hidden.shape[1]
            if "conv" in name and has_token_rows and self._differs(output, after[name], document):
                return True
        return False

    def _changed_outside(self, kept: slice) -> Tensor:
        changed = -self.hidden
        changed[:, kept] = self.hidden[:, kept]
        return changed

    def _differs(self, before: Tensor, after: Tensor, document: slice) -> bool:
        num_tokens = self.hidden.shape[1]
        difference = Difference.of(
            before.reshape(num_tokens, -1)[document], after.reshape(num_tokens, -1)[document]
        )
        return not self.tolerances.measure(f"blocks.{self.index}", difference, isolated=True).passed
