"""The model card. Only the part between its markers is ours; the rest is the user's."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from olmo_hybrid.convert.hf.files import CARD
from olmo_hybrid.convert.hf.model import HfFolder
from olmo_hybrid.convert.metadata.export_metadata import read_export_metadata
from olmo_hybrid.hub.card_description import description
from olmo_hybrid.hub.card_metadata import Value, decode_card, newline_of
from olmo_hybrid.hub.card_parity import UNVERIFIED, parity_results
from olmo_hybrid.hub.card_settings import PLACEHOLDER, CardSettings
from olmo_hybrid.hub.card_usage import ModelUsage, branches_example, instructions, usage_of
from olmo_hybrid.hub.markdown import escape
from olmo_hybrid.hub.run.branches import MAIN
from olmo_hybrid.parity.report.receipt import Receipt

BEGIN = "<!-- olmo-hybrid: begin -->"
END = "<!-- olmo-hybrid: end -->"

_BRANCHES_HEADING = "## Other branches"
_WARNING_SECTION = f"{BEGIN}\n{UNVERIFIED}\n{END}"
_DEFAULT_METADATA: dict[str, Value] = {
    "library_name": "transformers",
    "pipeline_tag": "text-generation",
    "tags": ["olmo-core"],
}


@dataclass(frozen=True)
class Card:
    """Writes the card of one branch. In each method, `existing` is the card so far, if any."""

    repo_id: str
    branch: str
    settings: CardSettings
    other_branches: Sequence[str] = ()
    """The branches that the card of main lists. No other card has a list to keep up to date."""

    def for_model(self, model: HfFolder, receipt: Receipt | None, existing: str | None) -> str:
        """Return the card for a branch with a model. `receipt` is None for an unverified push."""
        if existing is not None and self.settings.template is None:
            warning = f"\n\n{_WARNING_SECTION}\n".replace("\n", newline_of(existing))
            if _find_section(existing) is None or existing.endswith(warning):
                # A user's own card gets only the warning, and loses it again at a verified push.
                card = existing.removesuffix(warning)
                if receipt is None:
                    card += warning
                return self.settings.add_metadata(card, {})

        parts = [
            description(model, receipt),
            instructions(usage_of(model, receipt), self.repo_id, self.branch),
            parity_results(receipt),
            *self._branches(),
        ]
        step = receipt.source.step if receipt else None
        metadata = read_export_metadata(model.folder)
        base_license = metadata.origin.card if metadata and metadata.origin else {}
        return self._with_section(parts, existing, step, base_license)

    def for_steps(self, example_branch: str, usage: ModelUsage, existing: str | None) -> str:
        """Return the card for a main branch without a model, which lists the steps of a run.

        Args:
            example_branch: The branch that the examples load.
            usage: How the model on that branch is used.
            existing: The card so far.
        """
        if existing is not None and self.settings.template is None and not _find_section(existing):
            return self.settings.add_metadata(existing, {})
        parts = [
            "This branch holds no weights. Each step of the run is on a branch of its own, "
            "whose card has its parity results.",
            instructions(usage, self.repo_id, example_branch),
            *self._branches(),
        ]
        return self._with_section(parts, existing, step=None, base_license={})

    def with_current_branches(self, existing: str) -> str:
        """Return a model's card with only its list of branches renewed. A user's own card stays."""
        found = _find_section(existing)
        newline = newline_of(existing)
        if found is None or existing[found] == _WARNING_SECTION.replace("\n", newline):
            return existing
        # The list is the last part of the section.
        before_list = existing[found].removesuffix(END).partition(_BRANCHES_HEADING)[0].rstrip()
        new_end = "\n\n".join(["", *self._branches(), END]).replace("\n", newline)
        return existing[: found.start] + before_list + new_end + existing[found.stop :]

    def without_model(self) -> str:
        """Return a new card with an empty section: all that is known before a conversion."""
        return self._with_section([], existing=None, step=0, base_license={})

    def _branches(self) -> list[str]:
        """Return the paragraphs on the repo's other branches, if there may be any."""
        how_to_load = "To load one, pass its name as `revision`."
        if self.branch != MAIN:
            return [
                _BRANCHES_HEADING,
                f"This is the branch {escape(self.branch)}. Other checkpoints of the run may be on "
                f"{self._link(MAIN)} and on other branches. {how_to_load} This lists them:",
                branches_example(self.repo_id),
            ]
        if not self.other_branches:
            return []
        names = sorted(self.other_branches, key=_natural_order)
        return [
            _BRANCHES_HEADING,
            f"Each of these branches holds a checkpoint. {how_to_load}",
            "\n".join(f"- {self._link(name)}" for name in names),
        ]

    def _link(self, branch: str) -> str:
        return f"[{escape(branch)}](/{self.repo_id}/tree/{quote(branch, safe='')})"

    def _with_section(
        self, parts: list[str], existing: str | None, step: int | None, base_license: dict[str, str]
    ) -> str:
        """Put our section in the user's template, or in the existing card, or under a title.

        `base_license` is the license metadata of the model that the run was imported from.
        """
        defaults: dict[str, Value] = {}
        if existing is None or self.settings.template is not None:
            existing = self._filled_template(step)
            defaults = _DEFAULT_METADATA | {key: str(value) for key, value in base_license.items()}
        newline = newline_of(existing)
        section = "\n\n".join([BEGIN, *parts, END]).replace("\n", newline)
        old_section = _find_section(existing)
        if old_section:
            card = existing[: old_section.start] + section + existing[old_section.stop :]
        else:
            card = existing.rstrip() + newline * 2 + section + newline
        return self.settings.add_metadata(card, defaults)

    def _filled_template(self, step: int | None) -> str:
        """Return the user's template with its placeholders filled in, or else a plain title."""
        name = self.repo_id.rpartition("/")[2]
        values = {
            "repo_id": self.repo_id,
            "name": name,
            "branch": self.branch,
            "step": "" if step is None else escape(step),
            "section": BEGIN + END,
        }
        template = self.settings.template or f"# {escape(name)}"
        # Other braces stay, since cards quote BibTeX and chat templates.
        return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), template)


def rewrite_card(card: bytes | None, change: Callable[[str | None], str]) -> bytes:
    """Apply `change` to a card's text. If that changes nothing, the card keeps its very bytes."""
    text = None if card is None else decode_card(card, CARD)
    updated = change(text)
    if card is not None and updated == text:
        return card
    return updated.encode()


def _find_section(card: str) -> slice | None:
    """Return where our first section is, with its markers. A marker without a partner is text."""
    first_begin = card.find(BEGIN)
    if first_begin < 0:
        return None
    end = card.find(END, first_begin)
    if end < 0:
        return None
    return slice(card.rfind(BEGIN, 0, end), end + len(END))


def _natural_order(name: str) -> str:
    """Return a key that sorts step200 before step1000."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)
