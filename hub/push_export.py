"""`push`: upload a verified export to the Hub."""

import shlex
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from olmo_hybrid.checkpoint.errors import Refusal, join_names
from olmo_hybrid.checkpoint.options import keyword_options
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path
from olmo_hybrid.checkpoint.storage.opening import read_file
from olmo_hybrid.checkpoint.storage.staging import MANIFEST
from olmo_hybrid.convert.hf.files import CARD, RECEIPT, is_license_file
from olmo_hybrid.convert.hf.model import HfModel
from olmo_hybrid.convert.source import open_model
from olmo_hybrid.hub.card import Card, rewrite_card
from olmo_hybrid.hub.card_settings import CardSettings, read_card_settings
from olmo_hybrid.hub.options import PushOptions
from olmo_hybrid.hub.run.branches import MAIN, check_names
from olmo_hybrid.parity.checks.config import check_config
from olmo_hybrid.parity.checks.files import check_files, check_precision
from olmo_hybrid.parity.hashing import (
    BackgroundHasher,
    FileStates,
    file_states,
    require_states,
    sha256,
)
from olmo_hybrid.parity.report.receipt import Receipt, load_receipt, published_receipt

_DAMAGED_RECEIPT = "its parity receipt is damaged"


@dataclass
class Pushed:
    """What `push` uploaded, or what a dry run would upload."""

    repo_id: str
    branch: str
    files: list[str]
    nbytes: int
    verified: bool
    notes: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    """The files of an earlier model that were deleted from the branch."""
    commit: str | None = None
    """None after a dry run."""
    url: str | None = None
    changed: bool | None = None
    """False if the branch already held all of these files."""


@keyword_options(PushOptions)
def push(export: Location, repo_id: str, options: PushOptions) -> Pushed:
    """Upload an export to a branch in one commit, then compare the remote hashes with the local.

    Unless `verify` is false, the export needs a receipt which shows that these very files passed
    parity. Otherwise `Refusal` is raised before any network call. A dry run makes no network call
    at all, except with `ask_hub`.

    Args:
        export: The export's local folder.
        repo_id: The repo, such as my-org/my-model. It is created if it does not exist.
    """
    check_names(repo_id, options.revision)
    if ParsedLocation(export).is_url:
        raise Refusal(
            "invalid_option",
            f"Cannot push from {ParsedLocation(export)}.",
            "Give the export's local folder.",
        )
    settings = read_card_settings(options)
    upload = Upload(local_path(export), settings, verify=options.verify)
    if not options.dry_run:
        return upload.send(repo_id, options.revision, public=options.public)

    # A dry run is read for what would leave the machine, so it does not name any other file.
    result = upload.plan(repo_id, options.revision, list_skipped=False)
    if options.ask_hub:
        from olmo_hybrid.hub.branch import Branch, full_repo_id, require_token

        require_token()
        branch = Branch(full_repo_id(repo_id), options.revision)
        result.removed = branch.files_to_remove(kept=result.files)
    return result


