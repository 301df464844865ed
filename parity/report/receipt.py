"""The receipt that a parity run leaves in an export, and what it vouches for."""

import hashlib
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import Condition
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, join_names
from olmo_hybrid.checkpoint.native.step import nested_value
from olmo_hybrid.checkpoint.parallel import interruptible
from olmo_hybrid.checkpoint.storage.documents import read_file, read_versioned, to_json
from olmo_hybrid.checkpoint.storage.folders import LocalFolder, cores, unreadable
from olmo_hybrid.checkpoint.storage.staging import write_file
from olmo_hybrid.convert.hf.files import RECEIPT, TOKENIZER_FILES, matches, model_files
from olmo_hybrid.convert.metadata.export_metadata import KEY, read_export_metadata
from olmo_hybrid.parity.options import DEFAULT_LENGTH, TOLERANCES
from olmo_hybrid.parity.report.report import Report

RECEIPT_VERSION = 1
_BLOCK_BYTES = 4 << 20
_LEAD_BYTES = 4 << 30


FileStates = dict[str, tuple[int, ...]]


def file_states(folder: Path) -> FileStates:
    """Enough to tell whether any model file has been touched."""
    stats = {name: os.stat(folder / name) for name in model_files(LocalFolder(folder))}
    return {name: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def require_states(folder: Path, states: FileStates) -> None:
    if file_states(folder) != states:
        raise Refusal(
            "source_changed",
            f"{folder} changed while it was being read.",
            "Run again when nothing is writing to it.",
        )


def sha256(path: Path, may_go_on: Callable[[int], bool] = lambda done: True) -> str:
    digest, block = hashlib.sha256(), memoryview(bytearray(_BLOCK_BYTES))
    try:
        with open(path, "rb", buffering=0) as stream:
            while (count := stream.readinto(block)) and may_go_on(count):
                digest.update(block[:count])
    except OSError as error:
        raise unreadable(path, error) from None
    return digest.hexdigest()


class BackgroundHasher:
    """Hashes a folder's model files in the background, for the length of a `with` block.

    It keeps only a little ahead of the pace that it is given, so that a large model, which other
    work is reading too, comes from the disk once.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._states = folder, file_states(folder)
        self._pool, self._moved = ThreadPoolExecutor(cores()), Condition()
        self._done, self._allowed, self._is_cancelled = 0, float(_LEAD_BYTES), False

    def __enter__(self) -> "BackgroundHasher":
        self._digests = {
            name: self._pool.submit(sha256, self._folder / name, self._may_go_on)
            for name in self._states
        }
        return self

    def __exit__(self, *_: object) -> None:
        self._is_cancelled = True
        self.keep_pace(1)
        self._pool.shutdown(cancel_futures=True)

    def keep_pace(self, fraction: float) -> None:
        total = sum(size for _, size, _ in self._states.values())
        with self._moved:
            self._allowed = max(
                self._allowed, _LEAD_BYTES + fraction * total if fraction < 1 else math.inf
            )
            self._moved.notify_all()

    def result(self) -> dict[str, str]:
        self.keep_pace(1)
        digests = {name: interruptible(future.result) for name, future in self._digests.items()}
        require_states(self._folder, self._states)
        return digests

    def _may_go_on(self, count: int) -> bool:
        with self._moved:
            self._moved.wait_for(lambda: self._done < self._allowed)
            self._done += count
        return not self._is_cancelled


def write_receipt(
    folder: Path, report: Report, files: dict[str, str], source: dict[str, Any]
) -> None:
    """Nothing in it names a path, since it is published with the model."""
    full = report.to_dict()
    kept = (
        "passed",
        "checks",
        "tolerances",
        "length",
        "dtype",
        "device",
        "kernels",
        "rounding",
        "noise",
        "versions",
        "code",
    )
    points = [
        {key: point[key] for key in ("name", "max_abs", "relative", "passed")}
        | {"isolated_relative": (point["isolated"] or {}).get("relative")}
        for point, own in zip(full["points"], report.points, strict=True)
        if own.is_layer or own.layer is None
    ]
    receipt = {key: full[key] for key in kept} | {
        "version": RECEIPT_VERSION,
        "files": files,
        "source": source,
        "points": points,
        "unchecked": report.unchecked,
    }
    if told := read_export_metadata(LocalFolder(folder)):
        receipt[KEY] = replace(told, tokenizer_place=None).to_record()
    if (earlier := current_receipt(folder, files, source)) and "runtimes" in earlier:
        receipt["runtimes"] = earlier["runtimes"]
    write_file(folder / RECEIPT, to_json(without_parent_folders(receipt)), follow_link=False)


def without_parent_folders(receipt: dict[str, Any]) -> dict[str, Any]:
    """Return the receipt with only the last part of each ingredient's path.

    An average names its steps with the parent folders that tell them apart, which may be private.
    """
    ingredients = nested_value(receipt, "source", "ingredients")
    if not isinstance(ingredients, list):
        return receipt
    public = []
    for ingredient in ingredients:
        name = nested_value(ingredient, "name")
        if isinstance(name, str):
            ingredient = ingredient | {"name": name.rpartition("/")[2]}
        public.append(ingredient)
    return receipt | {"source": receipt["source"] | {"ingredients": public}}


def add_runtime(folder: Path, report: Report, files: dict[str, str]) -> None:
    """Beside transformers' verdict, which stays as it is."""
    receipt, first = read_receipt(folder), report.first_failure
    if receipt and report.runtime and receipt.get("files") == files:
        result = report.runtime | {
            "passed": report.passed,
            "length": report.length,
            "tolerances": report.tolerances,
            "max_abs": report.points[-1].max_abs if report.points else None,
            # Without its message, which may quote a path.
            "first_failure": first and {"check": first.check, "layer": first.layer},
        }
        runtimes = receipt.get("runtimes", {}) | {report.runtime["name"]: result}
        write_file(folder / RECEIPT, to_json(receipt | {"runtimes": runtimes}), follow_link=False)


def current_receipt(
    folder: Path, files: dict[str, str], source: dict[str, Any]
) -> dict[str, Any] | None:
    """The receipt, if it says that these files passed against this source."""
    with suppress(Refusal):
        receipt = read_receipt(folder) or {}
        same_source = nested_value(receipt, "source", "identity") == source["identity"]
        if receipt.get("passed") is True and receipt.get("files") == files and same_source:
            return receipt
    return None


def read_receipt(folder: Path) -> dict[str, Any] | None:
    return read_versioned(LocalFolder(folder), RECEIPT, RECEIPT_VERSION)


def published_receipt(folder: Path) -> bytes:
    """Return the receipt to upload. Release 0.1.0 wrote an average's parent folders into it."""
    receipt = read_receipt(folder) or {}
    public = without_parent_folders(receipt)
    return read_file(folder / RECEIPT) if public == receipt else to_json(public)


def receipt_problem(receipt: dict[str, Any] | None) -> str | None:
    """Why a receipt does not vouch for the files that it lists, if it does not."""
    if receipt is None:
        return "it has no parity receipt"
    try:
        if receipt["passed"] is not True:
            return "its last parity run failed"
        for name, default in TOLERANCES.items():
            if not receipt["tolerances"][name] <= default:
                return f"its parity run had a looser {name} than the default"
        if receipt["length"] < DEFAULT_LENGTH:
            return f"its parity run had a shorter input than the default {DEFAULT_LENGTH} tokens"
        if receipt["checks"]["weights"] != "passed":
            return "its parity run did not check the weights"
        if unchecked := receipt.get("unchecked"):
            return f"parity could not check all of it. {str(unchecked[0]).rstrip('.')}"
        if receipt["checks"]["tokenizer"] != "passed" and any(
            matches(file, TOKENIZER_FILES) for file in receipt["files"]
        ):
            return "its parity run did not check the tokenizer"
        if not (
            isinstance(receipt["files"], dict)
            and receipt["points"]
            and receipt["source"]["identity"]
        ):
            raise TypeError
    except (AttributeError, KeyError, TypeError):
        return "its parity receipt is damaged"
    return None


def staleness(receipt: dict[str, Any], files: dict[str, str]) -> str | None:
    changed = sorted(
        name for name in receipt["files"] | files if receipt["files"].get(name) != files.get(name)
    )
    return (
        f"its receipt is stale: {join_names(changed)} changed since parity ran" if changed else None
    )
