"""Which models on the Hub `series` may replace without `--overwrite`."""

from olmo_hybrid.checkpoint.errors import OutputExistsError, Refusal
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.convert.source import open_model
from olmo_hybrid.hub.run.branches import MAIN, branch_name, steps_with_number
from olmo_hybrid.hub.run.state import load_state
from olmo_hybrid.hub.run.steps import Step, in_training_order, stage_number
from olmo_hybrid.hub.step_task import StepTask
from olmo_hybrid.parity.report.receipt import Receipt, load_receipt


def check_replaceable(task: StepTask, branch_to_push: str) -> None:
    """Refuse unless the branch holds no model or this step, or is main and holds an earlier step.

    Args:
        task: The step, whose export has passed.
        branch_to_push: One of the step's branches.
    """
    branch = task.open_branch(branch_to_push)
    receipt = branch.receipt()
    if receipt is None:
        files = branch.files_to_remove(kept=())
        if not any(file == CONFIG or file.endswith((".safetensors", ".bin")) for file in files):
            return
    if _is_same_checkpoint(receipt, load_receipt(task.export)) or task.state.has_exported(receipt):
        return
    if branch_to_push == task.branches[0]:
        raise OutputExistsError(
            "branch_has_other_model",
            f"{task.repo_id}@{branch_to_push} holds another model than {task.source}.",
            "Choose other names with --branch, or pass --overwrite to replace it.",
        )
    step_on_main = _step_on_main(task)
    if step_on_main is None or _is_later(step_on_main, task):
        raise OutputExistsError(
            "main_has_other_model",
            f"{task.step.name} is on its own branch, but {task.repo_id}@{MAIN} holds a model that "
            "is not known to be an earlier step of this run.",
            "Pass --overwrite to replace it, or drop --main.",
        )


def later_step_on_main(task: StepTask) -> Step | None:
    """Return the step that main holds if it comes after the task's step, and otherwise None."""
    step_on_main = _step_on_main(task)
    if step_on_main is not None and _is_later(step_on_main, task):
        return step_on_main
    return None


def _step_on_main(task: StepTask) -> Step | None:
    """Return the step of this run that main holds, or None if it holds no known one."""
    main = task.open_branch(MAIN)
    receipt = main.receipt()
    if receipt is None:
        return None
    branches = main.retried(main.other_branches)
    candidates = steps_with_number(
        receipt.source.step, task.step, task.run_steps, branches, task.options.branch
    )
    matching = [step for step in candidates if _is_receipt_of(step, receipt, task)]
    # Stages that share a branch name cannot be told apart, so a later one is the safe guess.
    for step in matching:
        if _is_later(step, task):
            return step
    return matching[0] if matching else None


def _is_receipt_of(step: Step, receipt: Receipt, task: StepTask) -> bool:
    """Compare a receipt with a step's state, branch and checkpoint. Any of them may be gone."""
    if load_state(task.out, step.name).has_exported(receipt):
        return True
    branch = task.open_branch(branch_name(task.options.branch, step))
    if _is_same_checkpoint(receipt, branch.receipt()):
        return True
    try:
        checkpoint = open_model(step.source, only="native", config=task.options.config).checkpoint
        return checkpoint.identity == receipt.source.identity
    except Refusal:
        return False


def _is_same_checkpoint(first: Receipt | None, second: Receipt | None) -> bool:
    """Return whether two receipts are of one checkpoint, whatever options it was converted with."""
    if first is None or second is None or first.source.identity is None:
        return False
    is_same_step = first.source.step == second.source.step
    return is_same_step and first.source.identity == second.source.identity


def _is_later(step: Step, task: StepTask) -> bool:
    """Return whether `step` comes after the task's step. An unknown stage counts as later."""
    if step.name == task.step.name:
        return False
    stage = stage_number(step.stage)
    own_stage = stage_number(task.step.stage)
    if stage is not None and own_stage is not None and stage != own_stage:
        return stage > own_stage
    names = [other.name for other in in_training_order([*task.run_steps, task.step, step])]
    return names.index(step.name) > names.index(task.step.name)
