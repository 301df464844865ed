"""Check that a model passes each layer's output on unchanged. No isolated run can see this."""

from olmo_hybrid.parity.checks.base import Comparison
from olmo_hybrid.parity.results import Diagnosis, OutputComparison, OutputsResult
from olmo_hybrid.parity.runners.base import NORMED

# Nothing is computed between layers, so only a small part of a layer's tolerance is allowed.
_SHARE_OF_TOLERANCE = 0.01


def check_input(comparison: Comparison, index: int) -> OutputsResult | None:
    """Fail if the candidate changes this layer's input. The index after the last is the norm's."""
    change = comparison.candidate.changed_inputs.get(index)
    if change is None:
        return None
    tolerances = comparison.tolerances
    rtol = _SHARE_OF_TOLERANCE * tolerances.isolated_rtol
    measure = change.measure(tolerances.atol, rtol, hidden=True)
    if measure.passed:
        return None

    if index < comparison.original.num_layers:
        layer, name, receiver = index, f"blocks.{index}.input", f"layer {index}"
    else:
        layer, name, receiver = None, f"{NORMED}.input", "the final norm"
    output = OutputComparison(**vars(measure), name=name, layer=layer)
    result = OutputsResult("function", ran=False, outputs=[output])
    result.fail(name, f"the input of {receiver} is {measure} from the output before it", layer)
    detail = "the model changes the hidden states outside its layers, and the original does not"
    fix = "In the loop over the layers, pass each layer's output on unchanged."
    result.diagnoses.append(Diagnosis(layer, "change between layers", detail, fix))
    return result
