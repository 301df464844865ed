"""Open a folder or read a file, whether it is local or remote."""

import os

from olmo_hybrid.checkpoint.storage.documents import MAX_BYTES, read_local_file
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation


def open_folder(location: Location) -> Folder:
    """Return the local or remote folder at a path or a URL."""
    if not ParsedLocation(location).is_url:
        return LocalFolder(location)

    # This import is slow, and local work does not need it.
    from olmo_hybrid.checkpoint.storage.remote import RemoteFolder

    return RemoteFolder(os.fspath(location))


def read_file(location: Location, limit: int = MAX_BYTES) -> bytes:
    """Return the bytes of a path, a pipe or a URL, which may have at most `limit` bytes."""
    if ParsedLocation(location).is_url:
        file = open_folder(location)
        return file.parent.read_whole(file.name, limit)
    return read_local_file(location, limit)
