"""Say in what way a stage's gradients are wrong: missing, scaled, or otherwise different."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from olmo_hybrid.checkpoint.errors import join_names
from olmo_hybrid.parity.checks.gradient_sketch import GradientDifference
from olmo_hybrid.parity.results import Diagnosis, Finding

# The causes that say the most come first. Those after them may only follow from them.
_FIXES = {
    "frozen parameter": "Let it require a gradient, as it does in the source.",
    "missing gradient": (
        "Look for detach(), .data or no_grad() on the way from there to the output, for a buffer "
        "that should be a parameter, and for tied weights that are only copies."
    ),
    "extra gradient": "Look for weights that are tied or trained here but not in the source.",
    "scaled gradient": "Look for a gradient hook or a custom backward that applies this factor.",
    "wrong gradient": (
        "Look for a custom backward, a gradient hook or a detach(). The first name is the nearest "
        "to the output, so start with what follows it."
    ),
}


def explain_gradients(
    layer: int | None,
    failing: Mapping[str, GradientDifference],
    frozen: Collection[str],
    rtol: float,
) -> tuple[list[Finding], Diagnosis]:
    """Return a finding for each wrong gradient of a stage, and their likeliest cause.

    Args:
        layer: The stage's layer, if it is one.
        failing: The wrong gradients by name, in the order of the backward pass.
        frozen: The candidate's weights that do not require a gradient.
        rtol: The relative tolerance.
    """
    names_by_problem: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, difference in failing.items():
        names_by_problem[_problem(difference, name in frozen, rtol)].append(name)
    problems = sorted(names_by_problem, key=lambda problem: list(_FIXES).index(problem[0]))

    findings = []
    for cause, description in problems:
        for name in names_by_problem[cause, description]:
            message = f"{name} {description}"
            if cause == "wrong gradient":
                message += f" (relative {failing[name].relative:.1e})"
            findings.append(Finding("gradients", layer, name, message))

    cause, description = problems[0]
    names = names_by_problem[cause, description]
    subject = names[0] if len(names) == 1 else f"each of {join_names(names, 4)}"
    return findings, Diagnosis(layer, cause, f"{subject} {description}", _FIXES[cause])


def _problem(difference: GradientDifference, is_frozen: bool, rtol: float) -> tuple[str, str]:
    """Return a key of `_FIXES`, and the words that follow the weight's name."""
    if is_frozen:
        return "frozen parameter", "is frozen, so it gets no gradient"
    if difference.squared_actual == 0:
        return "missing gradient", "gets no gradient"
    if difference.squared_expected == 0:
        return "extra gradient", "gets a gradient where the source's gets none"
    factor = difference.scale(rtol)
    if factor is not None:
        return "scaled gradient", f"gets {factor:.4g} times the source's gradient"
    return "wrong gradient", "gets a different gradient from the source's"
