"""The three stages that `series` takes each step through: convert, check and push.

Each stage skips what the step's state shows to be finished, so a rerun resumes.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from olmo_hybrid.checkpoint.errors import OutputExistsError, Refusal, shorten
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.folders import free_bytes
from olmo_hybrid.checkpoint.storage.staging import remove_output
from olmo_hybrid.convert.export import export_destination, plan_export
from olmo_hybrid.convert.source import open_model
from olmo_hybrid.convert.weights.plan import Plan
from olmo_hybrid.hub.push_export import Upload
from olmo_hybrid.hub.replacement import check_replaceable, later_step_on_main
from olmo_hybrid.hub.run.branches import MAIN
from olmo_hybrid.hub.run.state import file_stats, load_state, published_hashes
from olmo_hybrid.hub.run.steps import is_finished
from olmo_hybrid.hub.step_task import StepTask
from olmo_hybrid.parity.check_parity import check_converted
from olmo_hybrid.parity.hashing import file_states


def convert_step(task: StepTask, wait_for_earlier_steps: Callable[[], None]) -> None:
    """Write the step's export, unless it is already there or already pushed and deleted.

    Args:
        task: The step. It gets a `checkpoint` if the check stage has anything to do.
        wait_for_earlier_steps: Called if the disk is full, since pushing those may make room.
    """
    options = task.options
    with _errors_end_step(task):
        task.state = load_state(task.out, task.step.name)
        with _source_may_be_deleted(task):
            source = open_model(task.step.source, only="native", config=options.config)
            checkpoint = source.checkpoint
            plan = plan_export(source, options)
            task.notes = plan.notes
            checkpoint.check_files()
            task.work = _work_digest(checkpoint, plan)
            task.stamp = checkpoint.saved.stamp()
            if _is_up_to_date(task):
                return

            if free_bytes(task.out) < plan.nbytes:
                wait_for_earlier_steps()
            task.checkpoint = checkpoint
            task.download_cache.enter_context(checkpoint.saved.read_once(task.export, plan.nbytes))
            # A copy or a touch changes the stamp too, so only the weights' values can tell.
            if task.state.work == task.work and plan.is_written_in(task.export, options.progress):
                return
            _write_export(task, checkpoint, plan)


def check_step(task: StepTask) -> None:
    """Run parity on the step's export, unless it has already passed."""
    if task.checkpoint is None:
        return
    with _errors_end_step(task), _source_may_be_deleted(task):
        if not task.state.has_passed(task.export):
            task.status = "done"
            task.checked_files = file_states(task.export)
            report = check_converted(task.checkpoint, task.export, task.options.progress)
            if not report.passed:
                task.end("failed", report.verdict)
                return
        task.close_checkpoint()
        task.state.mark_passed(task.export, task.source, task.work, task.stamp)
        task.save_state()


def push_step(task: StepTask) -> None:
    """Push the export to the branches that lack it, delete it if asked, and end the step."""
    if task.result is not None:
        return
    with _errors_end_step(task):
        commit = None
        if task.branches:
            _push_where_missing(task)
            if task.options.delete_after_push and task.state.may_delete(task.export):
                # A push can take hours. A branch that was looked at before it may have changed.
                if task.status == "done":
                    _push_where_missing(task)
                remove_output(task.export)
            commit = task.state.commits[f"{task.repo_id}@{task.branches[0]}"]
        task.end(task.status, commit=commit, weights=task.state.weights, notes=task.notes)


@contextmanager
def _errors_end_step(task: StepTask) -> Iterator[None]:
    """Turn any error into the step's result, so that one step cannot stop a thousand others."""
    try:
        yield
    except Refusal as refusal:
        task.end_with_error(refusal)
    except Exception as error:
        cause = f"Unexpected {type(error).__name__}: {shorten(error)}"
        task.end_with_error(Refusal("unexpected_error", cause, "Run the command again."))


