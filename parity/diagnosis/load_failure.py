"""Say what is wrong with a candidate that cannot be loaded, or cannot run to its end."""

from contextlib import suppress

from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.convert.architecture import architecture_mismatches
from olmo_hybrid.convert.hf.model import layer_of
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_model
from olmo_hybrid.parity.models import (
    Candidate,
    Export,
    ModelObject,
    Original,
    Port,
    Source,
    export_layout,
    read_architecture,
)
from olmo_hybrid.parity.options import RUNTIMES
from olmo_hybrid.parity.results import CheckResult, Diagnosis, Finding, RunResults
from olmo_hybrid.parity.runners.transformers.loading import misfitting
from olmo_hybrid.parity.runtimes.process import RuntimeFailure

_CANDIDATE_NAMES = {Port: "the port", ModelObject: "the model", Source: "the other checkpoint"}


def explain_error(
    error: ModelRunError, original: Original, candidate: Candidate, run: RunResults
) -> CheckResult:
    """Return the findings for `error`. If a runtime raised it, its version goes into `run`."""
    result = CheckResult("load")
    if not isinstance(candidate, Export):
        result.fail(_CANDIDATE_NAMES[type(candidate)], str(error), error.layer)
        return result
    if candidate.runtime and isinstance(error, RuntimeFailure):
        run.runtime = {"name": RUNTIMES[candidate.runtime], "version": error.version, "dtype": None}
        result.fail(RUNTIMES[candidate.runtime], str(error))
        return result

    # transformers may not have said which tensors are wrong, so look for them here.
    export = candidate.model
    result.fail("the export", str(error), error.layer)
    _, fusion = export_layout(export, original)
    stored = {}
    with suppress(ModelRunError), errors_blame_model("its weights cannot be read"):
        stored = export.tensors()
    if stored:
        for name in misfitting(fusion.to_released_layout(stored), fusion):
            if layer_of(name) is not None:
                result.fail(name, f"{name} is missing or misshapen", layer_of(name))
    built = read_architecture(export)
    if built and isinstance(original, Source) and original.architecture:
        for text, layer in architecture_mismatches(original.architecture, built, "the export"):
            result.findings.append(Finding("settings", layer, CONFIG, text))
            fix = "Fix config.json, or convert again."
            result.diagnoses.append(Diagnosis(layer, "config", text, fix))
    return result