class Upload:
    """An export that has been checked against its receipt, and can be sent to any branch.

    Args:
        export: The export's folder.
        settings: The card's license, tags and template.
        verify: Whether to require a receipt that shows that the files passed parity.
        checked_files: How the files were when parity began in this process. If they are still the
            same, the receipt's hashes are used and the files are not hashed again.
    """

    def __init__(
        self,
        export: Path,
        settings: CardSettings,
        *,
        verify: bool = True,
        checked_files: FileStates | None = None,
    ) -> None:
        self._settings = settings
        source = open_model(export, only="hf")
        self._model = source.require_plain()
        source.download_weights()
        self._folder = self._model.folder.path
        self._file_states = file_states(self._folder)
        self._receipt: Receipt | None = None
        self._documents = dict(settings.files)

        if verify:
            self._receipt = _load_passing_receipt(self._folder)
            if checked_files == self._file_states:
                hashes = dict(self._receipt.files)
            else:
                hashes = _hash_model_files(self._folder)
            staleness = self._receipt.staleness(hashes)
            if staleness:
                raise _unverified_error(self._folder, staleness)
            if "config" not in self._receipt.checks and isinstance(self._model, HfModel):
                _run_checks_added_since(self._model)
            self._documents[RECEIPT] = published_receipt(self._folder)
        else:
            hashes = _hash_model_files(self._folder)

        for path in self._folder.iterdir():
            if path.is_file() and is_license_file(path.name):
                hashes[path.name] = sha256(path)
        self._files = {}
        for name, digest in hashes.items():
            if name not in settings.files:
                self._files[name] = (self._folder / name, digest)
        card_path = self._folder / CARD
        self._local_card = read_file(card_path) if card_path.is_file() else None

    def plan(self, repo_id: str, branch: str, *, list_skipped: bool) -> Pushed:
        """Return the upload plan. If `list_skipped` is false, only count the skipped files."""
        try:
            self._make_card(repo_id, branch, [], None)
        except (KeyError, TypeError, ValueError, AttributeError):
            raise _unverified_error(self._folder, _DAMAGED_RECEIPT) from None
        files = sorted([*self._files, *self._documents, CARD])
        nbytes = sum(path.stat().st_size for path, _ in self._files.values())
        nbytes += sum(len(data) for data in self._documents.values())
        result = Pushed(repo_id, branch, files, nbytes, verified=self._receipt is not None)

        uploaded = {name.partition("/")[0] for name in files}
        present = {path.name for path in self._folder.iterdir()}
        skipped = sorted(present - uploaded - {MANIFEST, RECEIPT})
        if skipped:
            names = join_names(skipped) if list_skipped else f"{len(skipped)} more in the folder"
            result.notes.append(f"Not part of the model, so not uploaded: {names}.")
        for name, data in self._settings.files.items():
            path = self._folder / name
            if path.is_file() and read_file(path) != data:
                result.notes.append(f"--license-file replaces the export's own {name}.")
        return result

    def send(self, repo_id: str, branch_name: str, *, public: bool) -> Pushed:
        """Upload the export to a branch. `public` applies only if the repo has to be created."""
        # huggingface_hub is slow to import, and neither a refusal nor a dry run needs it.
        from olmo_hybrid.hub.branch import Branch, Contents, full_repo_id, require_token

        result = self.plan(repo_id, branch_name, list_skipped=True)
        require_token()
        branch = Branch(full_repo_id(repo_id), branch_name)
        first_card = self._make_card(branch.repo_id, branch_name, [], None)
        is_public = branch.ensure_repo(first_card, public=public)
        if is_public != public:
            visibility = "public" if is_public else "private"
            result.notes.append(f"The repo already existed, and stays {visibility}.")

        other_branches = branch.retried(branch.other_branches) if branch_name == MAIN else []
        contents = Contents(
            make_card=partial(self._make_card, branch.repo_id, branch_name, other_branches),
            documents=self._documents,
            files=self._files,
            check_unchanged=partial(require_states, self._folder, self._file_states),
        )
        published = branch.publish(contents)
        result.repo_id = branch.repo_id
        result.url = branch.url
        result.commit = published.commit
        result.removed = published.removed
        result.changed = published.changed
        return result

    def _make_card(
        self, repo_id: str, branch: str, other_branches: list[str], remote_card: bytes | None
    ) -> bytes:
        """Return the card to upload. It builds on the export's own card, or else on the remote."""
        existing = remote_card if self._local_card is None else self._local_card
        card = Card(repo_id, branch, self._settings, other_branches)
        return rewrite_card(existing, partial(card.for_model, self._model, self._receipt))


def _hash_model_files(folder: Path) -> dict[str, str]:
    with BackgroundHasher(folder) as hasher:
        return hasher.result()


def _load_passing_receipt(folder: Path) -> Receipt:
    """Return the export's receipt. Refuse unless it is of a full parity run that passed."""
    try:
        receipt = load_receipt(folder)
    except Refusal as refusal:
        # A receipt from a newer release needs an upgrade, and not another parity run.
        details = str(refusal) if refusal.code == "newer_version" else refusal.cause
        reason = f"its receipt cannot be read ({details.rstrip('.')})"
        raise _unverified_error(folder, reason) from None
    if receipt is None:
        raise _unverified_error(folder, "it has no parity receipt")
    problem = receipt.problem()
    if problem:
        raise _unverified_error(folder, problem)
    if not receipt.versions:
        raise _unverified_error(folder, _DAMAGED_RECEIPT)
    return receipt


def _run_checks_added_since(model: HfModel) -> None:
    """Run the checks that release 0.1.0 lacked. They need no checkpoint, so its receipts serve."""
    results = [
        check_files(model),
        check_precision(model, model.tensors()),
        check_config(model, None),
    ]
    for result in results:
        messages = [finding.message for finding in result.findings] + result.unchecked
        if messages:
            raise _unverified_error(model.folder.path, messages[0].rstrip("."))


def _unverified_error(folder: Path, reason: str) -> Refusal:
    return Refusal(
        "unverified_export",
        f"Not pushing {folder}: {reason}.",
        "Check it against its checkpoint with:\n"
        f"  olmo-hybrid parity SOURCE {shlex.quote(str(folder))}\n"
        "Or pass --no-verify, and the model card will say so.",
    )