@contextmanager
def _source_may_be_deleted(task: StepTask) -> Iterator[None]:
    """With `--watch`, handle the error that comes when the trainer deletes the step's checkpoint.

    An export that has already passed is still pushed. Otherwise the step ends as 'gone'.
    """
    try:
        yield
    except (Refusal, OSError):
        task.close_checkpoint()
        is_watched = task.options.watch and not task.step.source.is_url
        if not is_watched or is_finished(task.step, task.options.config):
            raise
        state = task.state
        has_passed = state.has_passed(task.export) or _is_pushed_and_partly_deleted(task)
        if has_passed and state.source == task.source:
            return
        # Our own unchecked export is of no use now, because nothing could ever verify it.
        if state.written and file_stats(task.export) == state.written[0]:
            remove_output(task.export)
        task.end("gone", "It was deleted before it could be checked.")


def _work_digest(checkpoint: Checkpoint, plan: Plan) -> str:
    """Return a digest that changes with the checkpoint's identity and with any option."""
    # The small files show the effect of every option but the shard size, which the names show.
    digest = hashlib.sha256(to_json([checkpoint.identity, plan.files]))
    for data in plan.documents.values():
        digest.update(data)
    return digest.hexdigest()


def _is_up_to_date(task: StepTask) -> bool:
    """Return whether this very checkpoint has passed with these options, and needs no export."""
    state = task.state
    if state.work != task.work or task.stamp is None or state.stamp != task.stamp:
        return False
    if state.has_passed(task.export):
        return True
    return task.options.delete_after_push and not _unpushed_branches(task)


def _write_export(task: StepTask, checkpoint: Checkpoint, plan: Plan) -> None:
    export = task.export
    if not task.options.overwrite:
        reason = task.state.reason_to_keep(export, task.source, task.work, checkpoint.identity)
        if reason:
            raise OutputExistsError(
                "output_exists",
                f"{export} {reason}.",
                "Choose another output folder, or pass --overwrite.",
            )

    def before_move(draft: Path) -> None:
        # Saving the state first means that a kill at any moment leaves an export known as ours.
        task.state.mark_written(file_stats(draft), file_stats(export), task.source)
        task.save_state()

    destination = export_destination(export, checkpoint, overwrite=True)
    plan.write(destination, task.options.progress, before_move)


def _push_where_missing(task: StepTask) -> None:
    branches = _unpushed_branches(task)
    if not branches:
        return
    upload = Upload(task.export, task.card_settings, checked_files=task.checked_files)
    for branch in branches:
        if not task.options.overwrite:
            check_replaceable(task, branch)
        pushed = upload.send(task.repo_id, branch, public=task.options.public)
        target = f"{task.repo_id}@{branch}"
        task.state.mark_pushed(task.export, target, pushed.commit, task.card_settings.digest)
        task.save_state()
        task.status = "done"
        task.notes += pushed.notes


def _unpushed_branches(task: StepTask) -> list[str]:
    """Return the branches that should have this step, and do not."""
    branches = [branch for branch in task.branches if not _is_pushed(task, branch)]
    if MAIN in branches and task.branches[0] != MAIN and not task.options.overwrite:
        later_step = later_step_on_main(task)
        if later_step is not None:
            branches.remove(MAIN)
            note = (
                f"main keeps {later_step.name}, which is later than {task.step.name}. "
                "Pass --overwrite to put an earlier step there."
            )
            if note not in task.notes:
                task.notes.append(note)
    return branches


def _is_pushed(task: StepTask, branch: str) -> bool:
    """Return whether a branch has this step. The Hub is asked only where the state may mislead."""
    state = task.state
    target = f"{task.repo_id}@{branch}"
    if state.commits.get(target) is None:
        return False
    if not task.card_settings.is_applied(state.releases.get(target)):
        return False

    # A deletion cannot be undone. Main passes from step to step, and --overwrite asks to take a
    # branch back from another step.
    will_delete = task.options.delete_after_push and state.may_delete(task.export)
    if not (will_delete or branch == MAIN or task.options.overwrite):
        return True
    hashes = published_hashes(task.export) if state.has_passed(task.export) else state.hashes
    return hashes is not None and task.open_branch(branch).has_exactly(hashes)


def _is_pushed_and_partly_deleted(task: StepTask) -> bool:
    if not task.options.delete_after_push:
        return False
    return task.state.may_delete(task.export) and not _unpushed_branches(task)
