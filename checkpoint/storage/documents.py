"""Small JSON and text files: bounded reading, and repeatable writing."""

import io
import json
import math
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.storage.folders import Folder, too_large, unreadable
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path
from olmo_hybrid.checkpoint.storage.opening import open_folder

MAX_BYTES = 16 << 20
MAX_DEPTH = 32


def read_file(location: Location, limit: int = MAX_BYTES) -> bytes:
    """A file that the user named: a path, a pipe or a URL."""
    if ParsedLocation(location).is_url:
        file = open_folder(location)
        return file.parent.read_whole(file.name, limit)
    try:
        with open(local_path(location), "rb") as stream:
            data = stream.read(limit + 1)
    except OSError as error:
        raise unreadable(location, error) from None
    if len(data) > limit:
        raise too_large(str(ParsedLocation(location)), limit)
    return data


def decode_text(data: bytes, name: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise Refusal("invalid_text", f"{name} is not UTF-8 text. Save it as UTF-8.") from None


def parse_object(data: bytes, name: str) -> dict[str, Any]:
    too_deep = Refusal(
        "invalid_json",
        f"{name} is nested more than {MAX_DEPTH} deep. Check that it is the right file.",
    )
    try:
        document = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Refusal(
            "invalid_json", f"{name} is not valid JSON: {shorten(error)}. Mend or restore it."
        ) from None
    if not isinstance(document, dict):
        raise Refusal(
            "invalid_json", f"{name} should hold a JSON object. Check that it is the right file."
        )
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    if level:
        raise too_deep
    return document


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
    return parse_object(folder.read_whole(file, MAX_BYTES), f"{folder}/{file}")


def read_versioned(folder: Folder, file: str, version: int) -> dict[str, Any] | None:
    """One of our own records, or None if the file is not there."""
    if not folder.has(file):
        return None
    record = read_object(folder, file)
    check_version(record, version, f"{folder}/{file}")
    return record


def check_version(record: dict[str, Any], version: int, name: str) -> None:
    if record.get("version") != version:
        raise Refusal(
            "newer_version",
            f"{name} has format version {shorten(record.get('version'))}, and this release "
            f"reads version {version}. Upgrade olmo-hybrid.",
        )


def to_json(document: object) -> bytes:
    """A figure that is NaN or infinite becomes null."""
    return (json.dumps(finite(document), indent=2, sort_keys=True) + "\n").encode()


def finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
