"""Apply the tolerances to the difference of two outputs."""

from dataclasses import dataclass

from olmo_hybrid.parity.difference import Difference
from olmo_hybrid.parity.results import Finding, Measure, OutputComparison


@dataclass(frozen=True)
class Tolerances:
    """The options `--atol`, `--rtol` and `--isolated-rtol`."""

    atol: float
    rtol: float
    isolated_rtol: float

    def measure(self, name: str, difference: Difference, *, isolated: bool = False) -> Measure:
        """Test the output `name`. If `isolated`, it was computed from the original's input."""
        is_whole_layer = name.startswith("blocks.") and name.count(".") == 1
        rtol = self.isolated_rtol if isolated and is_whole_layer else self.rtol
        return difference.measure(self.atol, rtol, hidden=name not in ("embeddings", "logits"))

    def compare(
        self, name: str, layer: int | None, full: Difference, isolated: Difference | None = None
    ) -> OutputComparison:
        """Test an output of the full forward pass, and the same output of an isolated run."""
        output = OutputComparison(**vars(self.measure(name, full)), name=name, layer=layer)
        if isolated is not None:
            output.isolated = self.measure(name, isolated, isolated=True)
            output.passed = output.passed and output.isolated.passed
        return output


def output_finding(output: OutputComparison, measure: Measure) -> Finding:
    """Return the finding for an output that is wrong by `measure`."""
    message = f"{output.name} is {measure} from token {measure.first_position}"
    return Finding("function", output.layer, output.name, message)
