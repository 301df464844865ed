"""The card on main that lists a run's steps."""

from functools import partial
from pathlib import Path

from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.storage.documents import parse_object
from olmo_hybrid.convert.hf.files import CARD
from olmo_hybrid.hub.card import Card, rewrite_card
from olmo_hybrid.hub.card_settings import CardSettings
from olmo_hybrid.hub.card_usage import usage_of_export
from olmo_hybrid.hub.run.branches import MAIN
from olmo_hybrid.hub.run.state import load_state, save_state

# The branches that are already listed are kept in the state of this name, which no step has.
_STATE_NAME = "_index"


def update_index_card(repo_id: str, settings: CardSettings, out: Path, pushed: list[str]) -> None:
    """List the repo's branches in the card on main, unless it is up to date.

    Args:
        repo_id: The repo, with its namespace.
        settings: The card's license, tags and template.
        out: The series' output folder.
        pushed: The branches of this series. The card's example loads the last one.
    """
    state = load_state(out, _STATE_NAME)
    targets = [f"{repo_id}@{branch}" for branch in pushed]
    listed = {target for target, digest in state.releases.items() if settings.is_applied(digest)}
    if listed.issuperset(targets):
        return
    _publish_index(repo_id, settings, example_branch=pushed[-1])
    for target in targets:
        state.releases[target] = settings.digest
    save_state(out, _STATE_NAME, state)


def _publish_index(repo_id: str, settings: CardSettings, example_branch: str) -> None:
    from olmo_hybrid.hub.branch import Branch, Contents

    main = Branch(repo_id, MAIN)
    card = Card(main.repo_id, MAIN, settings, main.retried(main.other_branches))
    main_files = main.retried(lambda: main.files(MAIN))
    if CONFIG in main_files:
        # The rest of this card describes the model on main, so only the list may change.
        def renew_list(existing: str | None) -> str:
            return card.with_current_branches(existing or "")

        if CARD in main_files:
            main.publish(Contents(partial(rewrite_card, change=renew_list), {}, {}))
        return

    config = parse_object(main.retried(lambda: main.read(example_branch, CONFIG)), CONFIG)
    files = main.retried(lambda: main.files(example_branch))
    usage = usage_of_export(config, files)
    add_index = partial(card.for_steps, example_branch, usage)
    main.publish(Contents(partial(rewrite_card, change=add_index), settings.files, {}))
