"""The state of one step, which `series` keeps in `OUT/.series/NAME.json`.

It tells a rerun what it may skip, and which exports and branches it may replace.
"""

import hashlib
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from olmo_hybrid.checkpoint.errors import Refusal, join_names
from olmo_hybrid.checkpoint.records import parse_record
from olmo_hybrid.checkpoint.storage.documents import read_versioned, to_json
from olmo_hybrid.checkpoint.storage.folders import LocalFolder
from olmo_hybrid.checkpoint.storage.locations import ParsedLocation
from olmo_hybrid.checkpoint.storage.staging import MANIFEST, RECEIPT, write_file
from olmo_hybrid.hub.run.steps import Step, steps_in_folder
from olmo_hybrid.parity.hashing import file_states
from olmo_hybrid.parity.report.receipt import Receipt, load_receipt, published_receipt

STATE_FOLDER = ".series"
STATE_VERSION = 1

FileStats = dict[str, list[int]]
"""The size and the modification time of each model file in an export."""


@dataclass
class StepState:
    """What has been done for a step. The fields' names are the keys in the JSON file."""

    source: str | None = None
    """The checkpoint that the export was made from. Release 0.1.0 did not record it."""
    work: str | None = None
    """A digest of the checkpoint's identity and the options, once the export has passed."""
    stamp: str | None = None
    """A digest that changes whenever one of the checkpoint's weight files is written."""
    weights: str | None = None
    """A digest of the export's weight files."""
    earlier_weights: list[str] = field(default_factory=list)
    """The `weights` of this source's earlier exports, which a branch may still hold."""
    hashes: dict[str, str] | None = None
    """The SHA-256 of each file that was pushed. It is needed once the export is deleted."""
    files: FileStats | None = None
    """The export as it was when it passed parity."""
    written: list[FileStats] = field(default_factory=list)
    """Until the export has passed: the export as it was written, and the one that it replaced."""
    commits: dict[str, str | None] = field(default_factory=dict)
    """The commit on each `REPO_ID@BRANCH` that the export was pushed to."""
    releases: dict[str, str] = field(default_factory=dict)
    """For each of those commits, the digest of its `CardSettings`."""

    def has_passed(self, export: Path) -> bool:
        """Return whether the export has passed parity, and has not changed since."""
        try:
            if self.files != file_stats(export):
                return False
            receipt = load_receipt(export)
        except Refusal:
            return False
        return receipt is not None and receipt.problem() is None

    def may_delete(self, export: Path) -> bool:
        """Return whether the export is as it passed, or is what an interrupted deletion left."""
        if not self.files or not (export / MANIFEST).exists():
            return False
        present = file_stats(export)
        if any(self.files.get(name) != stats for name, stats in present.items()):
            return False
        is_partly_deleted = not (export / RECEIPT).exists() or self.files != present
        return is_partly_deleted or self.has_passed(export)

    def has_exported(self, receipt: Receipt | None) -> bool:
        """Return whether a receipt is for weights that this step has had, now or before."""
        if receipt is None:
            return False
        return _weights_digest(receipt) in (self.weights, *self.earlier_weights)

    def reason_to_keep(self, export: Path, source: str, work: str, identity: str) -> str | None:
        """Return why the export, or the branch it went to, must not be replaced, or else None.

        Args:
            export: The folder that is about to be written.
            source: The checkpoint that is about to be converted.
            work: The digest of that checkpoint and the options.
            identity: The checkpoint's identity, as a receipt has it.
        """
        present = file_stats(export)
        if self.source is None:
            # Release 0.1.0 did not record the source, but its receipts identify it.
            is_same_source = self.work == work or _identity_in_receipt(export) == identity
            if (present or self.commits) and not (self.files and is_same_source):
                return "is not known to be an export that series made of this source"
        elif self.source != source and (present or (self.commits and self.work != work)):
            return f"was made from another source, {self.source}"

        own_exports = [self.files or {}, *self.written]
        edited = []
        for name, stats in present.items():
            if all(stats != own_export.get(name) for own_export in own_exports):
                edited.append(name)
        if edited:
            return f"has been changed since series wrote it ({join_names(edited)})"
        return None

    def mark_written(self, new: FileStats, replaced: FileStats, source: str) -> None:
        """Note that a new export of `source`, not yet checked, is about to replace the old one."""
        if self.source not in (None, source):
            self.weights = None
            self.earlier_weights = []
        self.source = source
        self.written = [new, replaced]
        self.files = None
        self.stamp = None

    def mark_passed(self, export: Path, source: str, work: str, stamp: str | None) -> None:
        """Note that the export has passed parity. If it differs from the last, it is not pushed."""
        weights = _weights_digest(_require_receipt(export))
        if self.weights and self.weights not in (weights, *self.earlier_weights):
            self.earlier_weights.append(self.weights)
        if work != self.work or weights != self.weights:
            self.commits = {}
            self.hashes = None
        self.source = source
        self.work = work
        self.stamp = stamp
        self.weights = weights
        self.files = file_stats(export)
        self.written = []

    def mark_pushed(self, export: Path, target: str, commit: str | None, card_digest: str) -> None:
        """Note that the export is on `target`, which is written `REPO_ID@BRANCH`."""
        self.commits[target] = commit
        self.releases[target] = card_digest
        self.hashes = published_hashes(export)


