"""What `series` keeps of a step: what it may skip, and which export is its own to replace."""

import hashlib
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, join_names
from olmo_hybrid.checkpoint.native.step import nested_value
from olmo_hybrid.checkpoint.storage.documents import read_versioned, to_json
from olmo_hybrid.checkpoint.storage.folders import LocalFolder
from olmo_hybrid.checkpoint.storage.locations import ParsedLocation
from olmo_hybrid.checkpoint.storage.staging import MANIFEST, RECEIPT, write_file
from olmo_hybrid.hub.run.steps import Step, steps_in
from olmo_hybrid.parity.report.receipt import (
    file_states,
    published_receipt,
    read_receipt,
    receipt_problem,
)

FOLDER = ".series"
VERSION = 1

States = dict[str, list[int]]


def states(export: Path) -> States:
    # Without the inode, which differs between machines that share a filesystem.
    return {name: list(state[1:]) for name, state in file_states(export).items()}


def file_hashes(export: Path) -> dict[str, str]:
    """Return the SHA-256 of each model file of an export that has passed, and of its receipt."""
    hashes: dict[str, str] = (read_receipt(export) or {})["files"]
    return hashes | {RECEIPT: hashlib.sha256(published_receipt(export)).hexdigest()}


def weights_digest(receipt: dict[str, Any] | None) -> str | None:
    """Return one digest of all the weight files that a receipt lists."""
    hashes = nested_value(receipt, "files")
    if not isinstance(hashes, dict):
        return None
    weights = [digest for name, digest in hashes.items() if name.endswith(".safetensors")]
    return hashlib.sha256(to_json(weights)).hexdigest()


@dataclass
class Record:
    path: Path
    source: str | None = None
    work: str | None = None
    """A digest of the checkpoint's identity and the options, once the export has passed."""
    stamp: str | None = None
    weights: str | None = None
    earlier_weights: list[str] = field(default_factory=list)
    """The `weights` of this source's earlier saves and options, which a branch may still hold."""
    hashes: dict[str, str] | None = None
    """The files as they were pushed. This outlives the export's receipt."""
    files: States | None = None
    """The export as it passed."""
    written: list[States] = field(default_factory=list)
    """The export as it was written, and the one that it replaced, until it has passed."""
    commits: dict[str, str | None] = field(default_factory=dict)
    releases: dict[str, str] = field(default_factory=dict)
    """For each of the commits, a digest of the release metadata that went with it."""
    saved: bool = False

    @classmethod
    def read(cls, out: Path, name: str) -> "Record":
        stored = read_versioned(LocalFolder(out / FOLDER), f"{name}.json", VERSION) or {}
        return cls(out / FOLDER / f"{name}.json", **{k: stored[k] for k in _KEPT if k in stored})

    def save(self) -> None:
        kept = {key: value for key, value in asdict(self).items() if key in _KEPT}
        write_file(self.path, to_json(kept | {"version": VERSION}), follow_link=False)
        self.saved = True

    def vouches_for(self, export: Path) -> bool:
        """Whether the export is as it was when it passed."""
        try:
            return self.files == states(export) and not receipt_problem(read_receipt(export))
        except Refusal:
            return False

    def may_delete(self, export: Path) -> bool:
        """Whether the export is as it passed, or is what an interrupted deletion left of that."""
        if not (self.files and (export / MANIFEST).exists()):
            return False
        is_unedited = all(self.files.get(name) == state for name, state in states(export).items())
        is_partial = not (export / RECEIPT).exists() or self.files != states(export)
        return is_unedited and (is_partial or self.vouches_for(export))

    def has_exported(self, receipt: dict[str, Any] | None) -> bool:
        """Whether a receipt is for weights that this step has had, now or before."""
        digest = weights_digest(receipt)
        return digest is not None and digest in (self.weights, *self.earlier_weights)

    def objection(self, export: Path, source: str, work: str, identity: str) -> str | None:
        """Why the export, or the branch that it went to, is not ours to replace."""
        present = states(export)
        if self.source is None:
            # Release 0.1.0 did not record the source, but its receipts identify it.
            checked = nested_value(read_receipt(export), "source", "identity") == identity
            if (present or self.commits) and not (self.files and (checked or self.work == work)):
                return "is not known to be an export that series made of this source"
        elif self.source != source and (present or (self.commits and self.work != work)):
            return f"was made from another source, {self.source}"
        known = [self.files or {}, *self.written]
        if edited := [n for n in present if all(present[n] != own.get(n) for own in known)]:
            return f"has been changed since series wrote it ({join_names(edited)})"
        return None

    def claim(self, new: States, replaced: States, source: str) -> None:
        if self.source not in (None, source):
            self.weights, self.earlier_weights = None, []
        self.written, self.files, self.stamp, self.source = [new, replaced], None, None, source
        self.save()

    def finish(self, export: Path, work: str, stamp: str | None, source: str) -> None:
        weights = weights_digest(read_receipt(export))
        if self.weights and self.weights not in (weights, *self.earlier_weights):
            self.earlier_weights.append(self.weights)
        if (work, weights) != (self.work, self.weights):
            self.commits, self.hashes = {}, None
        self.work, self.stamp, self.source, self.weights = work, stamp, source, weights
        self.files, self.written = states(export), []
        self.save()


def orphans(out: Path, run: Path) -> list[Step]:
    """Steps of a run that have passed, and whose source has been deleted since."""
    found = []
    for export in steps_in(out) if out.is_dir() else ():
        with suppress(Refusal):
            record = Record.read(out, export.name)
            source = Path(record.source or "")
            if record.files and source.parent == Path(os.path.abspath(run)) and not source.exists():
                found.append(replace(export, source=ParsedLocation(source)))
    return found


_KEPT = [item.name for item in fields(Record) if item.name not in ("path", "saved")]
