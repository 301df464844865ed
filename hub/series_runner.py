"""`series`: convert, check and push the steps of a training run.

This file chooses the steps and collects their results. `pipeline.py` takes the steps through the
three stages in `stages.py`, and `run/state.py` stores what has been done for each.
"""

import logging
import os
from dataclasses import replace
from pathlib import Path

from olmo_hybrid.checkpoint.errors import FatalError, Refusal
from olmo_hybrid.checkpoint.native.platforms import require_olmo_core
from olmo_hybrid.checkpoint.options import keyword_options
from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path
from olmo_hybrid.checkpoint.storage.result_files import check_result_path
from olmo_hybrid.checkpoint.storage.staging import local_output, write_file
from olmo_hybrid.convert.metadata.export_metadata import ExportMetadata, read_options
from olmo_hybrid.hub.card_settings import read_card_settings
from olmo_hybrid.hub.index_card import update_index_card
from olmo_hybrid.hub.options import SeriesOptions
from olmo_hybrid.hub.pipeline import run_locally, run_on_cluster
from olmo_hybrid.hub.run.branches import MAIN, branch_name, check_branches, with_usable_branches
from olmo_hybrid.hub.run.selection import find_steps, select_steps
from olmo_hybrid.hub.run.state import steps_with_deleted_source
from olmo_hybrid.hub.run.steps import Step, last_step
from olmo_hybrid.hub.run.summary import SUMMARY, SeriesResult, SeriesStoppedError, StepResult
from olmo_hybrid.hub.run.watch import RunWatcher, unfinished_message
from olmo_hybrid.hub.step_task import StepTask

_log = logging.getLogger("olmo_hybrid")


@keyword_options(SeriesOptions)
def series(run: Location, out: Location, options: SeriesOptions) -> SeriesResult:
    """Convert and check every step of a run. With `push`, upload each to a branch of that repo.

    A bad step is named in the result, and does not stop the others. A bad option, or a Hub that
    denies access, raises `Refusal` at once. With `watch`, it keeps running until Ctrl-C, or until
    nothing has been saved for `idle_timeout` seconds.

    Args:
        run: A folder of stepN folders, or a text or CSV list of paths or URLs.
        out: The folder that gets an export for each step, and the summary `series.json`.
    """
    require_olmo_core()
    runner = SeriesRunner(run, local_output(out), _with_absolute_paths(options))
    runner.check_options()
    steps = runner.find_steps()
    runner.check_before_starting(steps)
    if options.watch:
        runner.watch()
    else:
        last = last_step(steps)
        if options.main and last is None:
            raise Refusal(
                "only_backup_steps",
                "Only backups of steps were chosen, so none of them is the last step.",
                "Drop --main.",
            )
        runner.process(steps, last)
    return runner.finish()


