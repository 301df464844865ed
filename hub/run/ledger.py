"""Hand steps to the workers, and keep count of what comes of them."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from olmo_hybrid.checkpoint.errors import FatalError, Refusal
from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.checkpoint.storage.staging import write_file
from olmo_hybrid.hub.push import check_names
from olmo_hybrid.hub.run.branches import branch_name
from olmo_hybrid.hub.run.index import list_steps_on_main
from olmo_hybrid.hub.run.job import MAIN, Attempt, Job
from olmo_hybrid.hub.run.steps import Step, Warn
from olmo_hybrid.hub.run.summary import SeriesResult, SeriesStoppedError, StepResult
from olmo_hybrid.hub.run.workers import Report


@dataclass
class Ledger:
    usual: Job
    main: bool
    workers: Callable[[list[Job], Report], None]
    summaries: list[Location]
    on_step: Callable[[StepResult], None] | None
    notes: list[str] = field(default_factory=list)
    attempts: dict[str, Attempt | None] = field(default_factory=dict)
    """In the order of the steps. None until one has ended."""
    run_steps: list[Step] = field(default_factory=list)
    """Every step of the run, whether or not it was asked for."""

    def jobs(self, steps: list[Step], last: Step | None = None) -> list[Job]:
        jobs = [replace(self.usual, step=step) for step in steps]
        if any(Path(job.step.source) == job.export for job in jobs):
            raise Refusal(
                f"{self.usual.out} holds the run's own steps. Choose another output folder."
            )
        if (publishing := self.usual.publishing) is None:
            return jobs
        names = [branch_name(publishing.branch, step) for step in steps]
        has_number = re.search("{(name|step)}", publishing.branch)
        for name, count in Counter(names).items():
            check_names(publishing.repo_id, name)
            if count > 1 or (self.usual.is_watched and not has_number):
                raise Refusal(
                    f"Several steps would share the branch {name}. Put {{name}} in --branch."
                )
        for index, name in enumerate(names):
            job = replace(jobs[index], branches=(name,))
            if self.main and job.step == last and name != MAIN:
                job = replace(job, branches=(name, MAIN), run_steps=self.run_steps)
            jobs[index] = job
        return jobs

    def with_usable_branches(self, steps: list[Step], warn: Warn) -> list[Step]:
        """Leave out each step whose branch name is invalid or taken, since a watch must go on."""
        if (publishing := self.usual.publishing) is None:
            return steps
        by_branch: dict[str, Step] = {}
        for step in steps:
            name = branch_name(publishing.branch, step)
            try:
                check_names(publishing.repo_id, name)
            except Refusal as refusal:
                warn(f"{step.source} is not taken. {refusal}")
                continue
            if (other := by_branch.setdefault(name, step)) is not step:
                warn(f"{step.name} is not taken, since {other.name} has the branch {name}.")
        return list(by_branch.values())

    def run(self, steps: list[Step], last: Step | None) -> None:
        jobs = self.jobs(steps, last)
        self.attempts = (
            dict.fromkeys([*self.attempts, *(step.name for step in steps)]) | self.attempts
        )
        self.workers(jobs, self._report)
        results = self._ended()
        if self.main and last and results[last.name].status not in ("done", "skipped"):
            self.notes.append(f"{last.name} did not reach the Hub, so main was not given it.")
        pushed = [result.branch for result in results.values() if result.commit and result.branch]
        if self.usual.publishing and pushed and MAIN not in pushed:
            try:
                list_steps_on_main(self.usual.publishing, self.usual.out, pushed)
            except Refusal as refusal:
                self.notes.append(f"The card on main does not list every step. {refusal}")

    def save(self) -> SeriesResult:
        summary = SeriesResult(list(self._ended().values()), list(dict.fromkeys(self.notes)))
        for path in self.summaries:
            write_file(path, to_json(summary.to_dict()))
        return summary

    def conclude(self) -> SeriesResult:
        ended = list(filter(None, self.attempts.values()))
        if ended and all(attempt.changed_nothing for attempt in ended):
            raise Refusal(ended[-1].result.message)
        return self.save()

    def _ended(self) -> dict[str, StepResult]:
        return {name: attempt.result for name, attempt in self.attempts.items() if attempt}

    def _report(self, attempt: Attempt) -> None:
        result, earlier = attempt.result, self.attempts[attempt.result.name]
        # A watched step is looked at again whenever its folder is touched.
        was_fine = earlier and earlier.result.status in ("done", "skipped")
        if was_fine and result.status in ("skipped", "gone"):
            return
        self.attempts[result.name] = attempt
        if attempt.is_fatal:
            if attempt.changed_nothing and all(r.status == "error" for r in self._ended().values()):
                raise FatalError(result.message)
            raise SeriesStoppedError(f"Stopped at {result.name}. {result.message}", self.save())
        if self.on_step:
            self.on_step(result)
