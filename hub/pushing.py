"""`push`: upload a verified export."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, brief, listed
from olmo_hybrid.checkpoint.storage.documents import decode_text, read_file
from olmo_hybrid.checkpoint.storage.downloads import is_repo_id
from olmo_hybrid.checkpoint.storage.places import Location, Place, local_path
from olmo_hybrid.checkpoint.storage.staging import MANIFEST
from olmo_hybrid.convert.hf.files import CARD, RECEIPT, is_licence
from olmo_hybrid.convert.hf.model import HfFolder, HfModel, open_hf_folder, read_any_model
from olmo_hybrid.parity.checks.config import check_config
from olmo_hybrid.parity.checks.files import check_files
from olmo_hybrid.parity.checks.precision import check_precision
from olmo_hybrid.parity.findings import Finding, Unchecked
from olmo_hybrid.parity.report.receipt import (
    Hashing,
    read_receipt,
    receipt_fault,
    sha256,
    staleness,
)

from .card import model_card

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


def push(
    export: Location,
    repo_id: str,
    *,
    revision: str = "main",
    public: bool = False,
    dry_run: bool = False,
    ask_hub: bool = False,
    verify: bool = True,
) -> Pushed:
    """Upload an export to a branch in one commit, then compare the remote hashes with the local.

    Raises `Refusal`, before any network call, unless a parity receipt vouches for the files or
    `verify` is false. A dry run makes no network call, unless `ask_hub` has it find what would
    be removed.
    """
    check_names(repo_id, revision)
    if ask_hub and not dry_run:
        raise Refusal("--ask-hub is for a dry run. Add --dry-run.")
    if Place(export).is_url:
        raise Refusal(f"Cannot push from {Place(export)}. Give the export's local folder.")
    model = read_any_model(open_hf_folder(local_path(export), None))
    folder = model.folder.path
    receipt, digests = _vouched_for(model) if verify else (None, _hashes(folder))
    extras = [path.name for path in folder.iterdir() if path.is_file() and is_licence(path.name)]
    digests |= {name: sha256(folder / name) for name in [*extras, *[RECEIPT] * verify]}
    own_card = read_file(folder / CARD) if (folder / CARD).is_file() else None

    def card(remote: bytes | None) -> bytes:
        existing = remote if own_card is None else own_card
        text = None if existing is None else decode_text(existing, CARD)
        updated = model_card(model, receipt, result.repo_id, revision, text)
        return existing if existing is not None and updated == text else updated.encode()

    files = sorted([*digests, CARD])
    result = Pushed(
        repo_id, revision, files, sum((folder / name).stat().st_size for name in digests), verify
    )
    try:
        card(None)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise _unverified(folder, "its parity receipt is damaged") from None
    uploaded = {name.partition("/")[0] for name in files}
    if others := sorted({path.name for path in folder.iterdir()} - uploaded - {MANIFEST, RECEIPT}):
        # A dry run is read for what would leave the machine, so it names nothing else.
        names = f"{len(others)} more in the folder" if dry_run else listed(others)
        result.notes.append(f"Not part of the model, so not uploaded: {names}.")
    if dry_run and not ask_hub:
        return result

    from .client import Branch, require_token

    require_token()
    branch = Branch(repo_id, revision)
    if dry_run:
        result.removed = branch.outdated(digests)
        return result
    is_public = branch.create_repo(public=public)
    if is_public != public:
        result.notes.append(
            f"The repo already existed, and stays {'public' if is_public else 'private'}."
        )
    result.repo_id, result.url = branch.repo_id, branch.url
    result.commit, result.removed = branch.publish(folder, digests, card)
    return result


def check_names(repo_id: str, branch: str) -> None:
    if not is_repo_id(repo_id):
        raise Refusal(f"'{brief(repo_id)}' is not a repo id. Write it like my-org/my-model.")
    if not _BRANCH.fullmatch(branch) or re.search(r"\.\.|\.lock$|^[0-9a-f]{40}$", branch):
        raise Refusal(
            f"'{brief(branch)}' is not a branch name. Use letters, digits, '-', '_' and '.'."
        )


def _hashes(folder: Path) -> dict[str, str]:
    with Hashing(folder) as hashing:
        return hashing.result()


def _vouched_for(model: HfFolder) -> tuple[dict[str, Any], dict[str, str]]:
    folder = model.folder.path
    try:
        receipt = read_receipt(folder)
    except Refusal as refusal:
        raise _unverified(
            folder, f"its receipt cannot be read ({str(refusal).rstrip('.')})"
        ) from None
    if (fault := receipt_fault(receipt)) or receipt is None:
        raise _unverified(folder, fault)
    digests = _hashes(folder)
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
        f"Not pushing {folder}: {reason}. Check it against its checkpoint with:\n"
        f"  olmo-hybrid parity SOURCE {shlex.quote(str(folder))}\n"
        "Or pass --no-verify, and the model card will say so."
    )
