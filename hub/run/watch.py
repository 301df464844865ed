"""Follow a run as it trains, and give its steps as they are finished."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from olmo_hybrid.checkpoint.errors import Unable
from olmo_hybrid.checkpoint.formats.dcp_sink import WEIGHTS_FOLDER
from olmo_hybrid.checkpoint.parallel import pause
from olmo_hybrid.checkpoint.storage.places import Location, local_path

from .steps import Step, in_training_order, is_finished

POLL_SECONDS = 2.0
REMOTE_POLL_SECONDS = 60.0
RETRY_SECONDS = 600.0
_PATIENCE_SECONDS = 120.0

_log = logging.getLogger("olmo_hybrid")


@dataclass
class _Seen:
    state: tuple[object, object]
    since: float
    taken: bool = False
    retry_at: float = math.inf
    reported: bool = False


@dataclass
class Watch:
    find: Callable[[], list[Step]]
    config: Location | None
    idle_timeout: float
    steps: list[Step] = field(default_factory=list)
    """All that the run has now."""
    _seen: dict[str, _Seen] = field(default_factory=dict)

    def batches(self) -> Iterator[list[Step]]:
        """Ends once nothing has been saved or exported for the idle time."""
        active = time.monotonic()
        while True:
            with suppress(Unable):
                self.steps = self.find()
            fresh, again = self._look(now := time.monotonic())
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
            pause(min(REMOTE_POLL_SECONDS if is_remote else POLL_SECONDS, self.idle_timeout))

    def retry_later(self, name: str) -> None:
        if seen := self._seen.get(name):
            seen.retry_at = time.monotonic() + RETRY_SECONDS

    @property
    def newest(self) -> Step:
        """Of those taken."""
        return in_training_order([step for step in self.steps if self._seen[step.name].taken])[-1]

    def _look(self, now: float) -> tuple[list[Step], list[Step]]:
        """The steps that are new or saved again, and those whose error may have passed."""
        fresh, again = [], []
        for step in self.steps:
            seen = self._seen.get(step.name)
            is_settled = bool(seen and seen.taken and seen.retry_at == math.inf)
            state = _state(step, closely=not is_settled)
            if seen is None or (state[0] != seen.state[0] if is_settled else state != seen.state):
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


def _state(step: Step, *, closely: bool) -> tuple[object, object]:
    """What changes when a local step is saved again, and, `closely`, as any file of it grows."""
    if step.source.is_url:
        return None, None
    path = local_path(step.source)
    with suppress(OSError):
        folders = [folder for folder in (path, path / WEIGHTS_FOLDER) if folder.is_dir()]
        entries = [entry for folder in folders if closely for entry in os.scandir(folder)]
        return (
            [(stat.st_ino, stat.st_mtime_ns) for stat in map(os.stat, folders)],
            {entry.path: (entry.stat().st_size, entry.stat().st_mtime_ns) for entry in entries},
        )
    return None, None