class SeriesRunner:
    """One call of `series`: its arguments, and the steps that have ended so far."""

    def __init__(self, run: Location, out: Path, options: SeriesOptions) -> None:
        self.run = run
        self.out = out
        self.options = options
        self.card_settings = read_card_settings(options)
        self.run_steps: list[Step] = []
        """Every step of the run, whether or not it was asked for."""
        self.ended: dict[str, StepTask | None] = {}
        """The steps that were started, in order. A step has None until it has ended."""
        self.notes: list[str] = []
        self._warnings: set[str] = set()

    def check_options(self) -> None:
        """Refuse options that need `--push` without it, and outputs that would replace an input."""
        options = self.options
        needs_push = options.main or options.public or options.delete_after_push
        if options.push is None and (needs_push or self.card_settings.digest):
            raise Refusal(
                "missing_option",
                "--main, --public, --delete-after-push and the card's options need --push.",
                "Add it, or drop them.",
            )
        if self.out.exists() and not self.out.is_dir():
            raise Refusal(
                "unwritable_output", f"{self.out} is a file.", "Choose a folder for the exports."
            )
        inputs = [
            self.run,
            options.config,
            options.tokenizer,
            options.chat_template,
            options.card_template,
            options.license_file,
        ]
        check_result_path(options.json, [*inputs, self.out])
        try:
            check_result_path(self.out / SUMMARY, inputs)
        except Refusal:
            raise Refusal(
                "output_exists",
                f"The summary would replace {self.out / SUMMARY}, which is not an earlier summary.",
                "Move that file away, or choose another output folder.",
            ) from None

    def find_steps(self) -> list[Step]:
        """Return the steps that the run has now, and that `--steps` and `--stage` ask for."""
        options = self.options
        wanted = [options.steps] if isinstance(options.steps, str) else options.steps
        warn = self._warn_once if options.watch else None
        self.run_steps = find_steps(self.run, wanted, warn)
        return select_steps(self.run, self.run_steps, wanted, options.stages, options.config, warn)

    def check_before_starting(self, steps: list[Step]) -> None:
        """Refuse now what would fail at every step, and not when training has saved the first."""
        if self.options.watch:
            # A stray folder such as step200.bak must not keep a watch from starting again.
            steps = [step for step in steps if not step.variant]
            read_options(self.options, ExportMetadata())
        if not steps:
            steps = [Step(ParsedLocation(local_path(self.run).resolve() / "step0"), 0)]
        self._check_destinations(steps)
        if self.options.push is not None:
            self._check_with_hub(self.options.push)

    def process(self, steps: list[Step], last: Step | None) -> None:
        """Convert, check and push these steps. With `--main`, `last` also goes on main."""
        self._check_destinations(steps)
        tasks = [self._make_task(step, is_last=step == last) for step in steps]
        for step in steps:
            self.ended.setdefault(step.name, None)
        if self.options.scheduler:
            run_on_cluster(tasks, self._on_step_end, self.options.scheduler)
        else:
            run_locally(tasks, self._on_step_end)

        results = self._results()
        if self.options.main and last and not _has_succeeded(results[last.name]):
            self.notes.append(f"{last.name} did not reach the Hub, so it was not put on main.")
        pushed = [result.branch for result in results.values() if result.commit and result.branch]
        if self.options.push and pushed and MAIN not in pushed:
            try:
                update_index_card(self.options.push, self.card_settings, self.out, pushed)
            except Refusal as refusal:
                self.notes.append(f"The card on main does not list every step. {refusal}")

    def watch(self) -> None:
        """Process each step as training finishes it, until Ctrl-C or the idle timeout."""
        options = self.options
        run = ParsedLocation(self.run)
        watcher = RunWatcher(
            self._find_usable_steps, self._warn_once, options.config, options.idle_timeout
        )
        _log.warning("Watching %s for finished steps.", run)
        try:
            # An earlier watch may have been killed between a step's check and its push.
            if options.push is not None and not options.steps and not run.is_url:
                leftovers = steps_with_deleted_source(self.out, local_path(run))
                self.process(leftovers, last_step(leftovers))
            for steps in watcher.batches():
                newest = watcher.newest_step()
                self.process(steps, newest if newest in steps else None)
                self._save_summary()
                results = self._results()
                for step in steps:
                    if results[step.name].status == "error":
                        watcher.retry_later(step.name)
            if not (self.ended or run.is_url or local_path(run).exists()):
                raise Refusal("not_found", f"{run} never appeared.", "Check the path.")
        except KeyboardInterrupt:
            pass  # Ctrl-C is the usual way to end a watch.

        for step in watcher.steps:
            if step.name not in self.ended:
                self.notes.append(unfinished_message(step))
            elif self.ended[step.name] is None:
                self.notes.append(f"{step.name} was interrupted. Run again to finish it.")

    def finish(self) -> SeriesResult:
        """Write the summary and return it. If every step was refused, write nothing and raise."""
        tasks = [task for task in self.ended.values() if task is not None]
        if tasks and all(task.was_refused_before_writing for task in tasks):
            assert tasks[-1].error is not None
            raise tasks[-1].error
        return self._save_summary()

    def _check_destinations(self, steps: list[Step]) -> None:
        """Refuse unless each step has an export folder and a branch of its own."""
        if any(Path(step.source) == self.out / step.name for step in steps):
            raise Refusal(
                "output_overlaps_input",
                f"{self.out} holds the run's own steps.",
                "Choose another output folder.",
            )
        if self.options.push is not None:
            check_branches(self.options.push, self.options.branch, steps, self.options.watch)

    def _check_with_hub(self, repo_id: str) -> None:
        """Have the Hub check the card's options, and add the namespace to the repo's name."""
        from huggingface_hub import get_token

        from olmo_hybrid.hub.branch import check_card, full_repo_id, require_token

        if self.options.scheduler and "/" in repo_id and not get_token():
            # Only the workers are logged in. Each checks the card before it uploads.
            return
        require_token()
        repo_id = full_repo_id(repo_id)
        if self.card_settings.digest:
            check_card(repo_id, self.card_settings)
        self.options = replace(self.options, push=repo_id)

    def _find_usable_steps(self) -> list[Step]:
        steps = self.find_steps()
        if self.options.push is None:
            return steps
        return with_usable_branches(self.options.push, self.options.branch, steps, self._warn_once)

    def _make_task(self, step: Step, *, is_last: bool) -> StepTask:
        task = StepTask(step, self.out, self.options, self.card_settings)
        if self.options.push is not None:
            task.branches = [branch_name(self.options.branch, step)]
            if self.options.main and is_last and MAIN not in task.branches:
                task.branches.append(MAIN)
                task.run_steps = self.run_steps
        return task

    def _on_step_end(self, task: StepTask) -> None:
        """Keep a step's result. Raise if its error means that every other step would fail too."""
        result = task.result
        assert result is not None
        # A watched step is looked at again whenever its folder is touched. That is no news.
        earlier = self.ended[result.name]
        if earlier and _has_succeeded(earlier.result) and result.status in ("skipped", "gone"):
            return
        self.ended[result.name] = task

        error = task.error
        if isinstance(error, FatalError):
            are_all_errors = all(other.status == "error" for other in self._results().values())
            if task.was_refused_before_writing and are_all_errors:
                raise error
            cause = f"Stopped at {result.name}. {error.cause}"
            raise SeriesStoppedError(error.code, cause, error.next_step, self._save_summary())
        if self.options.on_step:
            self.options.on_step(result)

    def _results(self) -> dict[str, StepResult]:
        return {name: task.result for name, task in self.ended.items() if task and task.result}

    def _save_summary(self) -> SeriesResult:
        summary = SeriesResult(list(self._results().values()), list(dict.fromkeys(self.notes)))
        data = to_json(summary.to_dict())
        write_file(self.out / SUMMARY, data)
        if self.options.json:
            write_file(self.options.json, data)
        return summary

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            _log.warning("%s", message)


def _has_succeeded(result: StepResult | None) -> bool:
    return result is not None and result.status in ("done", "skipped")


def _with_absolute_paths(options: SeriesOptions) -> SeriesOptions:
    """Make the options' local paths absolute, since a Dask worker has its own current directory."""

    def absolute(location: Location | None) -> Location | None:
        if location and os.path.exists(location):
            return os.path.abspath(location)
        return location

    return replace(
        options,
        config=absolute(options.config),
        tokenizer=absolute(options.tokenizer),
        chat_template=absolute(options.chat_template),
    )
