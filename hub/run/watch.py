"""`series --watch`: follow a run as it trains, and yield its steps as they are finished."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.formats.dcp_writer import WEIGHTS_FOLDER
from olmo_hybrid.checkpoint.parallel import pause
from olmo_hybrid.checkpoint.storage.locations import Location, local_path
from olmo_hybrid.hub.run.steps import Step, Warn, candidates_for_last, is_finished

POLL_SECONDS = 2.0
REMOTE_POLL_SECONDS = 60.0
RETRY_SECONDS = 600.0
_WARN_UNFINISHED_SECONDS = 120.0
# A run may have a million shards, so the watch sleeps this many times as long as a scan took.
_SLEEP_PER_SCAN = 10
_SAVED_SUFFIXES = (".distcp", ".metadata", ".safetensors", ".pt", ".json")

_log = logging.getLogger("olmo_hybrid")


@dataclass
class _Observation:
    """What the watcher knows about a step since its files last changed."""

    files_hash: int | None
    changed_at: float
    is_taken: bool = False
    retry_at: float = math.inf
    has_warned: bool = False


class RunWatcher:
    """Scans a run again and again. A step is taken once it is finished and has stopped changing.

    Args:
        find_steps: Returns the steps that the run has now.
        warn: Called when `find_steps` fails. The watch then goes on with the steps that it knows.
        config: The value of `--config`.
        idle_timeout: The seconds without a change after which the watch ends, or None for never.
    """

    def __init__(
        self,
        find_steps: Callable[[], list[Step]],
        warn: Warn,
        config: Location | None,
        idle_timeout: float | None,
    ) -> None:
        self.steps: list[Step] = []
        """The steps that the run had at the last scan."""
        self._find_steps = find_steps
        self._warn = warn
        self._config = config
        self._idle_timeout = math.inf if idle_timeout is None else idle_timeout
        self._observations: dict[str, _Observation] = {}

    def batches(self) -> Iterator[list[Step]]:
        """Yield the steps that are ready, until nothing is saved or exported for the idle time."""
        last_export = time.monotonic()
        while True:
            scan_start = time.monotonic()
            try:
                self.steps = self._find_steps()
            except (Refusal, OSError) as error:
                self._warn(f"Still watching the steps found so far. {shorten(error, 500)}")
            now = time.monotonic()
            new_steps, steps_to_retry = self._scan(now)
            scan_seconds = time.monotonic() - scan_start
            if new_steps or steps_to_retry:
                yield steps_to_retry + new_steps
            if new_steps:
                last_export = time.monotonic()
                continue

            # A step that has just changed is scanned once more, however short the idle time is.
            last_change = max((seen.changed_at for seen in self._observations.values()), default=0)
            if last_change < now and now - max(last_export, last_change) >= self._idle_timeout:
                return
            is_remote = any(step.source.is_url for step in self.steps)
            poll_seconds = REMOTE_POLL_SECONDS if is_remote else POLL_SECONDS
            pause(min(max(poll_seconds, _SLEEP_PER_SCAN * scan_seconds), self._idle_timeout))

    def retry_later(self, name: str) -> None:
        """Yield the step of this name again after a while, since its error may be temporary."""
        if name in self._observations:
            self._observations[name].retry_at = time.monotonic() + RETRY_SECONDS

    def newest_step(self) -> Step | None:
        """Return the newest of the steps that were taken, not counting backups."""
        for step in candidates_for_last(self.steps):
            if self._observations[step.name].is_taken:
                return step
        return None

    def _scan(self, now: float) -> tuple[list[Step], list[Step]]:
        """Return the steps that are new or saved again, and the steps that are due for a retry."""
        new_steps = []
        steps_to_retry = []
        for step in self.steps:
            seen = self._observations.get(step.name)
            files_hash = _files_hash(step)
            if seen is None or files_hash != seen.files_hash:
                self._observations[step.name] = _Observation(files_hash, now)
            elif now >= seen.retry_at:
                seen.retry_at = math.inf
                steps_to_retry.append(step)
            elif seen.is_taken:
                continue
            elif is_finished(step, self._config):
                seen.is_taken = True
                new_steps.append(step)
            elif seen.has_warned or step.source.is_url:
                continue
            elif now - seen.changed_at > _WARN_UNFINISHED_SECONDS:
                seen.has_warned = True
                _log.warning("%s", unfinished_message(step))
        return new_steps, steps_to_retry


def unfinished_message(step: Step) -> str:
    """Return the warning for a step that the watch never took."""
    return f"{step.name} is not a finished save with a config.json, so it was not taken."


def _files_hash(step: Step) -> int | None:
    """Return a hash that changes whenever a local step's weights or config are written."""
    if step.source.is_url:
        return None
    folder = local_path(step.source)
    try:
        if folder.name == WEIGHTS_FOLDER or folder.is_file():
            folder = folder.parent
        files = [entry for entry in os.scandir(folder) if entry.name.endswith(_SAVED_SUFFIXES)]
        if (folder / WEIGHTS_FOLDER).is_dir():
            files += os.scandir(folder / WEIGHTS_FOLDER)
        stats = []
        for file in files:
            stat = file.stat()
            # `cp -p` and rsync set the modification time back, which they cannot do to ctime.
            stats.append((file.path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    except OSError:
        return None
    return hash(frozenset(stats))
