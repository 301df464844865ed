"""The name of each step's branch on the Hub."""

import re
from collections import Counter
from dataclasses import replace

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.storage.downloads import is_repo_id
from olmo_hybrid.hub.run.steps import Step, Warn, number_in_path

MAIN = "main"

_NAME_PART = r"\w(?:[\w.-]{0,94}\w)?"
_BRANCH_NAME = re.compile(f"(?!refs/){_NAME_PART}(?:/{_NAME_PART})*", re.ASCII)
# git allows neither `..` nor a final `.lock`, and 40 hexadecimal digits would name a commit.
_RESERVED_NAME = re.compile(r"\.\.|\.lock$|^[0-9a-f]{40}$")


def check_names(repo_id: str, branch: str) -> None:
    """Refuse a repo id or a branch name that the Hub would not accept."""
    if not is_repo_id(repo_id):
        raise Refusal(
            "invalid_repo_id",
            f"'{shorten(repo_id)}' is not a repo id.",
            "Write it like my-org/my-model.",
        )
    if not _BRANCH_NAME.fullmatch(branch) or _RESERVED_NAME.search(branch):
        raise Refusal(
            "invalid_branch",
            f"'{shorten(branch)}' is not a branch name.",
            "Use letters, digits, '-', '_' and '.'.",
        )


def branch_name(template: str, step: Step) -> str:
    """Return a step's branch, by filling in the fields of the template that `--branch` gives."""
    values = {"name": step.name, "stage": step.stage, "step": str(step.number)}
    name = re.sub(r"\{(name|stage|step)\}", lambda found: values[found[1]], template)
    if "{" in name or "}" in name:
        raise Refusal(
            "invalid_option",
            f"--branch '{shorten(template)}' has an unknown field.",
            "Use {name}, {stage} and {step}.",
        )
    return name.strip("-_/")


def check_branches(repo_id: str, template: str, steps: list[Step], more_may_come: bool) -> None:
    """Refuse unless every step gets a valid branch of its own.

    Args:
        repo_id: The repo that the steps go to.
        template: The value of `--branch`.
        steps: The steps that are known now.
        more_may_come: Whether the run is being watched, so that later steps need branches too.
    """
    has_step_number = "{name}" in template or "{step}" in template
    counts = Counter(branch_name(template, step) for step in steps)
    for name, count in counts.items():
        check_names(repo_id, name)
        if count > 1 or (more_may_come and not has_step_number):
            raise Refusal(
                "shared_branch",
                f"Several steps would share the branch {name}.",
                "Put {name} in --branch.",
            )


def with_usable_branches(repo_id: str, template: str, steps: list[Step], warn: Warn) -> list[Step]:
    """Leave out each step whose branch name is invalid or taken, since a watch must not stop.

    Args:
        repo_id: The repo that the steps go to.
        template: The value of `--branch`.
        steps: The steps, in order. Of two with the same branch, the first is kept.
        warn: Called for each step that is left out.
    """
    step_of_branch: dict[str, Step] = {}
    for step in steps:
        name = branch_name(template, step)
        try:
            check_names(repo_id, name)
        except Refusal as refusal:
            warn(f"{step.source} is left out. {refusal}")
            continue
        if name in step_of_branch:
            owner = step_of_branch[name]
            warn(f"{step.name} is left out, because {owner.name} has the branch {name}.")
        else:
            step_of_branch[name] = step
    return list(step_of_branch.values())


def steps_with_number(
    number: int | None, step: Step, run_steps: list[Step], branches: list[str], template: str
) -> list[Step]:
    """Return the steps of a run that a receipt with this step number may belong to.

    A receipt names no stage, so there can be several. A step that was deleted, or is in another
    list, is found by the name of its branch.

    Args:
        number: The step number in the receipt.
        step: Any step of the run. A branch that names no numbered stage is of this step's stage.
        run_steps: The steps that the run has now.
        branches: The repo's branches.
        template: The value of `--branch`.
    """
    found = [other for other in run_steps if number_in_path(other.source) == number]
    if number is None:
        return found
    known_branches = {branch_name(template, other) for other in found}
    for branch in sorted(set(branches) - known_branches):
        numbered_stage = re.search(rf"(?i)(stage-?[0-9].*)[-_/]step{number}", branch)
        variant = re.search(rf"step{number}-(.+)", branch)
        as_named = replace(
            step,
            number=number,
            stage=numbered_stage[1] if numbered_stage else step.stage,
            variant=variant[1] if variant else "",
        )
        # What looks like a stage or a variant may also come from the template itself.
        without_either = replace(step, number=number, variant="")
        for candidate in (as_named, without_either):
            if branch_name(template, candidate) == branch:
                found.append(candidate)
                break
    return found
