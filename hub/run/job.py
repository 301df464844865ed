"""Convert, check and push one step, resuming from its record. Any process can run this."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from olmo_hybrid.checkpoint.errors import FatalError, OutputExistsError, Refusal, shorten
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.step import Checkpoint, nested_value
from olmo_hybrid.checkpoint.parallel import Progress, Turn, delegated
from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.folders import free_bytes
from olmo_hybrid.checkpoint.storage.staging import remove_output
from olmo_hybrid.convert import Plan
from olmo_hybrid.convert.export import export_destination, plan_export
from olmo_hybrid.convert.native.opening import open_source
from olmo_hybrid.convert.options import ConvertOptions
from olmo_hybrid.hub.push import Upload
from olmo_hybrid.hub.release import Release
from olmo_hybrid.hub.run.branches import branch_name, is_same_save, steps_with_number
from olmo_hybrid.hub.run.record import Record, file_hashes, states
from olmo_hybrid.hub.run.steps import Step, in_training_order, is_finished, stage_number
from olmo_hybrid.hub.run.summary import StepResult
from olmo_hybrid.parity.checking import check_converted
from olmo_hybrid.parity.report.receipt import FileStates, file_states, read_receipt

if TYPE_CHECKING:
    from olmo_hybrid.hub.client import Branch

MAIN = "main"
STAGES = 3
"""Converting, checking and pushing."""


@dataclass(frozen=True)
class Publishing:
    repo_id: str
    public: bool
    delete_after_push: bool
    release: Release
    branch: str
    """The template for the names of the branches."""

    def open(self, name: str) -> "Branch":
        from olmo_hybrid.hub.client import Branch

        return Branch(self.repo_id, name)


@dataclass(frozen=True)
class Job:
    step: Step
    out: Path
    options: ConvertOptions = field(repr=False)
    overwrite: bool
    publishing: Publishing | None = None
    branches: tuple[str, ...] = ()
    is_watched: bool = False
    """It was seen finished. If it is not any more, its trainer has deleted it."""
    run_steps: list[Step] = field(default_factory=list, repr=False)
    """For the step that goes on main: every step of the run, to tell which of them are later."""

    @property
    def export(self) -> Path:
        return self.out / self.step.name

    def is_gone(self) -> bool:
        is_local = not self.step.source.is_url
        return self.is_watched and is_local and not is_finished(self.step, self.options.config)

    def result(self, status: str, message: str = "", **more: Any) -> StepResult:
        step, branch = self.step, next(iter(self.branches), None)
        return StepResult(
            step.name, step.number, step.stage, str(step.source), status, message, branch, **more
        )


class Attempt(NamedTuple):
    result: StepResult
    is_fatal: bool = False
    """Every other step would end in the same way."""
    changed_nothing: bool = False
    """It was refused for what the user asked, before anything was written."""


def run_step(
    job: Job,
    progress: Progress | None = None,
    turn: Turn | None = None,
    checker: ThreadPoolExecutor | None = None,
) -> Attempt:
    """Convert, check and push one step. Parity runs on the thread of `checker`, if there is one."""
    record = None
    try:
        record = Record.read(job.out, job.step.name)
        return Attempt(_Work(job, record, progress, turn or Turn([]), checker).run())
    except Refusal as refusal:
        untouched = isinstance(refusal, FatalError | OutputExistsError) and not (
            record and record.saved
        )
        return Attempt(
            job.result("error", str(refusal)), isinstance(refusal, FatalError), untouched
        )
    except Exception as error:
        # One step's surprise must not stop a thousand others.
        return Attempt(job.result("error", f"Unexpected {type(error).__name__}: {shorten(error)}"))


@dataclass
class _Work:
    job: Job
    record: Record
    progress: Progress | None
    turn: Turn
    checker: ThreadPoolExecutor | None
    status: str = "skipped"
    notes: list[str] = field(default_factory=list)
    checked: FileStates | None = None

    def run(self) -> StepResult:
        job, record, export = self.job, self.record, self.job.export
        try:
            if verdict := self._make_export():
                return job.result("failed", verdict)
        except (Refusal, OSError):
            if not job.is_gone():
                raise
            has_passed = record.vouches_for(export) or self._is_pushed_and_half_deleted()
            if not (record.source == str(job.step.source) and has_passed):
                # Nothing could ever prove it.
                if states(export) in record.written[:1]:
                    remove_output(export)
                return job.result("gone", "It was deleted before it could be checked.")
        if not (publishing := job.publishing):
            return job.result(self.status, weights=record.weights, notes=self.notes)
        self.turn.advance(to=2)
        self._push(publishing)
        if publishing.delete_after_push and record.may_delete(export):
            # A push can take hours, in which a branch that was looked at before it may change.
            if self.status == "done":
                self._push(publishing)
            remove_output(export)
        commit = record.commits[f"{publishing.repo_id}@{job.branches[0]}"]
        return job.result(self.status, commit=commit, weights=record.weights, notes=self.notes)

    def _make_export(self) -> str | None:
        """Gives parity's verdict, if it fails."""
        job, record, export, progress = self.job, self.record, self.job.export, self.progress
        checkpoint = open_source(job.step.source, job.options.config)
        plan = plan_export(checkpoint, job.options)
        self.notes = plan.notes
        checkpoint.check_files()
        work, stamp = _work(checkpoint, plan), checkpoint.saved.stamp()
        if record.work == work and stamp is not None and record.stamp == stamp:
            deletes = job.publishing and job.publishing.delete_after_push
            if record.vouches_for(export) or (deletes and not self._unpushed()):
                return None
        if free_bytes(job.out) < plan.nbytes:
            # Pushing the steps ahead may make room.
            self.turn.wait_for_those_ahead()
        with checkpoint.saved.read_once(export, plan.nbytes):
            # A copy or a touch changes the stamp too, so only the values can tell.
            if not (record.work == work and plan.is_written_in(export, progress)):
                _export(job, record, checkpoint, plan, work, progress)
            if not record.vouches_for(export):
                self.turn.advance(to=1)
                self.status, self.checked = "done", file_states(export)
                check = partial(check_converted, checkpoint, export, progress)
                report = delegated(self.checker, check) if self.checker else check()
                if not report.passed:
                    return report.verdict
        record.finish(export, work, stamp, str(job.step.source))
        return None

    def _is_pushed_and_half_deleted(self) -> bool:
        deletes = self.job.publishing is not None and self.job.publishing.delete_after_push
        return deletes and self.record.may_delete(self.job.export) and not self._unpushed()

    def _push(self, publishing: Publishing) -> None:
        """Push the export to each of its branches that lacks it."""
        job, record = self.job, self.record
        branches = self._unpushed()
        if not branches:
            return
        upload = Upload(job.export, publishing.release, checked=self.checked)
        for branch in branches:
            if not job.overwrite:
                self._check_replaceable(publishing, branch)
            pushed = upload.send(publishing.repo_id, branch, public=publishing.public)
            target = f"{publishing.repo_id}@{branch}"
            record.commits[target] = pushed.commit
            record.releases[target] = publishing.release.digest
            record.hashes = file_hashes(job.export)
            record.save()
            self.status = "done"
            self.notes += pushed.notes

    def _unpushed(self) -> list[str]:
        """Return the branches that should have this step, and do not."""
        job, publishing = self.job, self.job.publishing
        assert publishing is not None
        branches = [name for name in job.branches if not self._is_pushed(publishing, name)]
        if MAIN in job.branches[1:] and MAIN in branches and not job.overwrite:
            on_main = _step_on_main(job, publishing)
            if on_main and _is_later(on_main, job):
                branches.remove(MAIN)
                note = (
                    f"main keeps {on_main.name}, which is later than {job.step.name}. "
                    "Pass --overwrite to put an earlier step there."
                )
                if note not in self.notes:
                    self.notes.append(note)
        return branches

    def _is_pushed(self, publishing: Publishing, branch: str) -> bool:
        record, export, target = self.record, self.job.export, f"{publishing.repo_id}@{branch}"
        if record.commits.get(target) is None:
            return False
        if publishing.release.digest not in ("", record.releases.get(target)):
            return False
        will_delete = publishing.delete_after_push and record.may_delete(export)
        # Main changes hands, and --overwrite asks to take a branch back from another step.
        if not (will_delete or branch == MAIN or self.job.overwrite):
            return True
        hashes = file_hashes(export) if record.vouches_for(export) else record.hashes
        return hashes is not None and publishing.open(branch).exists_with(hashes)

    def _check_replaceable(self, publishing: Publishing, name: str) -> None:
        """Refuse unless the branch holds no model, this step, or on main an earlier step."""
        job, branch = self.job, publishing.open(name)
        receipt = branch.receipt()
        if receipt is None:
            files = branch.outdated(())
            if not any(file == CONFIG or file.endswith((".safetensors", ".bin")) for file in files):
                return
        if is_same_save(receipt, read_receipt(job.export)) or self.record.has_exported(receipt):
            return
        if name == job.branches[0]:
            raise OutputExistsError(
                f"{publishing.repo_id}@{name} holds another model than {job.step.source}. "
                "Choose other names with --branch, or pass --overwrite to replace it."
            )
        on_main = _step_on_main(job, publishing)
        if on_main is None or _is_later(on_main, job):
            raise OutputExistsError(
                f"{job.step.name} is on its own branch, but {publishing.repo_id}@{MAIN} holds a "
                "model that is not known to be an earlier step of this run. Pass --overwrite to "
                "replace it, or drop --main."
            )


