"""`series`: convert, check and push many steps, as they are or as training saves them."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.native.platforms import require_olmo_core
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.places import Location, Place, local_path
from olmo_hybrid.checkpoint.storage.staging import local_output
from olmo_hybrid.convert.exporting import read_options
from olmo_hybrid.convert.hf.files import check_report_path
from olmo_hybrid.convert.options import (
    DEFAULT_DTYPE,
    DEFAULT_SHARD_SIZE,
    ConvertOptions,
    from_arguments,
)
from olmo_hybrid.convert.usage.told import Told

from .release import Release
from .run.job import Job, Publishing
from .run.ledger import Ledger
from .run.record import orphans
from .run.steps import Step, find_steps, in_training_order
from .run.summary import SUMMARY, SeriesResult, StepResult
from .run.watch import Watch, unfinished
from .run.workers import run_here, run_on_cluster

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
    check_report_path(json)

    publishing = Publishing(push, public, delete_after_push, release) if push is not None else None
    work = Ledger(
        Job(Step(Place(run), 0), folder, chosen, overwrite, publishing, is_watched=watch),
        branch,
        main,
        partial(run_on_cluster, address=scheduler)
        if scheduler
        else partial(run_here, progress=progress),
        [path for path in (folder / SUMMARY, json) if path],
        on_step,
    )
    find = partial(
        find_steps,
        run,
        [steps] if isinstance(steps, str) else steps,
        stages,
        config=config,
        growing=watch,
    )
    found = find()
    # What would fail at every step is refused now, not when training has saved the first.
    work.jobs(found or [Step(Place(local_path(run).resolve() / "step0"), 0)])
    if push and not scheduler:
        from .client import require_token

        require_token()
    if not watch:
        work.run(found, in_training_order(found)[-1])
        return work.conclude()
    read_options(chosen, Told())
    _follow(work, Watch(find, config, idle_timeout or math.inf), Place(run), resume=not steps)
    return work.conclude()


def _follow(work: Ledger, watch: Watch, run: Place, *, resume: bool) -> None:
    """With `resume`, first push what passed before a kill and has lost its source since."""
    _log.warning("Watching %s for finished steps.", run)
    with suppress(KeyboardInterrupt):
        if resume and work.usual.publishing and not run.is_url:
            work.run(orphans(work.usual.out, local_path(run)), None)
        for batch in watch.batches():
            work.run(batch, newest if (newest := watch.newest) in batch else None)
            for result in work.save().steps:
                if result.status == "error" and any(step.name == result.name for step in batch):
                    watch.retry_later(result.name)
        if not (work.attempts or run.is_url or local_path(run).exists()):
            raise Refusal(f"{run} never appeared. Check the path.")
    for step in watch.steps:
        if step.name not in work.attempts:
            work.notes.append(unfinished(step))
        elif work.attempts[step.name] is None:
            work.notes.append(f"{step.name} was interrupted. Run again to finish it.")
