"""`series`: convert, check and push many steps, as they are or as training saves them."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.native.platforms import require_olmo_core
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path
from olmo_hybrid.checkpoint.storage.result_files import check_result_path
from olmo_hybrid.checkpoint.storage.staging import local_output
from olmo_hybrid.convert.export import read_options
from olmo_hybrid.convert.metadata.export_metadata import ExportMetadata
from olmo_hybrid.convert.options import (
    DEFAULT_DTYPE,
    DEFAULT_SHARD_SIZE,
    ConvertOptions,
    from_arguments,
)
from olmo_hybrid.hub.release import Release
from olmo_hybrid.hub.run.job import Job, Publishing
from olmo_hybrid.hub.run.ledger import Ledger
from olmo_hybrid.hub.run.record import orphans
from olmo_hybrid.hub.run.steps import Step, candidates_for_last, find_steps, select_steps
from olmo_hybrid.hub.run.summary import SUMMARY, SeriesResult, StepResult
from olmo_hybrid.hub.run.watch import Watch, unfinished
from olmo_hybrid.hub.run.workers import run_here, run_on_cluster

_log = logging.getLogger("olmo_hybrid")


def series(
    run: Location,
    out: Location,
    *,
    steps: Sequence[int | str] = (),
    stages: Sequence[str] = (),
    watch: bool = False,
    idle_timeout: float | None = None,
    push: str | None = None,
    branch: str = "{name}",
    main: bool = False,
    public: bool = False,
    delete_after_push: bool = False,
    license: str | None = None,
    base_model: str | Sequence[str] = (),
    tags: Sequence[str] = (),
    card_template: Location | None = None,
    license_file: Location | None = None,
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
    push, raises `Refusal` at once. With `watch` it goes on until Ctrl-C, or until nothing has been
    saved for `idle_timeout` seconds. The options from `dtype` on are those of `convert`.
    """
    require_olmo_core()
    # Workers have their own current directories.
    config, tokenizer, chat_template = (
        os.path.abspath(path) if path and os.path.exists(path) else path
        for path in (config, tokenizer, chat_template)
    )
    chosen, folder = from_arguments(ConvertOptions, locals()), local_output(out)
    release = Release.of(license, base_model, tags, card_template, license_file)
    if push is None and (main or public or delete_after_push or release.digest):
        raise Refusal(
            "--main, --public, --delete-after-push and the card's options need --push. "
            "Add it, or drop them."
        )
    if idle_timeout is not None and not (watch and idle_timeout > 0):
        raise Refusal("--idle-timeout needs --watch and a positive number of seconds. Mend that.")
    if folder.exists() and not folder.is_dir():
        raise Refusal(f"{folder} is a file. Choose a folder for the exports.")
    inputs = (run, config, tokenizer, chat_template, card_template, license_file)
    check_result_path(json, (*inputs, out))
    _check_summary_path(folder / SUMMARY, inputs)

    publishing = None
    if push is not None:
        publishing = Publishing(push, public, delete_after_push, release, branch)
    work = Ledger(
        Job(Step(ParsedLocation(run), 0), folder, chosen, overwrite, publishing, is_watched=watch),
        main,
        partial(run_on_cluster, address=scheduler)
        if scheduler
        else partial(run_here, progress=progress),
        [path for path in (folder / SUMMARY, json) if path],
        on_step,
    )
    wanted = [steps] if isinstance(steps, str) else steps

    @cache
    def warn_once(message: str) -> None:
        _log.warning("%s", message)

    def find() -> list[Step]:
        warn = warn_once if watch else None
        work.run_steps = find_steps(run, wanted, warn)
        return select_steps(run, work.run_steps, wanted, stages, config, warn)

    def find_usable() -> list[Step]:
        return work.with_usable_branches(find(), warn_once)

    found = find()
    # What would fail at every step is refused now, not when training has saved the first.
    if watch:
        # A stray folder such as step200.bak must not keep a watch from starting again.
        found = [step for step in found if not step.variant]
        read_options(chosen, ExportMetadata())
    work.jobs(found or [Step(ParsedLocation(local_path(run).resolve() / "step0"), 0)])
    if publishing:
        work.usual = replace(work.usual, publishing=_checked(publishing, bool(scheduler)))
    if watch:
        watching = Watch(find_usable, warn_once, config, idle_timeout or math.inf)
        _follow(work, watching, ParsedLocation(run), resume=not steps)
    else:
        last = next(iter(candidates_for_last(found)), None)
        if main and last is None:
            raise Refusal("Only backups of steps were chosen, so none is the last. Drop --main.")
        work.run(found, last)
    return work.conclude()


def _check_summary_path(path: Path, inputs: Sequence[Location | None]) -> None:
    try:
        check_result_path(path, inputs)
    except Refusal:
        raise Refusal(
            f"The summary would replace {path}, which is not an earlier summary. "
            "Move that away, or choose another output folder."
        ) from None


def _checked(publishing: Publishing, on_cluster: bool) -> Publishing:
    """Have the Hub check the card's options, and add the namespace to the repo's name."""
    from huggingface_hub import get_token

    from olmo_hybrid.hub.client import check_card, full_repo_id, require_token

    if on_cluster and "/" in publishing.repo_id and not get_token():
        # Only the workers are logged in. Each checks the card before it uploads.
        return publishing
    require_token()
    repo_id = full_repo_id(publishing.repo_id)
    if publishing.release.digest:
        check_card(repo_id, publishing.release)
    return replace(publishing, repo_id=repo_id)


def _follow(work: Ledger, watch: Watch, run: ParsedLocation, *, resume: bool) -> None:
    """With `resume`, first push what passed before a kill and has lost its source since."""
    _log.warning("Watching %s for finished steps.", run)
    with suppress(KeyboardInterrupt):
        if resume and work.usual.publishing and not run.is_url:
            left = orphans(work.usual.out, local_path(run))
            work.run(left, next(iter(candidates_for_last(left)), None))
        for batch in watch.batches():
            work.run(batch, newest if (newest := watch.newest) in batch else None)
            names = {step.name for step in batch}
            for result in work.save().steps:
                if result.status == "error" and result.name in names:
                    watch.retry_later(result.name)
        if not (work.attempts or run.is_url or local_path(run).exists()):
            raise Refusal(f"{run} never appeared. Check the path.")
    for step in watch.steps:
        if step.name not in work.attempts:
            work.notes.append(unfinished(step))
        elif work.attempts[step.name] is None:
            work.notes.append(f"{step.name} was interrupted. Run again to finish it.")
