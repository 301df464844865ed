"""The card on main that lists a run's steps, where main has no model."""

import re
from functools import partial
from pathlib import Path

from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.storage.documents import parse_object
from olmo_hybrid.hub.card import Card, rewritten
from olmo_hybrid.hub.run.job import MAIN, Publishing
from olmo_hybrid.hub.run.record import Record

# No step has such a name.
_RECORD = "_index"


def list_steps_on_main(publishing: Publishing, out: Path, pushed: list[str]) -> None:
    """`pushed` are this run's branches. The example loads the last."""
    from olmo_hybrid.hub.client import Contents

    record, release = Record.read(out, _RECORD), publishing.release
    targets = [f"{publishing.repo_id}@{branch}" for branch in pushed]
    if all(t in record.releases and release.digest in ("", record.releases[t]) for t in targets):
        return
    main = publishing.open(MAIN)
    if CONFIG not in main.retried(lambda: main.files(MAIN)):
        steps, shown = sorted(main.retried(main.others), key=_naturally), pushed[-1]
        config = parse_object(main.retried(lambda: main.read(shown, CONFIG)), CONFIG)
        has_tokenizer = "tokenizer.json" in main.retried(lambda: main.files(shown))
        card = partial(
            Card(main.repo_id, MAIN, release).of_steps, steps, shown, config, has_tokenizer
        )
        main.publish(Contents(partial(rewritten, change=card), release.files, {}))
    record.releases |= dict.fromkeys(targets, release.digest)
    record.save()


def _naturally(name: str) -> str:
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)
