"""Follow a run as it trains, and give its steps as they are finished."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.formats.dcp_writer import WEIGHTS_FOLDER
from olmo_hybrid.checkpoint.parallel import pause
from olmo_hybrid.checkpoint.storage.locations import Location, local_path
from olmo_hybrid.hub.run.steps import Step, Warn, candidates_for_last, is_finished

POLL_SECONDS = 2.0
REMOTE_POLL_SECONDS = 60.0
RETRY_SECONDS = 600.0
_PATIENCE_SECONDS = 120.0
# A run may have a million shards, so the watch waits this many times as long as a look took.
_WAIT_PER_LOOK = 10
_SAVED_SUFFIXES = (".distcp", ".metadata", ".safetensors", ".pt", ".json")

_log = logging.getLogger("olmo_hybrid")


@dataclass
class _Seen:
    state: int | None
    since: float
    taken: bool = False
    retry_at: float = math.inf
    reported: bool = False


@dataclass
class Watch:
    find: Callable[[], list[Step]]
    warn: Warn
    config: Location | None
    idle_timeout: float
    steps: list[Step] = field(default_factory=list)
    """All that the run has now."""
    _seen: dict[str, _Seen] = field(default_factory=dict)

    def batches(self) -> Iterator[list[Step]]:
        """Ends once nothing has been saved or exported for the idle time."""
        active = time.monotonic()
        while True:
            started = time.monotonic()
            try:
                self.steps = self.find()
            except (Refusal, OSError) as error:
                self.warn(f"Still watching the steps found so far. {shorten(error, 500)}")
            fresh, again = self._look(now := time.monotonic())
            look_seconds = time.monotonic() - started
            if fresh or again:
                yield again + fresh
            if fresh:
                active = time.monotonic()
                continue
            # A step that has just changed is looked at once more, however short the idle time.
            changed = max((seen.since for seen in self._seen.values()), default=0)
            if changed < now and now - max(active, changed) >= self.idle_timeout:
                return
            is_remote = any(step.source.is_url for step in self.steps)
            poll_seconds = REMOTE_POLL_SECONDS if is_remote else POLL_SECONDS
            pause(min(max(poll_seconds, _WAIT_PER_LOOK * look_seconds), self.idle_timeout))

    def retry_later(self, name: str) -> None:
        if seen := self._seen.get(name):
            seen.retry_at = time.monotonic() + RETRY_SECONDS

    @property
    def newest(self) -> Step | None:
        """Of those taken."""
        taken = (step for step in candidates_for_last(self.steps) if self._seen[step.name].taken)
        return next(taken, None)

    def _look(self, now: float) -> tuple[list[Step], list[Step]]:
        """The steps that are new or saved again, and those whose error may have passed."""
        fresh, again = [], []
        for step in self.steps:
            seen = self._seen.get(step.name)
            state = _state(step)
            if seen is None or state != seen.state:
                self._seen[step.name] = _Seen(state, now)
            elif now >= seen.retry_at:
                seen.retry_at = math.inf
                again.append(step)
            elif not seen.taken and is_finished(step, self.config):
                seen.taken = True
                fresh.append(step)
            elif (
                not (seen.taken or seen.reported or step.source.is_url)
                and now - seen.since > _PATIENCE_SECONDS
            ):
                seen.reported = True
                _log.warning("%s", unfinished(step))
        return fresh, again


def unfinished(step: Step) -> str:
    return f"{step.name} is not a finished save with a config.json, so it was not taken."


def _state(step: Step) -> int | None:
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
        states = []
        for file in files:
            stat = file.stat()
            # `cp -p` and rsync set the modification time back, which they cannot do to ctime.
            states.append((file.path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    except OSError:
        return None
    return hash(frozenset(states))
