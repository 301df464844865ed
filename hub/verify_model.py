"""`verify`: compare a model's file hashes with its `parity_receipt.json`."""

from dataclasses import asdict, dataclass
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, join_names, shorten
from olmo_hybrid.checkpoint.storage.documents import MAX_BYTES, parse_object
from olmo_hybrid.checkpoint.storage.downloads import is_hub_id, local_or_hub
from olmo_hybrid.checkpoint.storage.folders import LocalFolder
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation
from olmo_hybrid.checkpoint.storage.staging import MANIFEST
from olmo_hybrid.convert.hf.files import CARD, RECEIPT, belongs_to_model, is_license_file
from olmo_hybrid.parity.hashing import BackgroundHasher, sha256
from olmo_hybrid.parity.report.receipt import Receipt, parse_receipt

FileHashes = dict[str, str | None]
"""Every file of a model, with its SHA-256. A file that the receipt does not list may have None."""

_FILES_BESIDE_A_MODEL = (RECEIPT, MANIFEST, CARD, ".gitattributes")


@dataclass(frozen=True)
class Verified:
    """How a model's files compare with those that passed parity."""

    model: str
    changed: list[str]
    added: list[str]
    """Files that a runtime would load, and that parity never saw."""
    lost: list[str]
    intact: list[str]
    fault: str | None
    """Why the receipt would not verify the model even if every file were intact."""
    notes: list[str]

    @property
    def passed(self) -> bool:
        """Whether the model has exactly the files that passed a full parity run."""
        return not (self.changed or self.added or self.lost or self.fault)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that `--json` reports."""
        return {"passed": self.passed} | asdict(self)


def verify(model: Location, *, revision: str | None = None) -> Verified:
    """Compare a model's file hashes with its receipt. No weights are downloaded.

    Args:
        model: A local folder or a Hub id.
        revision: The branch, tag or commit of a Hub model.
    """
    if is_hub_id(model) and "/" in str(model):
        model_name = str(model)
        receipt, hashes = _read_from_hub(model_name, revision or "main")
    else:
        folder = local_or_hub(ParsedLocation(model), [], revision)
        model_name = str(folder)
        receipt, hashes = _read_from_folder(folder)

    result = Verified(
        model_name, changed=[], added=[], lost=[], intact=[], fault=receipt.problem(), notes=[]
    )
    if not receipt.passed:
        return result
    for file, expected_hash in receipt.files.items():
        if file not in hashes:
            result.lost.append(file)
        elif hashes[file] != expected_hash:
            result.changed.append(file)
        else:
            result.intact.append(file)

    unchecked = []
    for file in sorted(hashes):
        if file in receipt.files or file in _FILES_BESIDE_A_MODEL:
            continue
        if _would_be_loaded(file):
            result.added.append(file)
        elif not is_license_file(file):
            unchecked.append(file)
    if unchecked:
        result.notes.append(f"Not part of the model, so not checked: {join_names(unchecked, 20)}.")
    return result


def _would_be_loaded(file: str) -> bool:
    # vLLM loads every safetensors file that it finds.
    return belongs_to_model(file) or (file.endswith(".safetensors") and "/" not in file)


def _read_from_folder(folder: LocalFolder) -> tuple[Receipt, FileHashes]:
    if not folder.has(RECEIPT):
        raise _no_receipt_error(str(folder))
    receipt = _decode_receipt(folder.read_whole(RECEIPT, MAX_BYTES), str(folder))
    with BackgroundHasher(folder.path) as hasher:
        hashes: FileHashes = dict(hasher.result())
    for path in [*folder.path.glob("*"), *folder.path.glob("[!.]*/*")]:
        name = path.relative_to(folder.path).as_posix()
        if path.is_file() and name not in hashes:
            hashes[name] = sha256(path) if name in receipt.files else None
    return receipt, hashes


def _read_from_hub(repo_id: str, revision: str) -> tuple[Receipt, FileHashes]:
    # huggingface_hub is slow to import, and a local folder does not need it.
    from olmo_hybrid.hub.repo import Repo

    repo = Repo(repo_id)
    model_name = f"{repo_id}@{shorten(revision)}"
    commit = repo.retried(lambda: repo.commit_of(revision))
    files = repo.retried(lambda: repo.files(commit))
    if RECEIPT not in files:
        raise _no_receipt_error(model_name)
    receipt = _decode_receipt(repo.read_small(commit, files[RECEIPT]), model_name)
    hashes: FileHashes = {}
    for name, file in files.items():
        hashes[name] = repo.sha256(commit, file) if name in receipt.files else None
    return receipt, hashes


def _decode_receipt(data: bytes, model_name: str) -> Receipt:
    where = f"{RECEIPT} of {model_name}"
    return parse_receipt(parse_object(data, where), where)


def _no_receipt_error(model_name: str) -> Refusal:
    return Refusal(
        "unverified_export",
        f"{model_name} has no {RECEIPT}, so there is nothing to compare its files with.",
        "Check it against its checkpoint with `olmo-hybrid parity`.",
    )
