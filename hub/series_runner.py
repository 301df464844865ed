"""`series`: convert, check and push many steps, here or on a Dask cluster."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, brief, listed
from olmo_hybrid.checkpoint.native.platforms import require_olmo_core
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.places import Location, Place
from olmo_hybrid.checkpoint.storage.staging import local_output, write_file
from olmo_hybrid.convert.options import (
    DEFAULT_DTYPE,
    DEFAULT_SHARD_SIZE,
    ConvertOptions,
    from_arguments,
)
from olmo_hybrid.parity.checking import check_report_path

from .pushing import check_names
from .series_step import Attempt, Job, StepResult, run_step
from .step_list import Step, find_steps

SUMMARY = "series.json"
SUMMARY_VERSION = 1
_CONNECT_SECONDS = 15


@dataclass(frozen=True)
class SeriesResult:
    steps: list[StepResult]

    @property
    def passed(self) -> bool:
        return all(step.status in ("done", "skipped") for step in self.steps)

    @property
    def warnings(self) -> list[str]:
        alike = defaultdict(list)
        for step in self.steps:
            if step.weights:
                alike[step.weights].append(step.name)
        twins = [
            f"{listed(names)} have identical weights." for names in alike.values() if len(names) > 1
        ]
        return twins + list(dict.fromkeys(note for step in self.steps for note in step.notes))

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": SUMMARY_VERSION,
            "passed": self.passed,
            "warnings": self.warnings,
        } | asdict(self)


def series(
    run: Location,
    out: Location,
    *,
    steps: Sequence[int | str] = (),
    stages: Sequence[str] = (),
    push: str | None = None,
    branch: str = "{name}",
    public: bool = False,
    delete_after_push: bool = False,
    overwrite: bool = False,
    scheduler: str | None = None,
    dtype: str = DEFAULT_DTYPE,
    tokenizer: Location | None = None,
    no_tokenizer: bool = False,
    chat_template: Location | None = None,
    eos_tokens: Sequence[str | int] = (),
    config: Location | None = None,
    max_sequence_length: int | None = None,
    trim_vocab: bool = False,
    max_shard_size: str | int = DEFAULT_SHARD_SIZE,
    custom_code: bool = False,
    json: Location | None = None,
    progress: Progress | None = None,
    on_step: Callable[[StepResult], None] | None = None,
) -> SeriesResult:
    """Export every step of a run to `out`, and with `push` to a branch each of that repo.

    A bad step is named in the result and stops nothing. A bad option, or a Hub that denies the
    push, raises `Refusal` at once. The options from `dtype` on are those of `convert`.
    """
    require_olmo_core()
    # Workers have their own current directories.
    config, tokenizer, chat_template = (
        os.path.abspath(path) if path and os.path.exists(path) else path
        for path in (config, tokenizer, chat_template)
    )
    chosen, folder = from_arguments(ConvertOptions, locals()), local_output(out)
    jobs = [
        Job(
            step,
            folder,
            chosen,
            overwrite,
            push,
            _branch_name(branch, step),
            public,
            delete_after_push,
        )
        for step in find_steps(run, steps, stages)
    ]
    _check_jobs(jobs, folder, needs_token=scheduler is None)

    check_report_path(json)

    attempts: dict[str, Attempt] = {}
    running = (
        _on_cluster(jobs, scheduler) if scheduler else (run_step(job, progress) for job in jobs)
    )
    with closing(running):
        for attempt in running:
            attempts[attempt.result.name] = attempt
            if on_step and not attempt.is_fatal:
                on_step(attempt.result)
            if attempt.is_fatal:
                break
    refused = attempt.is_fatal and attempt.changed_nothing
    if all(
        a.changed_nothing or (refused and a.result.status == "error") for a in attempts.values()
    ):
        raise Refusal(attempt.result.message)
    names = (job.step.name for job in jobs)
    summary = SeriesResult([attempts[name].result for name in names if name in attempts])
    for path in filter(None, (folder / SUMMARY, json)):
        write_file(path, to_json(summary.to_dict()))
    if attempt.is_fatal:
        raise Refusal(f"Stopped at {attempt.result.name}. {attempt.result.message}")
    return summary


def _branch_name(template: str, step: Step) -> str:
    values = {"name": step.name, "stage": step.stage, "step": str(step.number)}
    name = re.sub(r"\{(name|stage|step)\}", lambda found: values[found[1]], template)
    if re.search("[{}]", name):
        raise Refusal(
            f"--branch '{brief(template)}' has an unknown field. Use {{name}}, "
            f"{{stage}} and {{step}}."
        )
    return name.strip("-_/")


def _check_jobs(jobs: list[Job], folder: Path, *, needs_token: bool) -> None:
    """Refuse now what would otherwise fail at every step."""
    if folder.exists() and not folder.is_dir():
        raise Refusal(f"{folder} is a file. Choose a folder for the exports.")
    if any(Path(job.step.source) == folder / job.step.name for job in jobs):
        raise Refusal(f"{folder} holds the run's own steps. Choose another output folder.")
    if (repo_id := jobs[0].repo_id) is None:
        if jobs[0].delete_after_push or jobs[0].public:
            raise Refusal("--delete-after-push and --public need --push. Add it, or drop them.")
        return
    for name, count in Counter(job.branch for job in jobs).items():
        check_names(repo_id, name)
        if count > 1:
            raise Refusal(f"{count} steps would share the branch {name}. Put {{name}} in --branch.")
    if needs_token:
        from .client import require_token

        require_token()


def _on_cluster(jobs: list[Job], address: str) -> Generator[Attempt, None, None]:
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise Refusal(
            "--scheduler needs Dask. Install the package with its `dask` extra."
        ) from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError):
        raise Refusal(
            f"No Dask scheduler answers at {Place(address)}. Check the address."
        ) from None
    with client:
        futures = {client.submit(run_step, job, pure=False): job for job in jobs}
        for future in as_completed(futures, loop=client.loop):
            try:
                yield future.result()
            except Exception as error:
                message = (
                    f"The cluster could not run it ({type(error).__name__}: {brief(error)}). "
                    "Run again."
                )
                yield Attempt(futures[future].result("error", message))