def _step_on_main(job: Job, publishing: Publishing) -> Step | None:
    """Return the step of this run that main holds, or None if it holds no known one."""
    main = publishing.open(MAIN)
    receipt = main.receipt()
    number = nested_value(receipt, "source", "step")
    if receipt is None or not isinstance(number, int | None):
        return None
    branches = main.retried(main.others)
    candidates = steps_with_number(number, job.step, job.run_steps, branches, publishing.branch)
    matching = [step for step in candidates if _is_receipt_of(step, receipt, job, publishing)]
    # Stages that share a branch name cannot be told apart, so a later one counts.
    later = [step for step in matching if _is_later(step, job)]
    return next(iter(later or matching), None)


def _is_receipt_of(step: Step, receipt: dict[str, Any], job: Job, publishing: Publishing) -> bool:
    """Compare it with the step's record, branch and source, since any of them may be gone."""
    if Record.read(job.out, step.name).has_exported(receipt):
        return True
    if is_same_save(receipt, publishing.open(branch_name(publishing.branch, step)).receipt()):
        return True
    try:
        identity = open_source(step.source, job.options.config).identity
    except Refusal:
        return False
    return bool(identity == nested_value(receipt, "source", "identity"))


def _is_later(step: Step, job: Job) -> bool:
    """Whether `step` comes after the job's. One of a stage that cannot be placed may."""
    if step.name == job.step.name:
        return False
    stage, own_stage = stage_number(step.stage), stage_number(job.step.stage)
    if stage is not None and own_stage is not None and stage != own_stage:
        return stage > own_stage
    names = [other.name for other in in_training_order([*job.run_steps, job.step, step])]
    return names.index(step.name) > names.index(job.step.name)


def _export(
    job: Job,
    record: Record,
    checkpoint: Checkpoint,
    plan: Plan,
    work: str,
    progress: Progress | None,
) -> None:
    export, source = job.export, str(job.step.source)
    objection = record.objection(export, source, work, checkpoint.identity)
    if objection and not job.overwrite:
        raise OutputExistsError(
            f"{export} {objection}. Choose another output folder, or pass --overwrite."
        )

    def claim(draft: Path) -> None:
        # Before the move, so that a kill at any moment leaves an export that is known as ours.
        record.claim(states(draft), states(export), source)

    plan.write(export_destination(export, checkpoint, overwrite=True), progress, claim)


def _work(checkpoint: Checkpoint, plan: Plan) -> str:
    # The small files hold the effect of every option but the sharding, which the names show.
    digest = hashlib.sha256(to_json([checkpoint.identity, plan.files]))
    for data in plan.documents.values():
        digest.update(data)
    return digest.hexdigest()
