"""Read small JSON and text files with size limits, and write JSON in a repeatable form."""

import io
import json
import math
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.storage.folders import Folder, too_large, unreadable
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path

MAX_BYTES = 16 << 20
MAX_DEPTH = 32


def read_local_file(location: Location, limit: int = MAX_BYTES) -> bytes:
    """Return the bytes of a path or a pipe, which may have at most `limit` bytes."""
    try:
        with open(local_path(location), "rb") as stream:
            data = stream.read(limit + 1)
    except OSError as error:
        raise unreadable(location, error) from None
    if len(data) > limit:
        raise too_large(str(ParsedLocation(location)), limit)
    return data


def decode_text(data: bytes, name: str) -> str:
    """Decode the UTF-8 file `name`. Remove a byte order mark, and normalize line endings."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise Refusal("invalid_text", f"{name} is not UTF-8 text.", "Save it as UTF-8.") from None


def parse_object(data: bytes, name: str) -> dict[str, Any]:
    """Parse the file `name`, which must contain a JSON object."""
    check_file = "Check that it is the right file."
    too_deep = Refusal("invalid_json", f"{name} is nested more than {MAX_DEPTH} deep.", check_file)
    try:
        document = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Refusal(
            "invalid_json", f"{name} is not valid JSON: {shorten(error)}.", "Fix or restore it."
        ) from None
    if not isinstance(document, dict):
        raise Refusal("invalid_json", f"{name} should hold a JSON object.", check_file)
    if _is_too_deep(document):
        raise too_deep
    return document


def _is_too_deep(document: dict[str, Any]) -> bool:
    containers: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        next_level = []
        for container in containers:
            children = container.values() if isinstance(container, dict) else container
            next_level += [child for child in children if isinstance(child, dict | list)]
        containers = next_level
    return bool(containers)


def whole_floats_as_ints(value: Any) -> Any:
    """Return a JSON value with 4096.0 as 4096, since some tools write every number with a point.

    Use it on settings that are interpreted, never on those that are copied to another file:
    transformers refuses 2 in some places where it takes 2.0.
    """
    if isinstance(value, dict):
        return {key: whole_floats_as_ints(item) for key, item in value.items()}
    if isinstance(value, list):
        return [whole_floats_as_ints(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53:
        return int(value)
    return value


def read_object(folder: Folder, file: str) -> dict[str, Any]:
    """Read a file that must contain a JSON object."""
    return parse_object(folder.read_whole(file, MAX_BYTES), f"{folder}/{file}")


def read_versioned(folder: Folder, file: str, version: int) -> dict[str, Any] | None:
    """Read one of our own JSON records and check its version. Return None if it is missing."""
    if not folder.has(file):
        return None
    record = read_object(folder, file)
    check_version(record, version, f"{folder}/{file}")
    return record


def check_version(record: dict[str, Any], version: int, name: str) -> None:
    """Raise an error unless the record from the file `name` has this format version."""
    if record.get("version") != version:
        raise Refusal(
            "newer_version",
            f"{name} has format version {shorten(record.get('version'))}, and this release "
            f"reads version {version}.",
            "Upgrade olmo-hybrid.",
        )


def to_json(document: object) -> bytes:
    """Return indented JSON with sorted keys. NaN and infinity are written as null."""
    return (json.dumps(replace_non_finite(document), indent=2, sort_keys=True) + "\n").encode()


def replace_non_finite(value: Any) -> Any:
    """Return a JSON value with every NaN and infinity replaced by None."""
    if isinstance(value, dict):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
