"""Say what is wrong with an export that cannot be loaded, or cannot run to its end."""

from contextlib import suppress

from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.convert.architecture import architecture_mismatches
from olmo_hybrid.convert.hf.model import HfModel, layer_of
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_model
from olmo_hybrid.parity.models import (
    Original,
    export_layout,
    read_architecture,
)
from olmo_hybrid.parity.results import CheckResult, Diagnosis, Finding
from olmo_hybrid.parity.runners.transformers.loading import misfitting


def explain_export_error(error: ModelRunError, export: HfModel, original: Original) -> CheckResult:
    """Return the findings for `error`. It may not say which tensors are wrong, so look for them."""
    result = CheckResult("load")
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
    if built and original.architecture:
        for text, layer in architecture_mismatches(original.architecture, built, "the export"):
            result.findings.append(Finding("settings", layer, CONFIG, text))
            fix = "Fix config.json, or convert again."
            result.diagnoses.append(Diagnosis(layer, "config", text, fix))
    return result