def load_state(out: Path, name: str) -> StepState:
    """Return the state of the step `name`. It is empty if nothing has been done for that step."""
    folder = LocalFolder(out / STATE_FOLDER)
    document = read_versioned(folder, f"{name}.json", STATE_VERSION)
    if document is None:
        return StepState()
    next_step = "Delete that file, and run again with --overwrite."
    return parse_record(StepState, document, f"{folder}/{name}.json", next_step)


def save_state(out: Path, name: str, state: StepState) -> None:
    """Write the state of the step `name`, all at once."""
    document = asdict(state) | {"version": STATE_VERSION}
    write_file(out / STATE_FOLDER / f"{name}.json", to_json(document), follow_link=False)


def file_stats(export: Path) -> FileStats:
    """Return the size and the modification time of each model file in a folder."""
    # The inode is left out, because it differs between machines that share a filesystem.
    return {name: [size, mtime] for name, (_, size, mtime) in file_states(export).items()}


def published_hashes(export: Path) -> dict[str, str]:
    """Return the SHA-256 of each model file of an export that has passed, and of its receipt."""
    receipt_hash = hashlib.sha256(published_receipt(export)).hexdigest()
    return _require_receipt(export).files | {RECEIPT: receipt_hash}


def steps_with_deleted_source(out: Path, run: Path) -> list[Step]:
    """Return the steps of a run whose export has passed, and whose checkpoint is gone."""
    if not out.is_dir():
        return []
    steps = []
    for export in steps_in_folder(out):
        try:
            state = load_state(out, export.name)
        except Refusal:
            continue
        source = Path(state.source or "")
        if state.files and source.parent == Path(os.path.abspath(run)) and not source.exists():
            steps.append(replace(export, source=ParsedLocation(source)))
    return steps


def _weights_digest(receipt: Receipt) -> str:
    """Return one digest of all the weight files that a receipt lists."""
    hashes = [digest for name, digest in receipt.files.items() if name.endswith(".safetensors")]
    return hashlib.sha256(to_json(hashes)).hexdigest()


def _require_receipt(export: Path) -> Receipt:
    receipt = load_receipt(export)
    if receipt is None:
        raise Refusal("source_changed", f"{export} has lost its {RECEIPT}.", "Run again.")
    return receipt


def _identity_in_receipt(export: Path) -> str | None:
    """Return the identity of the checkpoint that the export was checked against, if it is known."""
    try:
        receipt = load_receipt(export)
    except Refusal:
        return None
    return receipt.source.identity if receipt else None
