"""Convert, check and push one step, resuming from its record. Any process can run this."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from olmo_hybrid.checkpoint.errors import Fatal, Occupied, Refusal, brief
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.staging import remove_output
from olmo_hybrid.convert import Plan
from olmo_hybrid.convert.exporting import export_destination, plan_export
from olmo_hybrid.convert.native.opening import open_source
from olmo_hybrid.convert.options import ConvertOptions
from olmo_hybrid.parity.checking import check_converted
from olmo_hybrid.parity.report.receipt import read_receipt

from .pushing import push
from .series_record import Record, states
from .step_list import Step


@dataclass(frozen=True)
class Job:
    step: Step
    out: Path
    options: ConvertOptions = field(repr=False)
    overwrite: bool
    repo_id: str | None
    branch: str
    public: bool
    delete_after_push: bool

    def result(self, status: str, message: str = "", **more: Any) -> "StepResult":
        step = self.step
        branch = self.branch if self.repo_id else None
        return StepResult(
            step.name,
            step.number,
            step.stage,
            str(step.source),
            status,
            message,
            branch,
            **more,
        )


@dataclass(frozen=True)
class StepResult:
    name: str
    step: int
    stage: str
    source: str
    status: str
    """'done', 'skipped' (finished earlier), 'failed' (parity) or 'error'."""
    message: str
    branch: str | None
    commit: str | None = None
    weights: str | None = None
    """A digest of the weight files."""
    notes: list[str] = field(default_factory=list)


class Attempt(NamedTuple):
    result: StepResult
    is_fatal: bool = False
    """Every other step would end in the same way."""
    changed_nothing: bool = False
    """It was refused for what the user asked, before anything was written."""


def run_step(job: Job, progress: Progress | None = None) -> Attempt:
    record = None
    try:
        record = Record.read(job.out, job.step.name)
        return Attempt(_run(job, record, progress))
    except Refusal as refusal:
        untouched = isinstance(refusal, Fatal | Occupied) and not (record and record.saved)
        return Attempt(job.result("error", str(refusal)), isinstance(refusal, Fatal), untouched)
    except Exception as error:
        # One step's surprise must not stop a thousand others.
        return Attempt(job.result("error", f"Unexpected {type(error).__name__}: {brief(error)}"))


def _run(job: Job, record: Record, progress: Progress | None) -> StepResult:
    export, target = job.out / job.step.name, f"{job.repo_id}@{job.branch}"
    checkpoint = open_source(job.step.source, job.options.config)
    plan = plan_export(checkpoint, job.options)
    checkpoint.check_files()
    work, stamp, status = _work(checkpoint, plan), checkpoint.saved.stamp(), "skipped"

    unchanged = record.work == work and stamp is not None and record.stamp == stamp
    not_needed = target in record.commits and job.delete_after_push
    if not (unchanged and (not_needed or record.vouches_for(export))):
        # A copy or a touch changes the stamp too, so only the values can tell.
        if not (record.work == work and plan.is_written_in(export, progress)):
            _export(job, record, checkpoint, plan, work, progress)
        if not record.vouches_for(export):
            status = "done"
            report = check_converted(checkpoint, export, progress)
            if not report.passed:
                return job.result("failed", report.verdict)
        record.finish(export, work, stamp, str(job.step.source), _weights(export))

    notes = list(plan.notes)
    if job.repo_id and target not in record.commits:
        status = "done"
        checkpoint.check_files()
        pushed = push(export, job.repo_id, revision=job.branch, public=job.public)
        record.commits[target] = pushed.commit
        notes += pushed.notes
        record.save()
    if job.delete_after_push and record.vouches_for(export):
        remove_output(export)
    commit = record.commits.get(target)
    return job.result(status, commit=commit, weights=record.weights, notes=notes)


def _export(
    job: Job,
    record: Record,
    checkpoint: Checkpoint,
    plan: Plan,
    work: str,
    progress: Progress | None,
) -> None:
    export, source = job.out / job.step.name, str(job.step.source)
    objection = record.objection(export, source, work, checkpoint.identity())
    if objection and not job.overwrite:
        raise Occupied(f"{export} {objection}. Choose another output folder, or pass --overwrite.")

    def claim(draft: Path) -> None:
        # Before the move, so that a kill at any moment leaves an export that is known as ours.
        record.claim(states(draft), states(export), source)

    plan.write(export_destination(export, checkpoint, overwrite=True), progress, claim)


def _work(checkpoint: Checkpoint, plan: Plan) -> str:
    # The small files hold the effect of every option but the sharding, which the names show.
    digest = hashlib.sha256(to_json([checkpoint.identity(), plan.files]))
    for data in plan.documents.values():
        digest.update(data)
    return digest.hexdigest()


def _weights(export: Path) -> str:
    hashes = (read_receipt(export) or {})["files"]
    weights = [digest for name, digest in hashes.items() if name.endswith(".safetensors")]
    return hashlib.sha256(to_json(weights)).hexdigest()
