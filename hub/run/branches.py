"""Name each step's branch, and tell which step a branch on the Hub holds."""

import re
from dataclasses import replace
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.native.step import nested_value
from olmo_hybrid.hub.run.steps import Step, number_in_path


def branch_name(template: str, step: Step) -> str:
    """Fill in the fields of `--branch`."""
    values = {"name": step.name, "stage": step.stage, "step": str(step.number)}
    name = re.sub(r"\{(name|stage|step)\}", lambda found: values[found[1]], template)
    if re.search("[{}]", name):
        raise Refusal(
            f"--branch '{shorten(template)}' has an unknown field. Use {{name}}, "
            f"{{stage}} and {{step}}."
        )
    return name.strip("-_/")


def is_same_save(receipt: dict[str, Any] | None, other: dict[str, Any] | None) -> bool:
    """Whether two receipts are of one checkpoint, whatever options it was converted with."""
    if nested_value(receipt, "source", "identity") is None:
        return False
    return all(
        nested_value(receipt, "source", key) == nested_value(other, "source", key)
        for key in ("identity", "step")
    )


def steps_with_number(
    number: int | None, step: Step, run_steps: list[Step], branches: list[str], template: str
) -> list[Step]:
    """Return the steps of a run that a receipt with this step number may be of.

    A receipt names no stage, so there can be several. One that is not in `run_steps`, because it
    was deleted or is in another list, is found by its name among the repo's `branches`. It is of
    a numbered stage, or of the same stage as `step`.
    """
    found = [other for other in run_steps if number_in_path(other.source) == number]
    if number is None:
        return found
    listed_branches = {branch_name(template, other) for other in found}
    for branch in sorted(set(branches) - listed_branches):
        numbered_stage = re.search(rf"(?i)(stage-?[0-9].*)[-_/]step{number}", branch)
        variant = re.search(rf"step{number}-(.+)", branch)
        named = replace(
            step,
            number=number,
            stage=numbered_stage[1] if numbered_stage else step.stage,
            variant=variant[1] if variant else "",
        )
        # The template may itself supply what looks like a stage or a variant.
        for other in (named, replace(step, number=number, variant="")):
            if branch_name(template, other) == branch:
                found.append(other)
                break
    return found
