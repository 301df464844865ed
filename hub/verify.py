"""`verify`: are a model's files still those that its receipt vouches for?"""

from dataclasses import asdict, dataclass
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, join_names, shorten
from olmo_hybrid.checkpoint.storage.documents import MAX_BYTES, check_version, parse_object
from olmo_hybrid.checkpoint.storage.downloads import is_hub_id, local_or_hub
from olmo_hybrid.checkpoint.storage.folders import LocalFolder
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation
from olmo_hybrid.checkpoint.storage.staging import MANIFEST
from olmo_hybrid.convert.hf.files import CARD, RECEIPT, belongs_to_model, is_license_file
from olmo_hybrid.parity.report.receipt import (
    RECEIPT_VERSION,
    BackgroundHasher,
    receipt_problem,
    sha256,
)

# The receipt, and every file with its hash where the receipt lists it.
_Found = tuple[dict[str, Any], dict[str, str | None]]


@dataclass(frozen=True)
class Verified:
    model: str
    changed: list[str]
    added: list[str]
    """Files that a runtime would load, and that parity never saw."""
    lost: list[str]
    intact: list[str]
    fault: str | None
    """Why the receipt would not vouch even for intact files."""
    notes: list[str]

    @property
    def passed(self) -> bool:
        return not (self.changed or self.added or self.lost or self.fault)

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed} | asdict(self)


def verify(model: Location, *, revision: str | None = None) -> Verified:
    """Check a folder or a Hub model against its own receipt. No weights are downloaded."""
    if is_hub_id(model) and "/" in str(model):
        name, (receipt, files) = str(model), _on_hub(str(model), revision or "main")
    else:
        folder = local_or_hub(ParsedLocation(model), [], revision)
        name, (receipt, files) = str(folder), _in_folder(folder)
    if receipt["passed"] is not True:
        return Verified(name, [], [], [], [], receipt_problem(receipt), [])
    wanted = receipt["files"]
    others = sorted(files.keys() - wanted.keys() - {RECEIPT, MANIFEST, CARD, ".gitattributes"})
    added = [file for file in others if _is_loaded(file)]
    rest = [file for file in others if file not in added and not is_license_file(file)]
    return Verified(
        name,
        changed=[file for file in wanted if files.get(file, wanted[file]) != wanted[file]],
        added=added,
        lost=[file for file in wanted if file not in files],
        intact=[file for file in wanted if files.get(file) == wanted[file]],
        fault=receipt_problem(receipt),
        notes=[f"No part of the model, so not checked: {join_names(rest, 20)}."] if rest else [],
    )


def _is_loaded(file: str) -> bool:
    # vLLM takes every safetensors file that it finds.
    return belongs_to_model(file) or (file.endswith(".safetensors") and "/" not in file)


def _receipt(data: bytes | None, place: object) -> dict[str, Any]:
    advice = "Check it against its checkpoint with `olmo-hybrid parity`."
    if data is None:
        raise Refusal("unverified_export", f"{place} has no {RECEIPT}.", advice)
    receipt = parse_object(data, where := f"{RECEIPT} of {place}")
    check_version(receipt, RECEIPT_VERSION, where)
    if "passed" not in receipt or not isinstance(receipt.get("files"), dict):
        raise Refusal("damaged_record", f"{where} is damaged.", advice)
    return receipt


def _in_folder(folder: LocalFolder) -> _Found:
    data = folder.read_whole(RECEIPT, MAX_BYTES) if folder.has(RECEIPT) else None
    receipt, paths = _receipt(data, folder), (*folder.path.glob("*"), *folder.path.glob("[!.]*/*"))
    with BackgroundHasher(folder.path) as hashing:
        files: dict[str, str | None] = dict(hashing.result())
    for path in (path for path in paths if path.is_file()):
        if (name := path.relative_to(folder.path).as_posix()) not in files:
            files[name] = sha256(path) if name in receipt["files"] else None
    return receipt, files


def _on_hub(repo_id: str, revision: str) -> _Found:
    from olmo_hybrid.hub.repo import Repo

    repo, place = Repo(repo_id), f"{repo_id}@{shorten(revision)}"
    commit = repo.retried(lambda: repo.commit_of(revision))
    tree = repo.retried(lambda: repo.files(commit))
    receipt = _receipt(repo.read_small(commit, tree[RECEIPT]) if RECEIPT in tree else None, place)
    return receipt, {
        name: repo.sha256(commit, file) if name in receipt["files"] else None
        for name, file in tree.items()
    }
