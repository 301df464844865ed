"""`push`: upload a verified export."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, join_names, shorten
from olmo_hybrid.checkpoint.storage.documents import read_file
from olmo_hybrid.checkpoint.storage.downloads import is_repo_id
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path
from olmo_hybrid.checkpoint.storage.staging import MANIFEST
from olmo_hybrid.convert.hf.files import CARD, RECEIPT, is_license_file
from olmo_hybrid.convert.hf.model import HfFolder, HfModel, open_hf_folder, read_any_model
from olmo_hybrid.hub.card import Card, rewritten
from olmo_hybrid.hub.release import Release
from olmo_hybrid.parity.checks.config import check_config
from olmo_hybrid.parity.checks.files import check_files
from olmo_hybrid.parity.checks.precision import check_precision
from olmo_hybrid.parity.findings import Finding, Unchecked
from olmo_hybrid.parity.report.receipt import (
    BackgroundHasher,
    FileStates,
    file_states,
    published_receipt,
    read_receipt,
    receipt_problem,
    require_states,
    sha256,
    staleness,
)

_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_BRANCH = re.compile(f"(?!refs/){_NAME}(?:/{_NAME})*", re.ASCII)


@dataclass
class Pushed:
    repo_id: str
    branch: str
    files: list[str]
    nbytes: int
    verified: bool
    notes: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    commit: str | None = None
    """None after a dry run."""
    url: str | None = None
    changed: bool | None = None
    """False if the branch already held all of it."""


def push(
    export: Location,
    repo_id: str,
    *,
    revision: str = "main",
    public: bool = False,
    dry_run: bool = False,
    ask_hub: bool = False,
    verify: bool = True,
    license: str | None = None,
    base_model: str | Sequence[str] = (),
    tags: Sequence[str] = (),
    card_template: Location | None = None,
    license_file: Location | None = None,
) -> Pushed:
    """Upload an export to a branch in one commit, then compare the remote hashes with the local.

    Raises `Refusal`, before any network call, unless a parity receipt vouches for the files or
    `verify` is false. A dry run makes no network call, unless `ask_hub` has it find what would
    be removed.
    """
    check_names(repo_id, revision)
    if ask_hub and not dry_run:
        raise Refusal("--ask-hub is for a dry run. Add --dry-run.")
    if ParsedLocation(export).is_url:
        raise Refusal(f"Cannot push from {ParsedLocation(export)}. Give the export's local folder.")
    release = Release.of(license, base_model, tags, card_template, license_file)
    upload = Upload(local_path(export), release, verify=verify)
    if not dry_run:
        return upload.send(repo_id, revision, public=public)
    result = upload.planned(repo_id, revision, naming=False)
    if ask_hub:
        from olmo_hybrid.hub.client import Branch, full_repo_id, require_token

        require_token()
        result.removed = Branch(full_repo_id(repo_id), revision).outdated(result.files)
    return result


class Upload:
    """An export that is fit to be pushed."""

    def __init__(
        self,
        export: Path,
        release: Release,
        *,
        verify: bool = True,
        checked: FileStates | None = None,
    ) -> None:
        """`checked` is how its files were as parity began just now, which spares hashing them."""
        self._model, self._release = read_any_model(open_hf_folder(export, None)), release
        folder = self._folder = self._model.folder.path
        self._states = file_states(folder)
        if verify:
            self._receipt, digests = _vouched_for(self._model, is_fresh=checked == self._states)
        else:
            self._receipt, digests = None, _hashes(folder)
        extras = [
            path.name for path in folder.iterdir() if path.is_file() and is_license_file(path.name)
        ]
        digests |= {name: sha256(folder / name) for name in extras}
        self._documents = dict(release.files)
        if verify:
            self._documents[RECEIPT] = published_receipt(folder)
        self._files = {n: (folder / n, d) for n, d in digests.items() if n not in release.files}
        self._own_card = read_file(folder / CARD) if (folder / CARD).is_file() else None

    def planned(self, repo_id: str, branch: str, *, naming: bool) -> Pushed:
        """A dry run is read for what would leave the machine, so it is not `naming` the rest."""
        folder = self._folder
        try:
            self._card(repo_id, branch, None)
        except (KeyError, TypeError, ValueError, AttributeError):
            raise _unverified(folder, "its parity receipt is damaged") from None
        files = sorted([*self._files, *self._documents, CARD])
        nbytes = sum(path.stat().st_size for path, _ in self._files.values())
        nbytes += sum(map(len, self._documents.values()))
        result = Pushed(repo_id, branch, files, nbytes, self._receipt is not None)
        known = {MANIFEST, RECEIPT, *(name.partition("/")[0] for name in files)}
        if others := sorted({path.name for path in folder.iterdir()} - known):
            names = join_names(others) if naming else f"{len(others)} more in the folder"
            result.notes.append(f"Not part of the model, so not uploaded: {names}.")
        for name, data in self._release.files.items():
            if (folder / name).is_file() and read_file(folder / name) != data:
                result.notes.append(f"--license-file takes the place of the export's own {name}.")
        return result

    def send(self, repo_id: str, name: str, *, public: bool) -> Pushed:
        from olmo_hybrid.hub.client import Branch, Contents, full_repo_id, require_token

        result = self.planned(repo_id, name, naming=True)
        require_token()
        branch = Branch(full_repo_id(repo_id), name)
        is_public = branch.ensure_repo(self._card(branch.repo_id, name, None), public=public)
        if is_public != public:
            result.notes.append(
                f"The repo already existed, and stays {'public' if is_public else 'private'}."
            )
        result.repo_id, result.url = branch.repo_id, branch.url
        contents = Contents(
            partial(self._card, branch.repo_id, name),
            self._documents,
            self._files,
            partial(require_states, self._folder, self._states),
        )
        result.commit, result.removed, result.changed = branch.publish(contents)
        return result

    def _card(self, repo_id: str, branch: str, remote: bytes | None) -> bytes:
        existing = remote if self._own_card is None else self._own_card
        card = Card(repo_id, branch, self._release)
        return rewritten(existing, partial(card.of_model, self._model, self._receipt))


def check_names(repo_id: str, branch: str) -> None:
    if not is_repo_id(repo_id):
        raise Refusal(f"'{shorten(repo_id)}' is not a repo id. Write it like my-org/my-model.")
    if not _BRANCH.fullmatch(branch) or re.search(r"\.\.|\.lock$|^[0-9a-f]{40}$", branch):
        raise Refusal(
            f"'{shorten(branch)}' is not a branch name. Use letters, digits, '-', '_' and '.'."
        )


def _hashes(folder: Path) -> dict[str, str]:
    with BackgroundHasher(folder) as hashing:
        return hashing.result()


def _vouched_for(
    model: HfFolder, *, is_fresh: bool
) -> tuple[dict[str, Any] | None, dict[str, str]]:
    folder = model.folder.path
    try:
        receipt = read_receipt(folder)
    except Refusal as refusal:
        raise _unverified(
            folder, f"its receipt cannot be read ({str(refusal).rstrip('.')})"
        ) from None
    if (fault := receipt_problem(receipt)) or receipt is None:
        raise _unverified(folder, fault)
    digests = dict(receipt["files"]) if is_fresh else _hashes(folder)
    if fault := staleness(receipt, digests):
        raise _unverified(folder, fault)
    # Release 0.1.0 ran none of these. They need no source, so its receipts can still serve.
    if "config" not in receipt["checks"] and isinstance(model, HfModel):
        precision = check_precision(model, model.tensors())
        for outcome in (*check_files(model), *precision, *check_config(model, None)):
            if isinstance(outcome, Finding | Unchecked):
                raise _unverified(folder, outcome.message.rstrip("."))
    return receipt, digests


def _unverified(folder: Path, reason: str | None) -> Refusal:
    return Refusal(
        "unverified_export",
        f"Not pushing {folder}: {reason}.",
        "Check it against its checkpoint with:\n"
        f"  olmo-hybrid parity SOURCE {shlex.quote(str(folder))}\n"
        "Or pass --no-verify, and the model card will say so."
    )
