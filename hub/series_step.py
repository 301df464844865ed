"""Convert, check and push one step, resuming from its record. Any process can run this."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from olmo_hybrid.checkpoint.documents import read_versioned, to_json
from olmo_hybrid.checkpoint.errors import Refusal, brief
from olmo_hybrid.checkpoint.folders import LocalFolder, public_name
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.source import open_checkpoint
from olmo_hybrid.checkpoint.staging import remove_output, write_file
from olmo_hybrid.convert.exporting import ConvertOptions, export_destination, plan_export
from olmo_hybrid.convert.model_files import RECEIPT
from olmo_hybrid.parity import parity
from olmo_hybrid.parity.receipt import file_states, read_receipt, receipt_fault

from .pushing import push
from .step_list import Step

RECORDS = ".series"
RECORD_VERSION = 1


@dataclass(frozen=True)
class Job:
    step: Step
    out: Path
    options: ConvertOptions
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
            public_name(step.source),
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


def run_step(job: Job, progress: Progress | None = None) -> StepResult:
    try:
        return _run(job, progress)
    except Refusal as refusal:
        return job.result("error", str(refusal))
    except Exception as error:
        # One step's surprise must not stop a thousand others.
        return job.result("error", f"Unexpected {type(error).__name__}: {brief(error)}")


def _run(job: Job, progress: Progress | None) -> StepResult:
    source, options, export = job.step.source, job.options, job.out / job.step.name
    records, file = LocalFolder(job.out / RECORDS), f"{job.step.name}.json"
    earlier = read_versioned(records, file, RECORD_VERSION)

    def save() -> None:
        write_file(records.path / file, to_json(record), follow_link=False)

    checkpoint = open_checkpoint(source, options.config)
    plan = plan_export(checkpoint, options)
    # The small files hold the effect of every option but the sharding, which the names show.
    digest = hashlib.sha256(to_json([checkpoint.identity(), plan.files]))
    for data in plan.documents.values():
        digest.update(data)
    record: dict[str, Any] = {"version": RECORD_VERSION, "work": digest.hexdigest(), "commits": {}}
    if earlier and earlier.get("work") == record["work"]:
        record |= earlier

    target, status = f"{job.repo_id}@{job.branch}", "skipped"
    published = target in record["commits"]
    if not (published and job.delete_after_push) and not _is_intact(export, record):
        status = "done"
        destination = export_destination(
            export, checkpoint, overwrite=job.overwrite or earlier is not None
        )
        save()
        checkpoint.check_files()
        plan.write(destination, progress)
        report = parity(
            source, export, config=options.config, tokenizer=options.tokenizer, progress=progress
        )
        if not report.passed:
            return job.result("failed", report.verdict)
        hashes = (read_receipt(export) or {})["files"]
        weights = [digest for name, digest in hashes.items() if name.endswith(".safetensors")]
        record |= {
            "weights": hashlib.sha256(to_json(weights)).hexdigest(),
            "files": _states(export),
        }
        save()
    notes = list(plan.notes)
    if job.repo_id and not published:
        status = "done"
        pushed = push(export, job.repo_id, revision=job.branch, public=job.public)
        record["commits"][target] = pushed.commit
        notes += pushed.notes
        save()
    if job.delete_after_push and _is_intact(export, record):
        remove_output(export, also=[RECEIPT])
    return job.result(
        status, commit=record["commits"].get(target), weights=record["weights"], notes=notes
    )


def _states(export: Path) -> dict[str, list[int]]:
    # Without the inode, which differs between machines that share a filesystem.
    return {name: list(state[1:]) for name, state in file_states(export).items()}


def _is_intact(export: Path, record: dict[str, Any]) -> bool:
    try:
        return record.get("files") == _states(export) and not receipt_fault(read_receipt(export))
    except Refusal:
        return False
