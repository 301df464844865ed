"""Convert, check and push one step, resuming from its record. Any process can run this."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from olmo_hybrid.checkpoint.errors import Fatal, Occupied, Refusal, brief
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.checkpoint.parallel import Progress, Turn, delegated
from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.folders import free_bytes
from olmo_hybrid.checkpoint.storage.staging import remove_output
from olmo_hybrid.convert import Plan
from olmo_hybrid.convert.exporting import export_destination, plan_export
from olmo_hybrid.convert.native.opening import open_source
from olmo_hybrid.convert.options import ConvertOptions
from olmo_hybrid.parity.checking import check_converted
from olmo_hybrid.parity.report.receipt import FileStates, file_states, read_receipt

from ..pushing import Upload
from ..release import Release
from .record import Record, states
from .steps import Step, is_finished
from .summary import StepResult

if TYPE_CHECKING:
    from ..client import Branch

MAIN = "main"
STAGES = 3
"""Converting, checking and pushing."""
# torch gives each thread that calls it a team of its own, and several teams slow each other down.
_CHECKER = ThreadPoolExecutor(1)


@dataclass(frozen=True)
class Publishing:
    repo_id: str
    public: bool
    delete_after_push: bool
    release: Release

    def open(self, name: str) -> "Branch":
        from ..client import Branch

        branch = Branch(self.repo_id, name)
        if "/" not in self.repo_id:
            # This finds the user's namespace.
            branch.create_repo(public=self.public)
        return branch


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


def run_step(job: Job, progress: Progress | None = None, turn: Turn | None = None) -> Attempt:
    record = None
    try:
        record = Record.read(job.out, job.step.name)
        return Attempt(_Work(job, record, progress, turn or Turn([])).run())
    except Refusal as refusal:
        untouched = isinstance(refusal, Fatal | Occupied) and not (record and record.saved)
        return Attempt(job.result("error", str(refusal)), isinstance(refusal, Fatal), untouched)
    except Exception as error:
        # One step's surprise must not stop a thousand others.
        return Attempt(job.result("error", f"Unexpected {type(error).__name__}: {brief(error)}"))


@dataclass
class _Work:
    job: Job
    record: Record
    progress: Progress | None
    turn: Turn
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
            if not (record.source == str(job.step.source) and record.vouches_for(export)):
                # Nothing could ever prove it.
                if states(export) in record.written[:1]:
                    remove_output(export)
                return job.result("gone", "It was deleted before it could be checked.")
        if not (publishing := job.publishing):
            return job.result(self.status, weights=record.weights, notes=self.notes)
        self.turn.advance(to=2)
        if branches := self._unpushed():
            upload = Upload(export, publishing.release, checked=self.checked)
            for branch in branches:
                pushed = upload.send(publishing.repo_id, branch, public=publishing.public)
                record.commits[target := f"{publishing.repo_id}@{branch}"] = pushed.commit
                record.releases[target], self.status = publishing.release.digest, "done"
                self.notes += pushed.notes
                record.save()
        if publishing.delete_after_push and record.vouches_for(export):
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
                if not (report := delegated(_CHECKER, check)).passed:
                    return report.verdict
        record.finish(export, work, stamp, str(job.step.source), _weights(export))
        return None

    def _unpushed(self) -> list[str]:
        publishing = self.job.publishing
        assert publishing is not None
        repo_id, digest = publishing.repo_id, publishing.release.digest

        def is_pushed(branch: str) -> bool:
            commit = self.record.commits.get(target := f"{repo_id}@{branch}")
            if commit is None or digest not in ("", self.record.releases.get(target)):
                return False
            if branch != MAIN:
                return True
            # Another step may have gone there since.
            main = publishing.open(MAIN)
            return main.retried(lambda: main.commit_of(MAIN)) == commit

        return [branch for branch in self.job.branches if not is_pushed(branch)]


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
        raise Occupied(f"{export} {objection}. Choose another output folder, or pass --overwrite.")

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


def _weights(export: Path) -> str:
    hashes = (read_receipt(export) or {})["files"]
    weights = [digest for name, digest in hashes.items() if name.endswith(".safetensors")]
    return hashlib.sha256(to_json(weights)).hexdigest()
